"""The demo's check works from an installed copy, away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    options["env"] = {name: value for name, value in options.get("env", os.environ).items() if name != "PYTHONPATH"}
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True, **options).stdout


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.sweep)])
def test_the_demo(project, tmp_path, source):
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT)
        [requirement] = tmp_path.glob("samebits-*-py3-none-any.whl")
    else:
        requirement = f"git+{ROOT.as_uri()}"
    python = tmp_path / "env/bin/python"
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", requirement)
    # The dependencies come from this environment. Its own .pth files, which lead to the checkout, are not read.
    [packages] = (tmp_path / "env/lib").glob("*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert run(python, "-c", "import samebits; print(samebits.__file__)", cwd=tmp_path).startswith(str(packages))

    shutil.copy(ROOT / "examples/digits.py", project.folder)
    command = [python.with_name("samebits"), "check", "--json", "digits.py"]
    done = subprocess.run(command, cwd=project.folder, env=project.environment, capture_output=True, text=True)
    [finding] = json.loads(done.stdout)["findings"]
    assert (done.returncode, finding["cause"], finding["proved"]) == (1, "hash-order", True)
    assert finding["origin"] == {"file": "digits.py", "line": project.line("digits.py", "set(names)")}
    assert [path.name for path in project.folder.iterdir()] == ["digits.py"]
