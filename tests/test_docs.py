"""The manual stays short, plain and current. `make docs` checks its links, and test_tutorial.py runs the tutorial."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from samebits.cli import main

ROOT = Path(__file__).parents[1]
#: What a user reads from start to end. The other pages are for look-up.
MANUAL = [ROOT / "README.md", ROOT / "docs/tutorial.md", *sorted(ROOT.glob("docs/guides/*.md"))]
REFERENCES = sorted(set(ROOT.glob("docs/*.md")) - {*MANUAL, ROOT / "docs/architecture.md"})
JARGON = (
    r"\b(knobs?|family|families|leaks?|odds|tapes?|tapers?|tracks?|partings?|keepers?|batons?|shelf|labs?|judges?"
    r"|horizons?|exhibits|twins?|gaps|loans?|lanes?)\b"
)


def test_the_readme_the_tutorial_and_the_guides_have_under_10000_words():
    assert sum(len(page.read_text().split()) for page in MANUAL) < 10_000


def test_users_meet_no_words_of_our_own():
    found = {
        (page.name, word.lower())
        for page in MANUAL + REFERENCES
        for word in re.findall(JARGON, page.read_text(), re.IGNORECASE)
    }
    assert found == {("format.md", "lane")}


@pytest.mark.parametrize(("tool", "page"), [("list_commands.py", "commands.md"), ("list_names.py", "python.md")])
def test_a_generated_page_is_up_to_date(tool, page):
    written = subprocess.check_output([sys.executable, ROOT / "tools" / tool], text=True)
    assert written == (ROOT / "docs" / page).read_text(), "run `make reference`"


def test_the_commands_in_the_guides_have_only_options_that_exist():
    blocks = [block for page in MANUAL for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)]
    lines = re.findall(r"^samebits (\w+ .*)", "".join(blocks), re.MULTILINE)
    assert len(lines) > 30
    for line in lines:
        name, *arguments = shlex.split(line, comments=True)
        command = main.commands[name]
        if hasattr(command, "start_of_target"):
            arguments = arguments[: command.start_of_target(arguments)]
        known = {spelling for option in command.params for spelling in option.opts + option.secondary_opts}
        assert {word for word in arguments if re.fullmatch(r"-\S+", word)} <= known, line


@pytest.mark.parametrize(
    ("page", "link"),
    [
        ("README.md", "docs/no-such-page.md"),
        ("README.md", "docs/limits.md#no-such-heading"),
        ("CONTRIBUTING.md", "#no-such-heading"),
        ("CONTRIBUTING.md", "src/no_such_file.py"),
    ],
)
def test_a_broken_link_fails_the_build_of_the_site(tmp_path, page, link):
    """With the real configuration and recipe, on pages that are otherwise empty."""
    (tmp_path / "docs/guides").mkdir(parents=True)
    shutil.copy(ROOT / "docs/conf.py", tmp_path / "docs")
    shutil.copytree(ROOT / "docs/_static", tmp_path / "docs/_static")
    for each in (ROOT / "README.md", ROOT / "CONTRIBUTING.md", *ROOT.glob("docs/**/*.md")):
        (tmp_path / each.relative_to(ROOT)).write_text("# Title\n")
    (tmp_path / page).write_text(f"# Title\n\n[good](docs/limits.md#title) and [bad]({link})\n")
    command = [
        "make",
        "-f",
        ROOT / "Makefile",
        "-o",
        ".venv/dev-installed",
        f"BIN={Path(sys.executable).parent}",
        "docs",
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    [warning] = [line for line in done.stderr.splitlines() if "WARNING" in line]
    assert done.returncode != 0
    assert re.search("no.such", warning)
