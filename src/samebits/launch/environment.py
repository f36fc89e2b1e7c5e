"""The environment that makes every Python process of a trial or a pinned run start the probe."""

from __future__ import annotations

import os
import shlex
import shutil
import sys
from collections.abc import Mapping

from samebits import variables
from samebits.plan import Pins, Plan, to_json
from samebits.sources import environment as settings

_BOOT = os.path.join(os.path.dirname(__file__), "boot")

# A shell script that says `PYTHONPATH=src python train.py` would drop the probe, so these commands put it back.
_SHIMMED = ("python", "python3", "torchrun", "accelerate")
_SHIM = """\
#!/bin/sh
case ":$PYTHONPATH:" in :{boot}:*) ;; *) export PYTHONPATH={boot}${{PYTHONPATH:+:$PYTHONPATH}} ;; esac
case $PATH in {shims}:*) PATH=${{PATH#*:}}; exec {name} "$@" ;; esac
exec {found} "$@"
"""


def trial_environment(
    base: Mapping[str, str], command: list[str], plan: Plan, pins: Pins | None, folder: str
) -> dict[str, str]:
    """`base`, for the trial whose plan lies in `folder`."""
    environment = {name: value for name, value in base.items() if name not in variables.ALL} | plan.start.environment
    environment |= {variables.TRIAL: folder, variables.PROJECT: os.getcwd()}
    environment = run_environment(environment, command, pins, folder)
    if environment.get("PYTHONHASHSEED", "") in ("", "random") and not plan.output.passive:
        environment["PYTHONHASHSEED"] = plan.hash_seed
    return environment


def run_environment(base: Mapping[str, str], command: list[str], pins: Pins | None, folder: str) -> dict[str, str]:
    """`base`, for a pinned or a recorded run whose processes share `folder`."""
    environment = dict(base)
    _reach(environment, command, folder)
    if pins is not None:
        _pin(environment, pins)
    return environment


def _pin(environment: dict[str, str], pins: Pins) -> None:
    environment[variables.PINS] = to_json(pins)
    environment["PYTHONHASHSEED"] = environment.get("PYTHONHASHSEED") or "0"  # Not the seed: vocabularies hang on it.
    settings.fill_in(environment)
    if pins.threads is not None:
        environment |= settings.thread_variables(pins.threads, environment)


def _reach(environment: dict[str, str], command: list[str], folder: str) -> None:
    environment |= {variables.BOOT: _BOOT, variables.CLAIMS: folder, variables.STREAM: ""}
    environment[variables.TASK] = variables.task_of(environment)
    if variables.TRIAL not in environment:
        environment.pop(variables.PROCESS, None)
    environment["PYTHONPATH"] = variables.with_entry(_BOOT, environment.get("PYTHONPATH"))
    if command[0] != sys.executable and os.path.isdir(folder) and _write_shims(shims := os.path.join(folder, "bin")):
        environment["PATH"] = variables.with_entry(shims, environment.get("PATH"))


def _write_shims(folder: str) -> bool:
    """Returns whether they can be run, which some mounts forbid."""
    os.mkdir(folder)
    usable = False
    for name in _SHIMMED:
        if found := shutil.which(name):
            quoted = {"boot": _BOOT, "shims": folder, "found": os.path.abspath(found)}
            with open(path := os.path.join(folder, name), "wb") as shim:
                shim.write(os.fsencode(_SHIM.format(name=name, **{k: shlex.quote(v) for k, v in quoted.items()})))
            os.chmod(path, 0o700)
            usable = os.access(path, os.X_OK)
    return usable
