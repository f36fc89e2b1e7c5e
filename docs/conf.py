"""The site. Its source folder is the repository's root, so a link means the same there as in the Markdown files."""

import shutil
from pathlib import Path

project = "samebits"
extensions = ["myst_parser"]
root_doc = "README"
include_patterns = ["README.md", "CONTRIBUTING.md", "docs/**.md"]
exclude_patterns = [".*", "build"]
myst_heading_anchors = 4
smartquotes = False  # It would turn the dashes of an option into one.
highlight_language = "none"

html_theme = "furo"
html_title = "samebits"
html_static_path = ["_static"]
html_css_files = ["wide.css"]
html_copy_source = False
html_show_copyright = False

#: A page that is missing here fails the build.
NAVIGATION = {
    "Start": ["tutorial"],
    "Guides": [
        "guides/check",
        "guides/run",
        "guides/notebooks",
        "guides/vary",
        "guides/testing",
        "guides/record",
        "guides/checkpoints",
        "guides/compare",
        "guides/training",
        "guides/frameworks",
        "guides/portable",
        "guides/llm",
        "guides/gpu",
        "guides/cluster",
        "guides/reports",
        "guides/doctor",
    ],
    "Evidence": ["benchmarks", "tested", "limits"],
    "Reference": [
        "commands",
        "python",
        "configuration",
        "json",
        "causes",
        "results",
        "outputs",
        "axes",
        "pins",
        "in-process",
        "comparing",
        "rewrites",
        "files",
        "secrets",
        "training",
        "sharding",
        "streaming",
        "frameworks",
        "kernels",
        "compiling",
        "numerics",
        "ops",
        "cuda",
        "llm",
        "doctor",
        "format",
        "other-formats",
    ],
    "Development": ["../CONTRIBUTING", "architecture"],
}


def add_navigation(app, page, source):
    """Give the README the site's table of contents, which would be noise in the file itself."""
    if page != root_doc:
        return
    for caption, pages in NAVIGATION.items():
        entries = "\n".join(f"docs/{name}" for name in pages)
        source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{entries}\n```\n"


def add_front_page(app, error):
    """A web server looks for index.html."""
    if error is None:
        shutil.copy(Path(app.outdir, f"{root_doc}.html"), Path(app.outdir, "index.html"))


def setup(app):
    app.connect("source-read", add_navigation)
    app.connect("build-finished", add_front_page)
