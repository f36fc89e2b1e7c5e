"""A notebook as the program."""

import json

import pytest

FAULTY = [
    "import numpy as np, torch\ntorch.manual_seed(0)",
    "%%time\n\n!echo loading\nx = torch.tensor(np.random.rand(8, 4)).float()",
    "torch.nn.Linear(4, 1)(x)",
]


def notebook(*sources, language="python"):
    """Its first cell is text. A cell may be a pair of its source and a tag."""
    cells = [{"cell_type": "markdown", "metadata": {}, "source": "# A title"}]
    for each in sources:
        source, *tags = each if isinstance(each, tuple) else [each]
        cells.append({"cell_type": "code", "metadata": {"tags": tags}, "source": source.splitlines(keepends=True)})
    return json.dumps({"nbformat": 4, "metadata": {"kernelspec": {"language": language}}, "cells": cells})


def test_compare_gives_the_cell_of_each_side(project):
    for name, power in (("old.ipynb", 2), ("new.ipynb", 3)):
        project.write(name, notebook("import torch\nx = torch.rand(9)", f"\ny = x**{power}", "y.sum().item()"))
    [finding] = project.report("compare", "old.ipynb", "new.ipynb")["findings"]
    assert finding["origin"] == {"file": "new.ipynb", "cell": 3, "line": 2}
    assert finding["counterpart"] == {"file": "old.ipynb", "cell": 3, "line": 2}


def test_a_finding_gives_the_cell_and_its_line(project, tmp_path):
    project.write("work/train.ipynb", notebook(*FAULTY))
    before = project.snapshot()
    [finding] = project.check("--html", str(tmp_path / "page.html"), "work/train.ipynb")["findings"]
    assert project.snapshot() == before
    assert (finding["cause"], finding["proved"]) == ("unseeded-rng", True)
    assert finding["origin"] == {"file": "work/train.ipynb", "cell": 3, "line": 4}
    assert finding["first_difference"]["cell"] == 3
    assert finding["fix"].endswith("samebits run work/train.ipynb")
    assert "train.ipynb:cell 3:4</span>  x = torch.tensor(np.random.rand(8, 4))" in (tmp_path / "page.html").read_text()


def test_recordings_of_a_notebook(project):
    for name, size in (("a.sbr", 8), ("b.sbr", 9)):
        project.write("train.ipynb", notebook("import torch", f"\nx = torch.rand({size})", "x.sum().item()"))
        project.record(name, "--pinned", "--detail", "ops", "train.ipynb")
    assert "--> train.ipynb:cell 3:2\n   |  x = torch.rand(9)" in project.samebits("diff", "a.sbr", "b.sbr").stdout
    assert project.report("verify", "b.sbr", "train.ipynb")["verdict"] == "reproducible"


def test_cells_run_as_in_jupyter_and_keep_their_lines(project):
    project.write(
        "work/helper.py",
        """
        import sys
        def at():
            print("at", sys._getframe(1).f_code.co_filename[-1], sys._getframe(1).f_lineno)
        """,
    )
    project.write("traitlets.py", "raise SystemExit('a file of the working folder hides a module')")
    cells = [
        "from helper import at",
        "\n\nat()\n!echo one \\\n  two\nat()\n%time at()",
        "%%time\n\ndef function():\n    at()\nfunction()",
        "%%capture captured\nat()",
        "captured.show()\nimport asyncio, inspect, os\nawait asyncio.sleep(0)\ndisplay(os.path.basename(os.getcwd()))",
        ("print('skipped')", "skip-execution"),
        ("1 / 0", "raises-exception"),
        "print(inspect.getsource(function), __name__)\n6 * 7",
    ]
    project.write("work/train.ipynb", notebook(*cells))
    done = project.start("run", "work/train.ipynb")
    printed = [line for line in done.communicate()[0].splitlines() if not line.startswith(("CPU times", "Wall time"))]
    assert done.returncode == 0
    assert printed[:7] == ["at 3 3", "one two", "at 3 6", "at 3 7", "at 4 4", "at 5 2", "'work'"]
    assert printed[7:10] == ["def function():", "    at()", " __main__"]
    assert printed[10].endswith("42")


@pytest.mark.parametrize(
    ("source", "error"),
    [("x = 0\n1 / x", "ZeroDivisionError"), ("%%capture\n1 / 0", "ZeroDivisionError"), ("%unknown", "UsageError")],
)
def test_a_failing_cell_ends_the_check(project, source, error):
    project.write("train.ipynb", notebook(source, "print('went on')"))
    report = project.check("train.ipynb")
    assert (report["verdict"], report["runs"]) == ("inconclusive", 1)
    assert f"cell 2 of train.ipynb failed with {error}" in report["output"]
    assert "went on" not in report["output"]


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        ("print(1)", [], "is no notebook, since it is not JSON"),
        ("[1]", [], "is no notebook"),
        ('{"nbformat": 4, "cells": [{"cell_type": "code", "source": 1}]}', [], "is no notebook"),
        ('{"nbformat": 3, "worksheets": []}', [], "is not in version 4"),
        (notebook("1", language="R"), [], "is a notebook of R"),
        (notebook(" "), [], "has no code"),
        (notebook("1"), ["--json"], "takes no arguments"),
    ],
)
def test_what_cannot_be_run_is_refused(project, text, arguments, message):
    project.write("train.ipynb", text)
    done = project.samebits("check", "train.ipynb", *arguments)
    assert done.returncode == 2 and message in done.stderr


def test_without_ipython(project):
    project.write("train.ipynb", notebook("1"))
    project.write("hiding/sitecustomize.py", "import sys\nsys.modules['IPython'] = None")
    done = project.samebits("check", "train.ipynb", env={"PYTHONPATH": "hiding"})
    assert done.returncode == 2 and "needs IPython" in done.stderr
