"""Convolutions of one to three dimensions, plain and transposed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samebits.kernels import convolution as kernels
from samebits.kernels.backend import reduce
from samebits.kernels.ops.arguments import check, for_each, in_format_of, is_integral, same_float
from samebits.kernels.table import op

Sizes = Sequence[int]


def _geometry(
    x: Tensor,
    weight: Tensor,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    extra: Sizes,
    groups: int,
) -> tuple[kernels.Geometry, list[int]]:
    """Also gives the shape of the output."""
    count = weight.dim() - 2
    check(
        count >= 1 and x.dim() == weight.dim(), f"weight of size {list(weight.shape)} doesn't fit input {list(x.shape)}"
    )
    named = {"stride": stride, "padding": padding, "dilation": dilation, "output_padding": extra}
    stride, padding, dilation, extra = (for_each(values, count, name) for name, values in named.items())
    check(
        min(*stride, *dilation, groups, *weight.shape[2:]) > 0, "stride, dilation, groups and kernel must be positive"
    )
    check(min(*padding, *extra) >= 0, "negative padding is not supported")
    channels = len(weight) if transposed else weight.shape[1] * groups
    check(
        x.shape[1] == channels and len(weight) % groups == 0,
        f"Given groups={groups}, weight of size {list(weight.shape)}, expected input{list(x.shape)} to have "
        f"{channels} channels, but got {x.shape[1]} channels instead",
    )
    sizes = []
    for size, taps, step, pad, gap, more in zip(
        x.shape[2:], weight.shape[2:], stride, padding, dilation, extra, strict=True
    ):
        reach = gap * (taps - 1) + 1
        check(not transposed or more < max(step, gap), "output padding must be smaller than either stride or dilation")
        sizes.append((size - 1) * step - 2 * pad + reach + more if transposed else (size + 2 * pad - reach) // step + 1)
    check(min(sizes) > 0, f"the input {list(x.shape)} is too small for a kernel of size {list(weight.shape[2:])}")
    shape = [len(x), weight.shape[1] * groups if transposed else len(weight), *sizes]
    return kernels.Geometry(stride, padding, dilation, groups), shape


@op("_convolution")
def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Any:
    if is_integral(x):
        return NotImplemented
    same_float(x, weight, bias)
    geometry, shape = _geometry(x, weight, *settings[:6])
    check(bias is None or list(bias.shape) == shape[1:2], f"expected bias to be 1-dimensional with {shape[1]} elements")
    run, bias = kernels.to_input if settings[3] else kernels.forward, None if bias is None else bias.contiguous()
    return in_format_of(run(x, weight, bias, geometry, shape[2:]), x, weight)


@op("convolution_backward")
def convolution_backward(
    grad: Tensor, x: Tensor, weight: Tensor, bias_sizes: Sizes | None, *settings: Any
) -> tuple[Tensor | None, ...]:
    same_float(grad, x, weight)
    geometry, shape = _geometry(x, weight, *settings[:6])
    check(list(grad.shape) == shape, f"expected a gradient of size {shape}, but got {list(grad.shape)}")
    transposed, wanted = settings[3], settings[6]
    to_x = to_weight = to_bias = None
    if wanted[0]:
        run = kernels.forward if transposed else kernels.to_input
        to_x = in_format_of(run(grad, weight, None, geometry, x.shape[2:]), x, weight)
    if wanted[1]:
        of_output, of_input = (x, grad) if transposed else (grad, x)
        to_weight = in_format_of(kernels.to_weight(of_output, of_input, geometry, weight.shape), weight)
    if wanted[2]:
        to_bias = reduce(torch.flatten(grad, 2), (0, 2), grad.dtype)
    return to_x, to_weight, to_bias
