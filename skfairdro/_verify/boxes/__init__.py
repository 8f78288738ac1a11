"""Boxes of allowed rows: provers that bound a model on them, and the search that splits them."""
