"""Layer, group, batch and weight normalisation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samebits.kernels import backend
from samebits.kernels.backend import converted, elementwise, reduce
from samebits.kernels.lang.memory import working_dtype
from samebits.kernels.lang.values import Value, fma
from samebits.kernels.operands import require_float
from samebits.kernels.ops.arguments import check, in_format_of, same_float
from samebits.kernels.table import composite, op

Optional = Tensor | None


def _parameter_dtype(x: Tensor, shape: Sequence[int], *parameters: Optional) -> torch.dtype:
    """Also that of the saved statistics. It is the input's, or float32 beside a 16-bit input."""
    require_float(x.dtype)
    given = [each for each in parameters if each is not None]
    for each in given:
        check(each.shape == tuple(shape), f"expected a parameter of shape {list(shape)}, but got {list(each.shape)}")
        check(each.dtype in (x.dtype, working_dtype(x.dtype)), f"a {each.dtype} parameter doesn't fit {x.dtype} input")
    return given[0].dtype if given else x.dtype


def _saved(x: Tensor, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    return converted(x, dtype).resize_(shape)


def _statistics(x: Tensor, shape: tuple[int, int, int], mean: Tensor, rstd: Tensor) -> tuple[Tensor, Tensor]:
    check(
        mean.numel() == rstd.numel() == shape[1] and x.numel() == math.prod(shape), "the statistics don't fit the input"
    )
    return mean, rstd


def _rows(x: Tensor, normalized: Sequence[int]) -> tuple[int, int, int]:
    fits = len(normalized) and x.shape[-len(normalized) :] == tuple(normalized)
    check(fits, f"Given normalized_shape={list(normalized)}, but got input of size {list(x.shape)}")
    return 1, math.prod(x.shape[: -len(normalized)]), math.prod(normalized)


@op("native_layer_norm")
def layer_norm(
    x: Tensor, normalized: Sequence[int], weight: Optional, bias: Optional, eps: float
) -> tuple[Tensor, ...]:
    shape, dtype = _rows(x, normalized), _parameter_dtype(x, normalized, weight, bias)
    out, mean, rstd, _ = backend.norm(x, shape, weight, bias, eps, by_row=False)
    kept = (*x.shape[: -len(normalized)], *[1] * len(normalized))
    return out, _saved(mean, dtype, kept), _saved(rstd, dtype, kept)


@op("native_layer_norm_backward")
def layer_norm_backward(
    grad: Tensor, x: Tensor, normalized: Sequence[int], mean: Tensor, rstd: Tensor, weight: Optional, bias: Optional,
    wanted: Sequence[bool],
) -> tuple[Optional, ...]:  # fmt: skip
    same_float(x, grad)
    shape, dtype = _rows(x, normalized), _parameter_dtype(x, normalized, weight, bias)
    to_x, *terms = backend.norm_backward(
        grad.expand_as(x), x, shape, weight, *_statistics(x, shape, mean, rstd), by_row=False
    )
    pairs = zip(terms, wanted[1:], strict=True)
    sums = (reduce(each.view(shape[1:]), [0], dtype).resize_(normalized) if asked else None for each, asked in pairs)
    return to_x if wanted[0] else None, *sums


def _affine(x: Value, mean: Value, rstd: Value, weight: Value, bias: Value) -> Value:
    return fma((x - mean) * rstd, weight, bias)


def _by_channel(x: Tensor, parameter: Optional, default: float) -> Any:
    return default if parameter is None else parameter.reshape(-1, *[1] * (x.dim() - 2))


def _groups(x: Tensor, samples: int, channels: int, length: int, groups: int) -> tuple[int, int, int]:
    check(groups > 0 and channels % groups == 0, f"{channels} channels can't be divided into {groups} groups")
    check(x.numel() == samples * channels * length, "the sizes don't fit the input")
    return 1, samples * groups, channels // groups * length


@op("native_group_norm")
def group_norm(x: Tensor, weight: Optional, bias: Optional, *settings: Any) -> tuple[Tensor, ...]:
    samples, channels, length, groups, eps = settings
    shape, dtype = _groups(x, *settings[:4]), _parameter_dtype(x, [channels], weight, bias)
    plain, mean, rstd, _ = backend.norm(x.to(working_dtype(x.dtype)), shape, None, None, eps, by_row=False)
    out = plain if plain.dtype is x.dtype else x.new_empty(x.shape)
    rows, target = plain.view(samples, channels, length), out.view(samples, channels, length)
    elementwise(
        fma, rows, _by_channel(rows, weight, 1), _by_channel(rows, bias, -0.0), into=rows if out is plain else target
    )
    return in_format_of(out, x), _saved(mean, dtype, (samples, groups)), _saved(rstd, dtype, (samples, groups))


@op("native_group_norm_backward")
def group_norm_backward(
    grad: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Optional, *settings: Any
) -> tuple[Optional, ...]:
    samples, channels, length, _, wanted = settings
    shape, working = _groups(x, *settings[:4]), working_dtype(x.dtype)
    _parameter_dtype(x, [channels], weight)
    wide, grad = x.to(working), grad.to(working).expand_as(x).reshape(samples, channels, length)
    slope = grad * _by_channel(grad, weight, 1)
    to_x, *_ = backend.norm_backward(slope, wide, shape, None, *_statistics(x, shape, mean, rstd), by_row=False)
    statistics = (each.reshape(shape[1], 1) for each in (mean, rstd))
    plain = elementwise(_affine, wide.reshape(shape[1:]), *statistics, 1, 0, dtype=working).reshape(grad.shape)
    sums = [reduce(each, (0, 2), mean.dtype) for each in (grad * plain, grad)]
    results = in_format_of(converted(to_x, x.dtype), x), *sums
    return tuple(each if asked else None for each, asked in zip(results, wanted, strict=True))


def _channels(x: Tensor) -> tuple[Tensor, tuple[int, int, int]]:
    """A channel's rows are its samples or, if those have one element each, one row across them."""
    check(x.dim() >= 2, f"expected at least 2 dimensions, but got {x.dim()}")
    length = math.prod(x.shape[2:])
    return (x.transpose(0, 1), (1, x.shape[1], len(x))) if length == 1 else (x, (len(x), x.shape[1], length))


def _laid_out(result: Tensor, arranged: Tensor, x: Tensor) -> Tensor:
    return in_format_of(result if arranged is x else result.transpose(0, 1).contiguous(), x)


def _running_rstd(variance: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    return (variance.to(working_dtype(dtype)) + eps).rsqrt_()


@op("native_batch_norm", "_native_batch_norm_legit")
def batch_norm(x: Tensor, weight: Optional, bias: Optional, *rest: Any) -> tuple[Tensor, ...]:
    rest = rest if len(rest) == 5 else (None, None, *rest)  # One overload has no running statistics.
    running_mean, running_var, training, momentum, eps = rest
    arranged, shape = _channels(x)
    dtype = _parameter_dtype(x, shape[1:2], weight, bias, running_mean, running_var)
    if not training:
        check(running_mean is not None and running_var is not None, "evaluation needs running_mean and running_var")
        terms = (running_mean, 0), (_running_rstd(running_var, eps, x.dtype), 1), (weight, 1), (bias, -0.0)
        out = elementwise(_affine, x, *(_by_channel(x, *term) for term in terms), dtype=x.dtype)
        return out, x.new_empty(0, dtype=dtype), x.new_empty(0, dtype=dtype)
    out, mean, rstd, variance = backend.norm(arranged, shape, weight, bias, eps, by_row=True)
    count = shape[0] * shape[2]
    for running, new, factor in ((running_mean, mean, 1), (running_var, variance, count / (count - 1 or math.nan))):
        if running is not None:
            elementwise(_moved, running, 1 - momentum, new, momentum * factor, into=running)
    return _laid_out(out, arranged, x), converted(mean, dtype), converted(rstd, dtype)


def _moved(old: Value, old_share: Value, new: Value, new_share: Value) -> Value:
    return fma(new, new_share, old * old_share)


@op("_batch_norm_with_update")
def batch_norm_with_update(x: Tensor, *args: Any) -> tuple[Tensor, ...]:
    return *batch_norm(x, *args[:4], True, *args[4:]), x.new_empty(0, dtype=torch.uint8)


@op("native_batch_norm_backward", "batch_norm_backward")
def batch_norm_backward(
    grad: Tensor, x: Tensor, weight: Optional, running_mean: Any, running_var: Any, mean: Any, rstd: Any,
    training: bool, eps: float, wanted: Sequence[bool], reserve: Optional = None,
) -> tuple[Optional, ...]:  # fmt: skip
    same_float(x, grad)
    arranged, shape = _channels(x)
    dtype = _parameter_dtype(x, shape[1:2], weight, running_mean, running_var, mean if training else None)
    if not training:
        mean, rstd = running_mean, _running_rstd(running_var, eps, x.dtype)
    slopes = _channels(grad.expand_as(x))[0]
    to_x, *sums = backend.norm_backward(
        slopes, arranged, shape, weight, *_statistics(x, shape, mean, rstd), by_row=True
    )
    if training:
        to_x = _laid_out(to_x, arranged, x)
    else:
        to_x = elementwise(_affine, grad, 0, _by_channel(x, rstd, 1), _by_channel(x, weight, 1), -0.0, dtype=x.dtype)
    results = to_x, *(converted(each, dtype) for each in sums)
    return tuple(each if asked else None for each, asked in zip(results, wanted, strict=True))


@composite("_weight_norm")
def weight_norm(direction: Tensor, size: Tensor, dim: int = 0) -> Tensor:
    return direction * (size / torch.norm_except_dim(direction, 2, dim))
