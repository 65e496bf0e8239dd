"""Build with `sphinx-build -W docs docs/_build`."""

project = "pymc_pg"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build"]
html_theme = "furo"
html_title = project
html_show_copyright = False
default_role = "code"
autodoc_typehints = "none"
myst_heading_anchors = 3
