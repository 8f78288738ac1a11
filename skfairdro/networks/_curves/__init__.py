"""``module="curves"``: a learnt curve for each numeric column, under a few small ReLU nets.

Their logits are averaged. Each also has a direct path from the curves to its logit, so a strongly
regularised net becomes an additive model. Knots and priors come from all the training rows, but do
not see the groups. A correction's priors do, so where some rows are to stay unseen, they count only
evidence that chance would not give.
"""
