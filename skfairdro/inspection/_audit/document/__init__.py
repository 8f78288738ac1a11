"""A report as a reader sees it: sentences, sections, text and HTML."""
