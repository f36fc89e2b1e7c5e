"""The `samebits_snapshot` fixture. Each test has a file of its own, so that parallel workers never share one."""

from __future__ import annotations

import hashlib
import json
import re
from pathlib import Path
from typing import Any, NoReturn

import pytest
import torch

from samebits import marks
from samebits.analysis.findings import shown_path
from samebits.files.replacing import replacing
from samebits.listing import listed
from samebits.masking import masked_copy
from samebits.recording.fingerprints import with_parts

FORMAT_VERSION = 1
_FOLDER = "samebits_snapshots"
_UPDATE = "pytest --samebits-update"
#: A value with more leaves than this keeps only its fingerprint.
_MOST_PARTS = 2000


class Snapshots:
    def __init__(self, item: pytest.Item, *, update: bool) -> None:
        self._path, self._update = _path_for(item), update
        self._taken: dict[str, Any] = {}

    def __call__(self, value: object, name: str | None = None) -> None:
        __tracebackhide__ = True
        name = str(len(self._taken)) if name is None else str(name)
        if name in self._taken:
            raise ValueError(f"this test has taken a snapshot named {name!r} already")
        fingerprint, parts = with_parts(value)
        marks.watch(f"snapshot {name}", [value, fingerprint])
        kept_parts = masked_copy(parts) if len(parts) <= _MOST_PARTS else {}
        ours = self._taken[name] = {"fingerprint": fingerprint, "parts": kept_parts, "made_with": _conditions()}
        if self._update:  # The others stay until the test has passed, since it may fail before it gets to them.
            return self._write(self._read() | self._taken)
        stored = self._read().get(name)
        if stored is None:
            self._fail(f"has no snapshot {name!r}; to take it, run {_UPDATE}")
        if stored["fingerprint"] != fingerprint:
            self._fail(f"holds other bits for snapshot {name!r}\n" + "\n".join(_explanation(stored, ours)))

    def drop_unused(self) -> None:
        """Once the test has passed, an update leaves only the snapshots that it took."""
        if self._update and self._taken:
            self._write(self._taken)

    def _fail(self, problem: str) -> NoReturn:
        __tracebackhide__ = True
        pytest.fail(masked_copy(f"{shown_path(str(self._path))} {problem}"), pytrace=False)

    def _read(self) -> dict[str, Any]:
        try:
            content = json.loads(self._path.read_bytes())
        except FileNotFoundError:
            return {}
        except RecursionError:
            problem = "it is nested too deeply"
        except (OSError, ValueError) as error:
            problem = str(error)
        else:
            version = content.get("format") if isinstance(content, dict) else None
            if type(version) is int and version > FORMAT_VERSION:
                self._fail(f"has format version {version}, and this samebits reads {FORMAT_VERSION}; upgrade it")
            if version == FORMAT_VERSION and _is_well_formed(content.get("snapshots")):
                return dict(content["snapshots"])
            problem = "it is no file of snapshots"
        if self._update:
            return {}
        self._fail(f"cannot be read ({problem}); restore it, or write it anew with {_UPDATE}")

    def _write(self, snapshots: dict[str, Any]) -> None:
        __tracebackhide__ = True
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(self._path) as file:
                file.write(json.dumps({"format": FORMAT_VERSION, "snapshots": snapshots}, indent=1).encode() + b"\n")
        except OSError as error:
            problem = error.strerror
        else:
            return
        self._fail(f"cannot be written, and is as it was: {problem}")


def _path_for(item: pytest.Item) -> Path:
    test = item.nodeid.partition("::")[2].replace("::", ".")
    name = re.sub(r"[^\w.\[\]-]", "_", test, flags=re.ASCII)[:100]
    if name != test:
        name += "-" + hashlib.sha256(test.encode(errors="replace")).hexdigest()[:8]
    return item.path.parent / _FOLDER / item.path.stem / f"{name}.json"


def _is_well_formed(snapshots: Any) -> bool:
    return isinstance(snapshots, dict) and all(
        isinstance(each, dict)
        and each.keys() >= {"fingerprint", "parts", "made_with"}
        and isinstance(each["fingerprint"], str)
        and _is_flat(each["parts"])
        and _is_flat(each["made_with"])
        for each in snapshots.values()
    )


def _is_flat(members: Any) -> bool:
    return isinstance(members, dict) and not any(isinstance(each, dict | list) for each in members.values())


def _conditions() -> dict[str, Any]:
    capability = torch.backends.cpu.get_cpu_capability()
    return {"torch": str(torch.__version__), "threads": torch.get_num_threads(), "instruction set": capability}


def _explanation(stored: dict[str, Any], ours: dict[str, Any]) -> list[str]:
    before, after = stored["parts"], ours["parts"]
    groups = {
        "changed": [path for path in after if before.get(path, after[path]) != after[path]],
        "new": [path for path in after if path not in before],
        "gone": [path for path in before if path not in after],
    }
    lines = [f"  {label}: {listed(paths, 5)}" for label, paths in groups.items() if paths and before and after]
    conditions = [
        f"  {key} was {was} and is {ours['made_with'].get(key)}, which can change bits outside samebits.portable()"
        for key, was in stored["made_with"].items()
        if ours["made_with"].get(key) != was
    ]
    return [*lines, *conditions, f"  if the change is intended, run {_UPDATE}"]
