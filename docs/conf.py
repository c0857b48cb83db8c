"""The site: `sphinx-build -W -c docs . site`. Its source is the whole repository, so links also work on a forge."""

from pygments.lexers import TextLexer
from sphinx.addnodes import desc_addname

project = html_title = "hostbridge"
root_doc = "docs/index"
include_patterns = ["*.md", "docs/**.md"]
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx_copybutton"]

myst_heading_anchors = 4  # named as forges name them; a link to one that does not exist is a warning
myst_links_external_new_tab = True
smartquotes = False  # they would turn `--cells` in a heading into a dash
default_role = "literal"  # docstrings mark code with single backticks
highlight_language = "text"

autoclass_content = "both"
autodoc_member_order = "bysource"
autodoc_default_options = {"members": True}
autodoc_preserve_defaults = True
add_module_names = False
python_use_unqualified_type_names = True
python_maximum_signature_line_length = 100
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_extra_path = ["_root"]
html_show_copyright = html_copy_source = False


def drop_prefixes(app, doctree):
    """A cell has `finish`, and knows nothing of the class whose method that is."""
    for prefix in list(doctree.findall(desc_addname)):
        prefix.parent.remove(prefix)


def setup(app):
    app.connect("doctree-read", drop_prefixes)
    app.add_lexer("ipython", TextLexer)  # the body of `%%chat` is prose
