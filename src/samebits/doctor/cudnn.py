"""The choice of convolution algorithm. Run as a program, it is one of the fresh processes that a GPU's part needs."""

from __future__ import annotations

import json
import random
import sys
import warnings

import torch
import torch.nn.functional as F
from torch import Tensor

from samebits.doctor import measures
from samebits.doctor.results import Result, Row, json_from, listed
from samebits.kernels.context import portable
from samebits.recording.fingerprints import fingerprint
from samebits.runtime.processors import using_threads

_BATCH, _PROCESSES, _SIDES = 16, 3, (14, 28, 33, 56)
_PINNED = "samebits.seed"
_MODES = ("benchmark on", "benchmark off", _PINNED)


def _convolve(x: Tensor, weight: Tensor) -> Tensor:
    return F.conv2d(x, weight, padding=1)


def run() -> Result:
    """Vary what chooses the algorithm of one convolution."""
    result, data = Result(), _data(16, "cpu")
    rows = _on_the_cpu(*data)
    result.add_table("cpu", "A convolution and its gradients on the CPU: the share of elements that change", rows)
    causes = [row["varied"] for row in rows if any(row[key] for key in row if key != "varied")]
    holds = []
    if result.can_cure():
        with portable():
            cured = _on_the_cpu(*data)
        result.add_table("portable", "The same under portable()", cured)
        holds.append(not any(row[key] for row in cured for key in row if key != "varied"))
    if torch.cuda.is_available():
        *stock, pinned = rows = [_in_fresh_processes(mode, "cuda") for mode in _MODES]
        result.add_table("cuda", "Fresh processes, which meet the shapes in other orders", rows)
        causes += [f"cudnn.{row['mode']}" for row in stock if row["shapes_that_differ"]]
        holds.append(not pinned["shapes_that_differ"])
    else:
        result.skipped.append("cudnn.benchmark on and off: PyTorch sees no CUDA device")
    advice = "keep these the same, or use portable(); on a GPU, samebits.seed"
    result.found(bool(causes), f"bits change with {listed(causes)}", advice)
    if holds:
        result.cure(all(holds), "the same bits")
    return result


def _data(side: int, device: str) -> list[Tensor]:
    chance = torch.Generator().manual_seed(side)
    shapes = (_BATCH, 48, side, side), (32, 48, 3, 3), (_BATCH, 32, side, side)
    return [torch.randn(shape, generator=chance).to(device) for shape in shapes]


def _with_gradients(x: Tensor, weight: Tensor, upstream: Tensor) -> list[Tensor]:
    x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
    output = _convolve(x, weight)
    return [output.detach(), *torch.autograd.grad(output, (x, weight), upstream)]


def _on_the_cpu(x: Tensor, weight: Tensor, upstream: Tensor) -> list[Row]:
    def in_batches(size: int) -> list[Tensor]:
        """A weight's gradient is a sum over the batch, so smaller batches have none to compare."""
        pairs = zip(x.split(size), upstream.split(size), strict=True)
        parts = [_with_gradients(rows, weight, gradient)[:2] for rows, gradient in pairs]
        return list(map(torch.cat, zip(*parts, strict=True)))

    usual = _with_gradients(x, weight, upstream)
    others = {"a repeat": _with_gradients(x, weight, upstream)}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It sets oneDNN's TF32 too, and warns of that without an Intel GPU.
        with torch.backends.mkldnn.flags(enabled=False):
            others["oneDNN off"] = _with_gradients(x, weight, upstream)
    last = (each.contiguous(memory_format=torch.channels_last) for each in (x, weight, upstream))
    others |= {"channels_last": _with_gradients(*last), "batch 1": in_batches(1), "batch 4": in_batches(4)}
    with using_threads(1 if torch.get_num_threads() > 1 else 2):
        others["threads"] = _with_gradients(x, weight, upstream)
    keys = ("output", "input_gradient", "weight_gradient")
    return [
        {"varied": name, **dict.fromkeys(keys), **dict(zip(keys, map(measures.v_c, usual, found), strict=False))}
        for name, found in others.items()
    ]


def _in_fresh_processes(mode: str, device: str) -> Row:
    command = "-m", __name__, mode, device
    runs = [json_from(f"a process with {mode} failed", *command, str(number)) for number in range(_PROCESSES)]
    differing = sum(len({run[side] for run in runs}) > 1 for side in runs[0])
    return {"mode": mode, "processes": _PROCESSES, "shapes": len(_SIDES), "shapes_that_differ": differing}


def _one_process(mode: str, device: str, number: str) -> None:
    torch.backends.cudnn.benchmark = mode == _MODES[0]
    if mode == _PINNED:
        from samebits.seeding import seed

        seed(0)
    sides = random.Random(number).sample(_SIDES, len(_SIDES))
    print(json.dumps({side: fingerprint(_with_gradients(*_data(side, device))) for side in sides}))


if __name__ == "__main__":
    _one_process(*sys.argv[1:])
