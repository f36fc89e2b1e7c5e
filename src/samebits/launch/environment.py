"""The environment that makes every Python process of a trial start the probe."""

from __future__ import annotations

import os
import shlex
import shutil
from collections.abc import Mapping
from pathlib import Path

import samebits
from samebits import variables
from samebits.plan import Plan

# Loads this copy of samebits by its path, since the target's interpreter may not have it installed. Then steps aside
# for the sitecustomize that it shadows.
_SITECUSTOMIZE = """\
import os, sys

def _start():
    import importlib.util
    spec = importlib.util.spec_from_file_location("samebits", {package!r})
    sys.modules["samebits"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["samebits"])
    importlib.import_module("samebits.probe.boot").start()

sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
if sys.version_info >= (3, 10) and os.environ.get({trial!r}):
    _start()
_ours = sys.modules.pop("sitecustomize")
try:
    import sitecustomize
except ImportError as error:
    if error.name != "sitecustomize":
        raise
finally:
    sys.modules.setdefault("sitecustomize", _ours)
"""

# A shell script that says `PYTHONPATH=src python train.py` would drop the probe, so these commands put it back.
_SHIMMED = ("python", "python3", "torchrun", "accelerate")
_SHIM = """\
#!/bin/sh
case ":$PYTHONPATH:" in :{boot}:*) ;; *) export PYTHONPATH={boot}${{PYTHONPATH:+:$PYTHONPATH}} ;; esac
case $PATH in {shims}:*) PATH=${{PATH#*:}}; exec {name} "$@" ;; esac
exec {found} "$@"
"""


def write_boot_folder(folder: Path) -> None:
    shims = folder / "bin"
    shims.mkdir(parents=True)
    (folder / "sitecustomize.py").write_text(_SITECUSTOMIZE.format(package=samebits.__file__, trial=variables.TRIAL))
    for name in _SHIMMED:
        if found := shutil.which(name):
            quoted = {"boot": folder, "shims": shims, "found": os.path.abspath(found)}
            (shims / name).write_text(_SHIM.format(name=name, **{k: shlex.quote(str(v)) for k, v in quoted.items()}))
            (shims / name).chmod(0o700)


def trial_environment(base: Mapping[str, str], plan: Plan, *, boot: Path, trial: Path, shims: bool) -> dict[str, str]:
    environment = {name: value for name, value in base.items() if name not in variables.ALL}
    environment[variables.TRIAL] = str(trial)
    environment[variables.BOOT] = str(boot)
    environment[variables.PROJECT] = os.getcwd()
    environment["PYTHONPATH"] = variables.with_entry(str(boot), base.get("PYTHONPATH"))
    if shims and os.access(boot / "bin" / "python3", os.X_OK):
        environment["PATH"] = variables.with_entry(str(boot / "bin"), base.get("PATH"))
    if base.get("PYTHONHASHSEED", "") in ("", "random"):
        environment["PYTHONHASHSEED"] = plan.hash_seed
    return environment
