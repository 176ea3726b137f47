"""Sphinx's settings, for `make docs`."""

project = "ferrostep"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False

# Docstrings put code between single backquotes, as Markdown does.
default_role = "literal"
myst_heading_anchors = 3
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
napoleon_use_ivar = True
