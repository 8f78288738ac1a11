"""``module="curves"``: a learnt curve for each numeric column, under a few small ReLU nets."""
