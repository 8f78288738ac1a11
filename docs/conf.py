"""Sphinx settings for the manual."""

from skfairdro import __version__

project = "skfairdro"
copyright = "2026, the skfairdro developers"
release = __version__

extensions = [
    "myst_parser",
    "numpydoc",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx_gallery.gen_gallery",
]
exclude_patterns = ["_build", "benchmarks/results"]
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
sphinx_gallery_conf = {
    "examples_dirs": "../examples",
    "gallery_dirs": "gallery",
    "within_subsection_order": "FileNameSortKey",
    "capture_repr": ("_repr_html_",),
    "ignore_repr_types": r"sklearn\.|skfairdro\.(?!inspection)",  # a fitted model is not output
    "remove_config_comments": True,
    "write_computation_times": False,
    "run_stale_examples": True,  # the package may have changed where a script has not
}
