"""Sphinx settings for the manual."""

from skfairdro import __version__

project = "skfairdro"
copyright = "2026, the skfairdro developers"
release = __version__

extensions = ["myst_parser", "numpydoc", "sphinx.ext.autodoc", "sphinx.ext.autosummary"]
exclude_patterns = ["_build", "benchmarks/results", "**/*.inc.md"]
html_theme = "furo"
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
autodoc_typehints = "none"
autodoc_default_options = {
    "members": True,
    "inherited-members": "BaseEstimator,Module,ClassifierMixin,RegressorMixin,tuple",
    "exclude-members": "set_fit_request,set_partial_fit_request,set_score_request,"
    "set_predict_request,get_metadata_routing,forward",
}
numpydoc_show_class_members = False
