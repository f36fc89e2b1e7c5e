"""The source and the axis that CONTRIBUTING.md adds, in a copy of the package."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture
def package(project, tmp_path):
    """With the page's files written, and the axis named in its one list."""
    package = tmp_path / "src/samebits"
    shutil.copytree(ROOT / "src/samebits", package)
    source, probe, experiment = re.findall(r"```python\n(.*?)```", (ROOT / "CONTRIBUTING.md").read_text(), re.DOTALL)
    (package / "sources/host.py").write_text(source)
    (package / "axes/umask").mkdir()
    for name, text in {"__init__": "", "probe": probe, "experiment": experiment}.items():
        (package / f"axes/umask/{name}.py").write_text(text)
    axes = package / "axes/__init__.py"
    axes.write_text(axes.read_text().replace('"threads"', '"umask", "threads"'))
    project.environment["PYTHONPATH"] = str(package.parent)
    return package


@pytest.mark.parametrize(
    ("value", "options", "cause"),
    [("int(socket.gethostname()[-1])", [], "host-name"), ("os.umask(os.umask(0o022))", ["--vary", "umask"], "umask")],
)
def test_what_the_page_adds_finds_and_proves_its_cause(project, package, value, options, cause):
    project.write("train.py", f"import os, socket, torch\nvalue = {value}\nprint(torch.ones(2).mul(value).tolist())")
    [finding] = project.check(*options, "train.py")["findings"]
    assert (finding["cause"], finding["proved"], finding["origin"]["line"]) == (cause, True, 2)
    assert finding["first_difference"]["op"] == "aten.mul.Tensor"


def test_the_layer_check_keeps_an_axis_to_itself(project, package):
    def lint():
        command = [Path(sys.executable).with_name("lint-imports"), "--no-cache", "--config", ROOT / ".importlinter"]
        return subprocess.run(command, cwd=package.parent, env=project.environment, capture_output=True, text=True)

    assert lint().returncode == 0
    wrong = {
        "No axis imports another": ("axes/umask/probe.py", "axes.isa.probe"),
        "reaches an axis only through the list": ("commands/check.py", "axes.umask.probe"),
        "imports only those below it": ("experiments/verdict.py", "axes"),
        "does not import the other": ("axes/umask/probe.py", "axes.umask.experiment"),
    }
    for file, imported in wrong.values():
        with open(package / file, "a") as source:
            source.write(f"import samebits.{imported}\n")
    printed = " ".join(lint().stdout.split())
    assert [contract for contract in wrong if f"{contract} BROKEN" not in printed] == []
