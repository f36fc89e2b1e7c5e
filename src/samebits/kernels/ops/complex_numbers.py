"""What the ops do with complex arguments.

`add` and `mul` work on the parts, in their own precision. Other functions of single elements compute in float64, and
round once. A sum adds each part by itself, and a matrix product is a real one with two terms for each complex term.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from samebits.kernels.backend import update
from samebits.kernels.broadcasting import Formula
from samebits.kernels.lang.values import F64, Value
from samebits.kernels.maths import complex_numbers as maths
from samebits.kernels.maths.coefficients import LN2, LOG2_E, LOG10_E
from samebits.kernels.maths.complex_numbers import Complex
from samebits.kernels.operands import broadcast_shape, promoted
from samebits.kernels.ops.arguments import axes, axis, check
from samebits.kernels.table import on_complex

Function = Callable[..., Complex]


def _together(*operands: Any) -> list[Tensor]:
    """As complex tensors of one dtype."""
    dtype = promoted(*operands)
    made = (torch.as_tensor(each, dtype=dtype, device=getattr(each, "device", "cpu")) for each in operands)
    return [each.resolve_conj().resolve_neg() for each in made]


@functools.cache
def _on_parts(function: Function) -> Formula:
    def formula(_re: Value, _im: Value, *parts: Value) -> tuple[Value, Value]:
        result = function(*(Complex(re.to(F64), im.to(F64)) for re, im in zip(parts[::2], parts[1::2], strict=True)))
        return result.re, result.im

    return formula


def apply(function: Function, *operands: Any) -> Tensor:
    """A function of `Complex` values, on tensors and numbers."""
    given = _together(*operands)
    out = max(given, key=lambda each: not each.is_cpu).new_empty(broadcast_shape(*(each.shape for each in given)))
    update(_on_parts(function), (out.real, out.imag), *(part for each in given for part in (each.real, each.imag)))
    return out


_FUNCTIONS: dict[str, Function] = {
    **{name: getattr(maths, name) for name in ("reciprocal", "sqrt", "exp", "expm1", "log", "log1p")},
    **{name: getattr(maths, name) for name in ("sinh", "cosh", "tanh", "asin", "acos", "acosh", "atanh")},
    "rsqrt": lambda z: maths.reciprocal(maths.sqrt(z)),
    "exp2": lambda z: maths.exp(z * sum(LN2)),
    "log2": lambda z: maths.log(z) * LOG2_E[0],
    "log10": lambda z: maths.log(z) * LOG10_E[0],
    "sin": lambda z: maths.sinh(z.turned()).turned_back(),
    "cos": lambda z: maths.cosh(z.turned()),
    "tan": lambda z: maths.tanh(z.turned()).turned_back(),
    "asinh": lambda z: maths.asin(z.turned_back()).turned(),
    "atan": lambda z: maths.atanh(z.turned()).turned_back(),
    "sigmoid": lambda z: maths.reciprocal(maths.exp(-z) + 1),
    "sigmoid_backward": lambda grad, y: grad * ((-y + 1) * y).conj(),
    "tanh_backward": lambda grad, y: grad * (-y * y + 1).conj(),
    "lerp": lambda a, b, weight: a + weight * (b - a),
}
for _name, _function in _FUNCTIONS.items():
    on_complex(_name)(functools.partial(apply, _function))


@on_complex("add")
def add(a: Any, b: Any, *, alpha: Any = 1) -> Tensor:
    if isinstance(alpha, complex):
        return add(a, mul(b, alpha))
    a, b = _together(a, b)
    return torch.complex(a.real.add(b.real, alpha=alpha), a.imag.add(b.imag, alpha=alpha))


on_complex("sub")(lambda a, b, *, alpha=1: add(a, b, alpha=-alpha))
on_complex("rsub")(lambda a, b, *, alpha=1: add(b, a, alpha=-alpha))


@on_complex("mul")
def mul(a: Any, b: Any) -> Tensor:
    a, b = _together(a, b)
    return torch.complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)


@on_complex("div")
def div(a: Any, b: Any, *, rounding_mode: str | None = None) -> Any:
    return NotImplemented if rounding_mode else apply(operator.truediv, a, b)


def _addcmul(x: Complex, a: Complex, b: Complex, value: Complex) -> Complex:
    return x + value * a * b


def _addcdiv(x: Complex, a: Complex, b: Complex, value: Complex) -> Complex:
    return x + value * a / b


on_complex("addcmul")(lambda x, a, b, *, value=1: apply(_addcmul, x, a, b, value))
on_complex("addcdiv")(lambda x, a, b, *, value=1: apply(_addcdiv, x, a, b, value))

_POWERS: dict[complex, Function] = {1: lambda z: z, 2: lambda z: z * z, 3: lambda z: z * z * z, 0.5: maths.sqrt}
_POWERS |= {-0.5: _FUNCTIONS["rsqrt"], -1: maths.reciprocal, -2: lambda z: maths.reciprocal(z * z)}


@on_complex("pow")
def power(x: Any, y: Any) -> Tensor:
    if not isinstance(y, Tensor) and y in _POWERS:
        return apply(_POWERS[y], x.to(promoted(x, y)))
    return apply(maths.power, x, y)


@on_complex("mm", "bmm")
def product(a: Tensor, b: Tensor) -> Tensor:
    check(a.dtype is b.dtype, f"expected tensors of the same dtype, but got {a.dtype} and {b.dtype}")
    a, b = _together(a, b)
    rows = torch.stack((torch.view_as_real(b), torch.stack((-b.imag, b.real), -1)), -3)
    parts = torch.view_as_real(a).flatten(-2) @ rows.flatten(-2).flatten(-3, -2)
    return torch.complex(parts[..., ::2], parts[..., 1::2])


def _with_sum(name: str, multiply: Callable[[Tensor, Tensor], Tensor]) -> None:
    @on_complex(name)
    def function(added: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
        result = multiply(a, b) if alpha == 1 else multiply(a, b) * alpha
        return result + added.expand_as(result) * beta if beta else result


_with_sum("addmm", product)
_with_sum("baddbmm", product)
_with_sum("addbmm", lambda a, b: product(a.transpose(0, 1).flatten(1), b.flatten(0, 1)))
_with_sum("addmv", lambda a, b: product(a, b[:, None])[:, 0])
on_complex("dot")(lambda a, b: product(a[None], b[:, None]).resize_(()))
on_complex("vdot")(lambda a, b: product(a.conj()[None], b[:, None]).resize_(()))


def _by_parts(name: str, x: Tensor, *args: Any, dtype: torch.dtype | None = None, **kwargs: Any) -> Tensor:
    """For an op that is linear in its complex arguments."""
    given, function = (x.to(dtype or x.dtype), *args), getattr(torch.ops.aten, name)

    def of(part: str) -> Tensor:
        parts = (getattr(z, part) if isinstance(z, Tensor) and z.is_complex() else z for z in given)
        return cast(Tensor, function(*parts, **kwargs))

    return torch.complex(of("real"), of("imag")) if given[0].is_complex() else of("real")


for _name in ("sum", "mean", "cumsum", "scatter_add", "embedding_dense_backward"):
    on_complex(_name)(functools.partial(_by_parts, _name))


@on_complex("index_add")
def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1) -> Tensor:
    return _by_parts("index_add", x, dim, index, source if alpha == 1 else source * alpha)


@on_complex("_index_put_impl_")
def index_put(x: Tensor, indices: Any, values: Tensor, adding: bool = False, unsafe: bool = False) -> Tensor:
    return x.copy_(_by_parts("index_put", x, indices, values, adding))


@on_complex("cumprod")
def running_product(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    dim, wide = axis(dim, x), torch.atleast_1d(x.to(dtype or x.dtype)).to(torch.complex128, copy=True)
    for at in range(1, wide.shape[dim]):
        wide.select(dim, at).copy_(apply(operator.mul, wide.select(dim, at - 1), wide.select(dim, at)))
    return cast(Tensor, wide.to(dtype or x.dtype).reshape(x.shape))


@on_complex("prod")
def total_product(x: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    rows = x.flatten() if dim is None or not x.dim() else x.movedim(dim, -1)
    last = running_product(torch.constant_pad_nd(rows, (1, 0), 1), -1, dtype=dtype)[..., -1].clone()
    return last.unsqueeze(dim) if keepdim and dim is not None and x.dim() else last


@on_complex("linalg_vector_norm", "norm")
def vector_norm(x: Tensor, order: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    sizes = x.to(torch.complex128).abs()
    return torch.linalg.vector_norm(sizes, 2 if order is None else order, dim, keepdim).to((dtype or x.dtype).to_real())


def _moments(name: str, finish: Callable[[Tensor], Tensor]) -> None:
    @on_complex(f"{name}_mean")
    def both(x: Tensor, dim: Any = None, *, correction: float | None = None, keepdim: bool = False) -> Any:
        parts = (
            torch.var(each.double(), axes(dim, x), correction=correction, keepdim=keepdim) for each in (x.real, x.imag)
        )
        return finish(torch.add(*parts)).to(x.dtype.to_real()), x.mean(dim, keepdim)

    on_complex(name)(lambda *args, **kwargs: both(*args, **kwargs)[0])


_moments("var", lambda x: x)
_moments("std", torch.sqrt)


@on_complex("normal_")
def normal(x: Tensor, mean: Any = 0.0, std: Any = 1.0, *, generator: Any = None) -> Tensor:
    """Each part has half of the variance."""
    torch.view_as_real(x).normal_(mean, std / math.sqrt(2), generator=generator)
    return x


@on_complex("uniform_")
def uniform(x: Tensor, low: float = 0.0, high: float = 1.0, *, generator: Any = None) -> Tensor:
    torch.view_as_real(x).uniform_(low, high, generator=generator)
    return x
