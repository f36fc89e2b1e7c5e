"""Libraries, devices, threads and switches. Run as a program, it prints which switches are loose."""

from __future__ import annotations

import contextlib
import importlib.metadata
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import torch

from samebits.doctor.results import Result, Row, Table, json_from
from samebits.probe.sbr import conditions
from samebits.runtime.processors import cores
from samebits.sources import environment

_OPTIONAL = {
    "llvmlite": "portable() and exact",
    "transformers": "samebits llm --model",
    "openai": "samebits llm --endpoint",
    "safetensors": "diff on .safetensors files",
    "gymnasium": "samebits doctor --rl",
}
_ADVICE = {
    "processor/instruction set": "stock kernels round differently on another; portable() does not",
    "threads/PyTorch": "stock kernels round differently with another count; set it, or use portable()",
    "library/torch": "another release or build may round differently; pin it",
    "library/numpy": "another release may draw other numbers from a Generator; pin it",
}
_KEEP = "keep it the same"


def run() -> Result:
    """List the settings, and check that `samebits run` pins those that are loose."""
    loose, result = _loose(), Result()
    values = conditions.surroundings() | conditions.settings() | dict(_others())
    values |= {name: "not set" for name in loose if name not in values}
    rows: list[Row] = [
        {"item": name, "value": value, "advice": loose.get(name) or _advice(name)}
        for name, value in sorted(values.items())
        if not name.startswith(("library/", "samebits/")) or name in _ADVICE or name[8].isupper()
    ]
    result.tables = [Table("conditions", "This machine", rows), Table("packages", "Optional packages", _packages())]
    advice = "samebits run train.py, or samebits.seed(0)"
    result.found(bool(loose), f"{len(loose)} setting{'s are' if len(loose) > 1 else ' is'} not pinned", advice)
    left = _loose_under_run()
    yours = [name for name in left if name.removeprefix("variable/") in os.environ]
    words = f"run pins all but your {yours[0].removeprefix('variable/')}" if yours else "run pins them all"
    result.cure(len(left) == len(yours), words, f"run leaves {', '.join(left)} loose")
    return result


def _advice(name: str) -> str:
    return _ADVICE.get(name) or ("" if name.startswith("device/") else _KEEP)


def _loose() -> dict[str, str]:
    """With the advice for each. What concerns only a GPU counts only where there is one."""
    backends: Any = torch.backends
    has_gpu, found = torch.cuda.is_available(), {}
    if not torch.are_deterministic_algorithms_enabled():
        found["switch/deterministic algorithms"] = "LOOSE: some ops add in any order; switch it on"
    if not os.environ.get("PYTHONHASHSEED", "").isdecimal():
        found["variable/PYTHONHASHSEED"] = "LOOSE: sets of strings change their order; export PYTHONHASHSEED=0"
    if backends.cudnn.benchmark:
        found["switch/cudnn.benchmark"] = "LOOSE: timings choose a GPU's algorithms; switch it off"
    if has_gpu and not backends.cudnn.deterministic:
        found["switch/cudnn.deterministic"] = "LOOSE: convolutions may add in any order; switch it on"
    for name, switch in {"cudnn.conv": backends.cudnn.conv, "cuda.matmul": backends.cuda.matmul}.items():
        if has_gpu and switch.fp32_precision == "tf32":
            found[f"switch/{name}.fp32_precision"] = "LOOSE: TF32 rounds differently on each kind of GPU; use ieee"
    if has_gpu and "CUBLAS_WORKSPACE_CONFIG" not in os.environ:
        found["variable/CUBLAS_WORKSPACE_CONFIG"] = "LOOSE: cuBLAS may vary between streams; set it to :4096:8"
    for conflict in environment.conflicts(os.environ):
        found[f"variable/{conflict.partition('=')[0]}"] = f"LOOSE: {conflict.partition('though ')[2]}"
    return found


def _others() -> Iterator[tuple[str, str]]:
    backends: Any = torch.backends
    yield "processor/usable cores", str(len(cores()) or os.cpu_count())
    yield "library/MKL", "in use" if backends.mkl.is_available() else "not in this build"
    yield "library/OneDNN", "in use" if backends.mkldnn.is_available() else "not in this build"
    yield "switch/mkldnn.deterministic", str(backends.mkldnn.deterministic)
    yield "switch/float32 matmul precision", torch.get_float32_matmul_precision()
    for name in ("fp16", "bf16"):
        switch = f"allow_{name}_reduced_precision_reduction"
        yield f"switch/cuda.matmul.{switch}", str(getattr(backends.cuda.matmul, switch))
    yield "switch/flushing denormals", str(sys.float_info.min / 2 == 0)
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        yield f"device/cuda:{index}", f"{torch.cuda.get_device_name(index)}, CUDA {torch.version.cuda}"
        yield "library/CuDNN", str(backends.cudnn.version())
    if not torch.cuda.is_available():
        yield "device/cuda", "none" if torch.version.cuda else "none; this build of PyTorch has no CUDA"


def _packages() -> list[Row]:
    rows = []
    for name, use in _OPTIONAL.items():
        version = None
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            version = importlib.metadata.version(name)
        rows.append({"package": name, "version": version, "advice": f"{'' if version else 'install it '}for {use}"})
    return rows


def _loose_under_run() -> list[str]:
    with tempfile.TemporaryDirectory() as empty:  # Away from the user's modules and defaults.
        return list(json_from("samebits run fails", "-m", "samebits", "run", "-m", __name__, cwd=empty))


if __name__ == "__main__":
    print(json.dumps(_loose()))
