"""The tutorial, done as a reader would do it: its files and commands are taken from the page itself.

A `python` block is saved under the name that its paragraph gives. In a `console` block, a line that starts with `$ ` is
a command, and the lines below it must appear in its output in that order. `...` stands for any text. A command must
exit with 0, unless `$ echo $?` follows and shows another status.
"""

import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

PAGE = (Path(__file__).parents[1] / "docs/tutorial.md").read_text()
GIT = {
    "GIT_CONFIG_GLOBAL": "/dev/null",
    "GIT_AUTHOR_NAME": "test",
    "GIT_AUTHOR_EMAIL": "test@example.invalid",
    "GIT_COMMITTER_NAME": "test",
    "GIT_COMMITTER_EMAIL": "test@example.invalid",
    "LC_ALL": "C.UTF-8",
}


@dataclass
class Command:
    text: str
    output: list[str]
    status: int = 0


def commands():
    found = []
    for block in re.findall(r"```console\n(.*?)```", PAGE, re.DOTALL):
        for entry in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
            text, *output = entry.splitlines()
            if text == "echo $?":
                found[-1].status = int(*output)
            else:
                found.append(Command(text, output))
    return found


def shows(output, lines):
    """Whether `output` has these lines in this order. Where a long line wraps does not matter."""
    rest = " ".join(output.split())
    for line in lines:
        for piece in line.split("..."):
            wanted = " ".join(piece.split())
            if wanted not in rest:
                return False
            rest = rest[rest.index(wanted) + len(wanted) :]
    return True


def test_an_output_that_lacks_a_line_or_has_another_order_is_noticed():
    assert shows("a\n  b 12 c\nd", ["a b ... c", "", "...", "d"])
    assert not shows("a\nb", ["a", "c"])
    assert not shows("a\nb", ["b", "a"])


def test_no_block_is_left_out():
    assert set(re.findall(r"^```(\w+)", PAGE, re.MULTILINE)) == {"python", "console"}
    assert {"check", "record", "verify"} <= set(re.findall(r"^\$ samebits (\w+)", PAGE, re.MULTILINE))
    assert any(command.text.startswith("git bisect run") for command in commands())


def test_the_tutorial(project):
    files = re.findall(r"`(\w+\.py)`:\n\n```python\n(.*?)```", PAGE, re.DOTALL)
    assert len(files) == PAGE.count("```python")
    for name, source in files:
        project.write(name, source)
    for command in commands():
        done = subprocess.run(
            ["bash", "-c", command.text],
            cwd=project.folder,
            env=project.environment | GIT,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=900,
        )
        transcript = f"$ {command.text}\n{done.stdout}"
        print(transcript)  # Shown if the test fails.
        assert done.returncode == command.status, transcript
        assert shows(done.stdout, command.output), transcript
