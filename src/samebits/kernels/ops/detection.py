"""torchvision's detection ops. Boxes and places are computed in the working precision, one IEEE operation at a time."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samebits.kernels.backend import converted
from samebits.kernels.lang.memory import working_dtype
from samebits.kernels.ops.arguments import check, check_range, same_float
from samebits.kernels.ops.on_cuda import by_way_of_the_cpu
from samebits.kernels.table import composite, decomposed


def _numbers(x: Tensor) -> Any:
    return x.detach().to("cpu", working_dtype(x.dtype)).numpy()


@decomposed("torchvision::nms")
def nms(boxes: Tensor, scores: Tensor, threshold: float) -> Any:
    """Of equal scores, the lowest index comes first."""
    if boxes.dim() != 2 or boxes.shape[1] != 4 or scores.shape != boxes.shape[:1]:
        return NotImplemented  # It raises.
    corners, rest, kept = _numbers(boxes), scores.argsort(descending=True, stable=True).cpu().numpy(), []
    with np.errstate(all="ignore"):
        areas = (corners[:, 2] - corners[:, 0]) * (corners[:, 3] - corners[:, 1])
        while len(rest):
            best, rest = rest[0], rest[1:]
            kept.append(int(best))
            sides = np.minimum(corners[best, 2:], corners[rest, 2:]) - np.maximum(corners[best, :2], corners[rest, :2])
            shared = np.maximum(sides[:, 0], 0) * np.maximum(sides[:, 1], 0)
            rest = rest[~((shared / (areas[best] + areas[rest] - shared)).astype(np.float64) > threshold)]
    return torch.tensor(kept, dtype=torch.int64, device=boxes.device)


def _shares(start: Any, stop: Any, bins: int, size: int, ratio: int, aligned: bool) -> tuple[slice, Tensor]:
    """Along one side of a box: the pixels that its samples read, and their float64 weights for each bin."""
    number = type(start)
    step = (stop - start if aligned else max(stop - start, number(1))) / number(bins)
    count = ratio if ratio > 0 else math.ceil(step)
    within = (np.arange(count, dtype=number)[:, None] + number(0.5)) * step / number(max(count, 1))
    places = (start + np.arange(bins, dtype=number) * step + within).astype(np.float64)
    is_inside, places = (places >= -1) & (places <= size), places.clip(0, size - 1)
    pixels = slice(int(places.min()), min(int(places.max()) + 2, size)) if places.size else slice(0, 0)
    near = np.maximum(1 - abs(places[..., None] - np.arange(pixels.start, pixels.stop)), 0) * is_inside[..., None]
    return pixels, torch.from_numpy(sum(near, np.zeros(near.shape[1:])) / max(count, 1))


def _windows(
    boxes: Tensor, scale: float, bins: tuple[int, int], shape: Any, ratio: int, aligned: bool
) -> Iterator[tuple[Any, Tensor, Tensor]]:
    """For each box: the index of what it reads, and the weights of the rows and of the columns."""
    check(boxes.dim() == 2 and boxes.shape[1] == 5 and len(shape) == 4, "rois must have shape as Tensor[K, 5]")
    check(boxes.isfinite().all(), "rois must be finite")
    check_range(boxes[:, 0].long(), 0, shape[0])
    for image, *corners in _numbers(boxes):
        left, top, right, bottom = (each * type(each)(scale) - type(each)(0.5 * aligned) for each in corners)
        rows, down = _shares(top, bottom, bins[0], shape[2], ratio, aligned)
        columns, across = _shares(left, right, bins[1], shape[3], ratio, aligned)
        yield (int(image), slice(None), rows, columns), down.to(boxes.device), across.to(boxes.device)


@decomposed("torchvision::roi_align")
def roi_align(x: Tensor, boxes: Tensor, scale: float, height: int, width: int, ratio: int, aligned: bool) -> Tensor:
    """Two matrix products in float64 for each box, along the rows and then along the columns."""
    same_float(x, boxes)
    out = x.new_empty((len(boxes), x.shape[1], height, width))
    for at, (window, down, across) in enumerate(_windows(boxes, scale, (height, width), x.shape, ratio, aligned)):
        out[at] = converted(((x[window].double() @ across.T).mT @ down.T).mT, x.dtype)
    return out


@decomposed("torchvision::_roi_align_backward")
def roi_align_backward(grad: Tensor, boxes: Tensor, scale: float, height: int, width: int, *rest: Any) -> Tensor:
    """The boxes are added in their order, in float64."""
    *shape, ratio, aligned = rest
    total = grad.new_zeros(shape, dtype=torch.float64)
    for at, (window, down, across) in enumerate(_windows(boxes, scale, (height, width), shape, ratio, aligned)):
        total[window].add_((grad[at].double().mT @ down).mT @ across)
    return converted(total, grad.dtype)


def _own_channels(like: Tensor, count: int, channels: int, height: int, width: int) -> Tensor:
    """The channel that each output of a position-sensitive op reads."""
    check(channels % (height * width) == 0, "input channels must be a multiple of pooling height * pooling width")
    return torch.arange(channels, device=like.device).view(-1, height, width).expand(count, -1, -1, -1)


@decomposed("torchvision::ps_roi_align")
def ps_roi_align(x: Tensor, boxes: Tensor, scale: float, height: int, width: int, ratio: int) -> Any:
    own = _own_channels(x, len(boxes), x.shape[1], height, width)
    parts = [roi_align(x, box, scale, height, width, ratio, True).gather(1, own[:1]) for box in boxes.split(1)]
    return torch.cat(parts) if len(boxes) else x.new_empty(own.shape), own.int().contiguous()


@decomposed("torchvision::_ps_roi_align_backward")
def ps_roi_align_backward(grad: Tensor, boxes: Tensor, own: Tensor, scale: float, *rest: int) -> Tensor:
    height, width, ratio, *shape = rest
    spread = grad.new_zeros((len(boxes), shape[1], height, width)).scatter_(1, own.long(), grad)
    return roi_align_backward(spread, boxes, scale, height, width, *shape, ratio, True)


def _as_on_the_cpu(name: str, x: Tensor, *args: Any) -> Any:
    """There it only compares, or adds in an order that the shapes fix."""
    return NotImplemented if x.is_cpu else by_way_of_the_cpu(name, x, *args)


for _name in ("roi_pool", "_roi_pool_backward", "ps_roi_pool", "_ps_roi_pool_backward"):
    decomposed(f"torchvision::{_name}")(functools.partial(_as_on_the_cpu, f"torchvision::{_name}"))


@composite("torchvision::deform_conv2d")
def deform_conv2d(x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *settings: Any) -> Tensor:
    """Each tap is interpolated from its four pixels, row by row, and the taps go into a matrix product."""
    *geometry, groups, offset_groups, is_masked = settings
    same_float(x, weight, offset, bias)
    check(x.dim() == weight.dim() == offset.dim() == 4, "input, weight and offset must have four dimensions")
    places, sizes, taps = [], offset.shape[2:], weight.shape[2:]
    moves = offset.to(working_dtype(x.dtype)).reshape(len(x), offset_groups, *taps, 2, *sizes).unbind(4)
    for dim, (stride, padding, dilation) in enumerate((geometry[::2], geometry[1::2])):
        expected = (x.shape[2 + dim] + 2 * padding - dilation * (taps[dim] - 1) - 1) // stride + 1
        check(sizes[dim] == expected, f"offset output dims: {list(sizes)} don't fit the convolution")
        steps = torch.arange(taps[dim], device=x.device)[:, None] * dilation
        start = steps + torch.arange(sizes[dim], device=x.device) * stride - padding
        places.append(
            (moves[dim] + (start[None, :, None, :] if dim else start[:, None, :, None])).flatten(2)[:, :, None]
        )
    pixels, total = x.to(places[0].dtype).flatten(2).unflatten(1, (offset_groups, -1)), places[0].new_zeros(())
    for down, across in ((0, 0), (0, 1), (1, 0), (1, 1)):
        row, column = places[0].detach().floor() + down, places[1].detach().floor() + across
        shares = (
            1 + (place - at if on else at - place)
            for place, at, on in zip(places, (row, column), (down, across), strict=True)
        )
        is_inside = (row >= 0) & (row < x.shape[2]) & (column >= 0) & (column < x.shape[3])
        index = (row.long() * x.shape[3] + column.long()).where(is_inside, 0).expand(-1, -1, pixels.shape[2], -1)
        total = total + (pixels.gather(3, index) * math.prod(shares)).where(is_inside, 0)
    total = total * mask.reshape(places[0].shape) if is_masked else total
    columns = total.reshape(len(x), groups, weight[0].numel(), sizes.numel())
    out: Tensor = weight.to(total.dtype).flatten(1).unflatten(0, (groups, -1)) @ columns
    return (out.reshape(len(x), len(weight), *sizes) + bias[:, None, None]).to(x.dtype)
