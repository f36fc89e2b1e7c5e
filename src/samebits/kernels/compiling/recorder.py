"""Notes the ops of a rehearsal as steps. Elementwise ones become formulas, so that they can be fused."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from samebits import torch_internals
from samebits.kernels import dispatch
from samebits.kernels.broadcasting import Bits, Formula, watcher
from samebits.kernels.compiling.steps import Call, Key, Pointwise, Step, View, leaves
from samebits.kernels.lang.memory import STORED_AS
from samebits.kernels.lang.values import where
from samebits.kernels.operands import FLOATS
from samebits.kernels.ops.matmul import checked_product
from samebits.kernels.parts import setting
from samebits.kernels.passes import itself
from samebits.kernels.refusal import Unsupported
from samebits.torch_internals import dynamo

#: Stock ops that only call others, which are worth seeing.
_OPENED = (
    "_to_copy clone constant_pad_nd full_like masked_fill ones_like select_backward slice_backward zeros zeros_like"
)
_ALLOCATING = "empty empty_like empty_strided new_empty new_empty_strided"
_ABOUT_FORMS = "can_cast is_same_size promote_types result_type"
_RESIZING = "resize_ resize_as_ set_"
#: Beside those that PyTorch tags so.
_POINTWISE = "bernoulli_ gelu gelu_backward hardswish_backward leaky_relu_backward mse_loss_backward"
_MOST_PARTS = 8  # Of a concatenation that is worth fusing.


def _fuses(*arguments: Any) -> bool:
    """Whether a formula can take the place of a stock op, whose result is the first of these."""
    first, *tensors = (each for each in arguments if isinstance(each, Tensor))
    is_real = not any(isinstance(each, complex) for each in arguments)
    return first.dtype in FLOATS and is_real and all(x.dtype in STORED_AS and x.device == first.device for x in tensors)


def _masked(x: Any, mask: Any, number: Any) -> Any:
    return where(mask != 0, number.to(x.element), x)


def _chosen(mask: Any, a: Any, b: Any) -> Any:
    return where(mask != 0, a, b)


def _above(grad: Any, x: Any, limit: Any) -> Any:
    return where(x <= limit.to(x.element), 0, grad)


def _as_formulas(name: str, args: Sequence[Any], out: Any) -> list[tuple[Formula, Sequence[Any], Tensor]]:
    """For a stock op that only moves or picks values: formulas, each with its operands and its target."""
    if name in ("neg", "abs") and _fuses(out) and args[0].dtype is out.dtype:
        return [(operator.neg if name == "neg" else abs, args, out)]
    if name in ("copy_", "fill_.Scalar", "zero_") and _fuses(out, *args):
        return [(itself, args[1:2] or [0.0], out)]
    if name == "masked_fill_.Scalar" and _fuses(out, *args):
        return [(_masked, args, out)]
    if name == "where.self" and _fuses(out, *args) and all(getattr(x, "dtype", None) is out.dtype for x in args[1:]):
        return [(_chosen, args, out)]
    if name == "threshold_backward" and _fuses(out, *args) and args[0].dtype is args[1].dtype:
        return [(_above, args, out)]
    if name == "cat" and _fuses(out, *args[0]) and len(args[0]) <= _MOST_PARTS:
        parts, dim = [x for x in args[0] if x.numel()], args[1] if len(args) > 1 else 0
        if parts and all(x.dtype is out.dtype for x in parts):
            return [
                (itself, [x], to) for x, to in zip(parts, out.split([x.shape[dim] for x in parts], dim), strict=True)
            ]
    return []


class Recorder(torch_internals.DispatchMode):
    """It never stops a rehearsal, which would leave the graph's own changes of grad mode or autocast in force."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.steps: list[Step] = []
        #: Why the steps cannot stand for the graph, if so.
        self.obstacle: str | None = None
        #: For each storage, the tensor as which a program holds it.
        self.holders: dict[int, View] = {}
        #: Storages that no op may write to, as they are the program's own or get a gradient.
        self.guarded: set[int] = set()
        #: Those that ops have written to, and whether that makes a new version.
        self.written: dict[int, bool] = {}
        self._numbers = itertools.count()
        self._storages: dict[Any, tuple[int, int]] = {}
        self._keys: dict[int, Key] = {}

    def hold(self, x: Tensor) -> View:
        """Make its storage known, if it is not."""
        if (identity := dynamo.weak_identity(x)) not in self._storages:
            self._storages[identity] = next(self._numbers), int(x.storage_offset()) * x.itemsize
            self.holders[self.view(x).storage] = self.view(x)
        return self.view(x)

    def knows(self, x: Tensor) -> bool:
        return dynamo.weak_identity(x) in self._storages

    def view(self, x: Tensor) -> View:
        if not self.knows(x):
            self.obstacle = self.obstacle or "it uses a tensor that is none of its inputs"
            return self.hold(x)
        number, start = self._storages[dynamo.weak_identity(x)]
        offset = int(x.storage_offset()) * x.itemsize - start
        return View(number, x.device, x.dtype, tuple(x.shape), x.stride(), offset, x.is_conj())

    def noted(self, value: Any) -> Any:
        """With views for its tensors, and keys for the numbers that were drawn as such."""
        if isinstance(value, list | tuple):
            return [self.noted(each) for each in value]
        if isinstance(value, Tensor):
            return self.view(value)
        return self._keys.get(value, value) if type(value) in (int, Bits) else value

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op.name().removeprefix("aten::")
        if kwargs.get("device") == torch.device("meta"):  # Kernels work out their layouts so.
            return op(*args, **kwargs)
        tensors = [each for each in leaves((args, kwargs)) if isinstance(each, Tensor)]
        if not all(torch_internals.is_ordinary(x.conj() if x.is_conj() else x) for x in tensors):
            self.obstacle = self.obstacle or f"{op} gets a tensor of an unusual kind"
            return op(*args, **kwargs)
        written = self._written_by(op, name, args, kwargs)
        if any(not self.knows(x) or self.view(x).storage in self.guarded for x in written):
            self.obstacle = self.obstacle or f"{op} writes to a parameter, or to an input that gets a gradient"
            copies = {id(x): x.clone() for x in written}
            args, kwargs = torch_internals.map_tensors(lambda x: copies.get(id(x), x), (args, kwargs))
        if self.obstacle or name.partition(".")[0] in _ABOUT_FORMS.split():
            return op(*args, **kwargs)
        self.obstacle = _obstacle_in(op, name, args, kwargs)
        for each in written:
            self.written[self.view(each).storage] = name != "native_batch_norm"
        result = self._opened(op, name, args, kwargs, tensors)
        return self._closed(op, name, args, kwargs, written) if result is NotImplemented else result

    def _written_by(self, op: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
        if torch.Tag.inplace_view in op.tags:
            return list(args[:1]) if name.startswith("resize") else []
        arguments = torch_internals.schema_arguments(op)
        given = dict(zip((each for each, _, _ in arguments), args, strict=False)) | kwargs
        found = [given.get(each) for each, writes, _ in arguments if writes]
        found += args[3:5] if name == "native_batch_norm" and args[5] else ()  # Its schema does not say so.
        return [each for each in leaves(found) if isinstance(each, Tensor)]

    def _opened(self, op: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
        """Run it so that its parts are noted, if those are elementwise."""
        base, is_pointwise = name.partition(".")[0], torch.Tag.pointwise in op.tags
        if name.endswith("out") or name == "bernoulli_.Tensor" or not all(x.dtype in STORED_AS for x in tensors):
            return NotImplemented
        function = dispatch.function_for(op.name(), _key_of(tensors))
        if function is None:
            is_by_number = is_pointwise and name.endswith(".Scalar")
            if not (dynamo.has_only_shared_kernel(op) and (is_by_number or base in _OPENED.split())):
                return NotImplemented
            function = functools.partial(dynamo.run_shared_kernel, op)
        elif not (is_pointwise or base in _POINTWISE.split()):
            return NotImplemented
        try:
            with setting(watcher, self._note_formula), self:
                return function(*args, **kwargs)
        except Unsupported:
            return NotImplemented

    def _note_formula(self, formula: Formula, operands: Sequence[Any], working: Any, target: Tensor) -> None:
        self.steps.append(Pointwise(formula, tuple(self.noted(operands)), working, self.view(target)))

    def _closed(self, op: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any], written: list[Tensor]) -> Any:
        if name == "lift_fresh":  # A constant, which later ops may write to.
            self.steps.append(Call(Tensor.clone, [args[0].clone()], {}, self.hold(args[0]).storage))
            return op(*args)
        noted, options = self.noted(args), {key: self.noted(each) for key, each in kwargs.items()}
        shapes = [x.shape for x in written]
        with setting(watcher, None):
            result = op(*args, **kwargs)
        outputs = [each for each in leaves(result) if isinstance(each, Tensor)]
        if shapes != [x.shape for x in written] or not all(
            x.is_conj() or torch_internals.is_ordinary(x) for x in outputs
        ):
            self.obstacle = f"{op} resizes a tensor, or makes one of an unusual kind"
            return result
        if outputs and not written and all(map(self.knows, outputs)):
            return result  # A view.
        results = self._new(result, name)
        if formulas := [] if kwargs else _as_formulas(name, args, result):
            for formula, operands, target in formulas:
                self._note_formula(formula, operands, None, target)
        elif name.partition(".")[0] not in _ALLOCATING.split():
            writes = frozenset(self.view(x).storage for x in written)
            self.steps.append(Call(_quickest(op, args, kwargs, result), noted, options, results, writes))
        return result

    def _new(self, result: Any, name: str) -> Any:
        if isinstance(result, list | tuple):
            return [self._new(each, name) for each in result]
        if name == "samebits::draw_key":
            self._keys[result] = Key(next(self._numbers))
            return self._keys[result].storage
        if isinstance(result, Tensor):
            return None if self.knows(result) else self.hold(result).storage
        if result is not None:
            self.obstacle = f"{name} reads a value out of a tensor"
        return None


def _key_of(tensors: Sequence[Tensor]) -> str:
    return "CUDA" if any(each.is_cuda for each in tensors) else "CPU"


def _obstacle_in(op: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> str | None:
    if any(isinstance(each, torch.Generator) for each in leaves((args, kwargs))):
        return f"{op} has a generator of its own"
    if name.partition(".")[0] in _RESIZING.split():
        return f"{op} resizes a tensor"
    is_by_position = name == "index.Tensor" and all(x is None or x.dtype.itemsize > 1 for x in args[1])
    if torch.Tag.dynamic_output_shape in op.tags and not is_by_position:
        return f"the size of the result of {op} depends on the data"
    return None


def _quickest(op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Callable[..., Any]:
    """Our own kernel without the dispatcher, where that has nothing to do. It resolves conjugates, for one."""
    tensors = [each for each in leaves((args, kwargs)) if isinstance(each, Tensor)]
    if op.namespace not in ("aten", "samebits"):
        forms = [(x.shape, x.stride()) for x in leaves(result) if isinstance(x, Tensor)]
        return functools.partial(_in_forms, op, forms)
    is_direct = tensors and not any(x.is_complex() for x in tensors) and "device" not in kwargs
    if is_direct and not kwargs and (product := checked_product(op.name(), *args)):
        return product
    return (is_direct and dispatch.kernel_for(op.name(), _key_of(tensors))) or torch_internals.kernel_of(op)


def _in_forms(op: Any, forms: list[Any], /, *args: Any, **kwargs: Any) -> Any:
    """The program reads results by their address, and another library's op need not lay them out alike each time."""
    remaining = iter(forms)

    def laid_out(x: Tensor) -> Tensor:
        shape, strides = next(remaining)
        if x.shape != shape:
            raise RuntimeError(f"the size of the result of {op} depends on the data, so it cannot be compiled")
        return x if x.stride() == strides else x.new_empty_strided(shape, strides).copy_(x)

    return torch_internals.map_tensors(laid_out, op(*args, **kwargs))
