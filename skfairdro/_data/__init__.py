"""Users' data: containers, labels, groups, the encoding of columns, and which cells may move."""
