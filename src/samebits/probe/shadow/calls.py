"""One call of an op: the real one, the same on the twins, and a node for each tensor that it wrote."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from samebits import torch_internals as internals
from samebits.probe.shadow import choices, opening, slices
from samebits.probe.shadow.graph import BRIEF, Graph
from samebits.probe.shadow.kinds import Kind, mapped, tensors_in
from samebits.probe.shadow.places import Where
from samebits.probe.shadow.sums import MASKED, is_float
from samebits.probe.shadow.twins import wide_dtype
from samebits.recording.nodes import COLLECTIVE, DRAWN, LOADED, MOVED, SCORE, UNFOLLOWED, MaskedRows, Node

_ATTENDING = {"_softmax", "_safe_softmax", "_scaled_dot_product_flash_attention_for_cpu"}
_FUSED = {"_fused_adam", "_fused_adamw", "_fused_sgd", "_fused_adagrad"}
#: On a GPU, those optimizers read these as float32 whatever their dtype.
_COUNTERS = ("state_steps", "grad_scale", "found_inf")


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that holds its values."""
    return tensor if tensor.layout == torch.strided else internals.sparse_values(tensor)


class Call:
    """Create it before the real op runs, since a twin starts as a copy of what the tensor holds."""

    def __init__(self, graph: Graph, op: Any, kind: Kind, where: Where, args: Any, kwargs: dict[str, Any]) -> None:
        self._graph, self._op, self._kind, self._where = graph, op, kind, where
        self._count, self._scalars = len(args), kind.scalars(args, kwargs)
        self._named: dict[str, Any] = {**dict(zip(kind.positional, args, strict=False)), **kwargs}
        #: Each twin that is read, the nodes that wrote it, and its position if it came in a list.
        self._read: list[tuple[torch.Tensor, list[Node], int | None]] = []
        self._storages: set[torch.UntypedStorage] = set()
        self._has_floats, self._tracked = False, list[int]()
        self._detached: Where | None = None
        self._twins = {name: self._twin_argument(name, value) for name, value in self._named.items()}
        self._flags = kind.flags

    def _twin_argument(self, name: str, value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return wide_dtype(value)
        if name == "half_to_float":
            return False
        if isinstance(value, list | tuple) and value and ("foreach" in self._kind.base or self._kind.base in _FUSED):
            return [mapped(lambda each, at=at: self._twin(name, each, at), x) for at, x in enumerate(value)]  # type: ignore[misc]
        return mapped(lambda each: self._twin(name, each, None), value)

    def _twin(self, name: str, tensor: torch.Tensor, at: int | None) -> torch.Tensor:
        kind, values = self._kind, dense(tensor)
        self._storages.add(values.untyped_storage())
        if name in kind.outs:
            return torch.empty(0, dtype=wide_dtype(tensor.dtype), device=tensor.device)
        read = Graph.read if name in kind.unread else slices.read
        twin, nodes = read(self._graph, values, self._where)
        if tensor.requires_grad and torch.is_grad_enabled():
            self._tracked += [node.number for node in nodes]
        elif self._graph.sample_size and torch.is_grad_enabled():
            self._detached = self._detached or self._graph.twins.copy_of(values).detached
        self._has_floats |= is_float(tensor)
        self._storages.add(twin.untyped_storage())
        if name not in kind.unread:
            self._read.append((twin, nodes, at))
        if values is not tensor:
            return internals.with_values(tensor, twin.clone() if name in kind.written else twin)
        return twin.clone() if name in kind.written and twin is tensor else twin

    def run(self, kernel: Callable[..., Any]) -> Any:
        """Returns what the program is to get."""
        kind = self._kind
        result = self._call(kernel, self._real_arguments())
        if kind.flags & COLLECTIVE:
            internals.wait_for(result)
        if kind.base == "_local_scalar_dense":  # Python then computes with the exact value, and may hand it back.
            return self._twins["self"].item() if type(result) is float and math.isfinite(result) else result
        written = [name for name in self._named if name in kind.written]
        written += kind.side_effects if self._named.get("training") else ()
        outputs = [tensor for name in written for tensor in tensors_in(self._named[name])]
        returned = [
            (at, x) for at, x in enumerate(tensors_in(result)) if dense(x).untyped_storage() not in self._storages
        ]
        outputs += [tensor for _, tensor in returned]
        if kind.base in choices.SCORED and self._has_floats and not all(map(is_float, outputs)):
            twin, nodes, _ = self._read[0]
            fields: dict[str, Any] = {"kind": SCORE, "profile": choices.profile(kind.base, kind.defaults | self._twins)}
            self._graph.add(
                kind.name, MOVED, nodes, self._where, dense(self._named["self"]), twin, size=BRIEF, **fields
            )
        self._graph.choices += kind.base in choices.KINKED or any(map(self._is_choice, outputs))
        exact = outputs
        if outputs and (self._has_floats or any(map(is_float, outputs))):
            exact = self._exact(written, returned, outputs)
        if any(real.shape != twin.shape for real, twin in zip(outputs, exact, strict=True)):
            # The twins have made another number of choices, as with nonzero. The program goes on with theirs.
            theirs = {id(real): twin.to(real.dtype, copy=True) for real, twin in zip(outputs, exact, strict=True)}
            result, outputs = mapped(lambda x: theirs.get(id(x), x), result), list(theirs.values())
        if kind.base in _ATTENDING and exact is not outputs:
            self._blank_masked_rows(outputs[0], exact[0])
        self._add_nodes(outputs, exact)
        return result

    def _call(self, function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        pairs = list(arguments.items())
        return function(*(value for _, value in pairs[: self._count]), **dict(pairs[self._count :]))

    def _real_arguments(self) -> dict[str, Any]:
        """What an op chooses or draws by is the twin, rounded."""
        kind, named = self._kind, self._named
        if kind.base in choices.KINKED or kind.base in ("multinomial", "bernoulli"):
            for name in ("self", "p"):
                if isinstance(named.get(name), torch.Tensor) and name not in kind.written | kind.unread:
                    named = named | {name: torch.empty_like(named[name]).copy_(self._twins[name])}
        return named

    def _exact(
        self, written: list[str], returned: list[tuple[int, torch.Tensor]], outputs: list[torch.Tensor]
    ) -> list[torch.Tensor]:
        """For each output, what it is in float64."""
        kind, twins = self._kind, self._twins

        def run(twins: dict[str, Any]) -> list[torch.Tensor]:
            counters = twins.keys() & _COUNTERS if kind.base in _FUSED else ()
            result = self._call(self._op, twins | {name: mapped(torch.Tensor.float, twins[name]) for name in counters})
            if kind.flags & COLLECTIVE:
                internals.wait_for(result)
            found = tensors_in(result)
            return [x for name in written for x in tensors_in(twins[name])] + [found[at] for at, _ in returned]

        if kind.base == "native_dropout" and self._named["train"]:
            self._flags = 0
            return [twins["input"] * outputs[1] / max(1 - self._named["p"], 1e-300), outputs[1]]
        # A GradScaler's ops take only float32. What the real ones find is also what the program must act on.
        if kind.base == "_amp_foreach_non_finite_check_and_unscale":
            return [*(each * twins["inv_scale"] for each in twins["self"]), outputs[-1]]
        if kind.flags & DRAWN or kind.base == "_amp_update_scale":
            return outputs
        if kind.base == "_to_copy" and self._is_loaded_in_float64() and outputs[0].is_floating_point():
            self._flags = LOADED  # As if NumPy had rounded it, which the other program may have had it do.
            self._read = []
            return outputs
        if "dtype" in kind.keywords and not self._has_floats and is_float(outputs[0]):
            twins["dtype"] = wide_dtype(outputs[0].dtype)
        try:
            exact = run(twins)
            if not self._has_floats and exact[0].dtype != wide_dtype(outputs[0].dtype):  # As when integers are divided.
                exact = run({name: mapped(torch.Tensor.double, value) for name, value in twins.items()})
            if kind.base in choices.CHOOSING and not written and any(map(self._is_choice, outputs)):
                again = run({name: mapped(choices.coarse, value) for name, value in twins.items()})
                exact = exact if torch.equal(exact[-1], again[-1]) else again
        except (RuntimeError, NotImplementedError, TypeError, AssertionError):
            self._flags = UNFOLLOWED
            return outputs
        for real, twin in zip(outputs, exact, strict=True):
            if is_float(real) and (twin.dtype != wide_dtype(real.dtype) or twin.layout != real.layout):
                self._flags = UNFOLLOWED
        are_alike = all(real.shape == twin.shape for real, twin in zip(outputs, exact, strict=True))
        if not (are_alike or torch.Tag.dynamic_output_shape in self._op.tags) or self._flags & UNFOLLOWED:
            self._flags = UNFOLLOWED
            return outputs
        if self._graph.is_rounding and kind.base in ("_to_copy", "copy"):
            return [exact[0].copy_(outputs[0])]
        return exact

    def _blank_masked_rows(self, real: torch.Tensor, twin: torch.Tensor) -> None:
        masks = self._twins.get("self", self._twins.get("attn_mask"))
        if masks is not None and masks.numel():
            rows = masks.amax(self._twins.get("dim", -1), keepdim=True) < MASKED
            if rows.any():
                self._graph.session.report_once(MaskedRows())
                for tensor in (real, twin) if self._graph.session.plan.observe.blank_rows else ():
                    tensor.masked_fill_(rows, 0)

    def _is_loaded_in_float64(self) -> bool:
        is_loaded = all(node.flags & LOADED for _, nodes, _ in self._read for node in nodes)
        return is_loaded and self._named["self"].dtype == torch.float64

    def _is_choice(self, output: torch.Tensor) -> bool:
        return self._has_floats and (not is_float(output) or self._kind.base in choices.ROUNDING)

    def _add_nodes(self, outputs: list[torch.Tensor], exact: list[torch.Tensor]) -> None:
        graph, kind = self._graph, self._kind
        inner: list[list[Node]] = []
        if opening.can_open(kind.base) and graph.sample_size and not (kind.written or self._flags):
            read = [(twin, nodes) for twin, nodes, _ in self._read]
            inner = opening.open_op(graph, self._op, kind.defaults | self._twins, read, self._where)
        length = max((at + 1 for _, _, at in self._read if at is not None), default=0)
        for position, (output, exact_output) in enumerate(zip(outputs, exact, strict=True)):
            real, twin, fields, flags = dense(output), dense(exact_output), dict[str, Any](), self._flags
            if real.shape != twin.shape:
                twin, flags = real, UNFOLLOWED
            if twin is not real and output.layout == torch.strided and self._is_choice(real):
                named, twins = kind.defaults | self._named, kind.defaults | self._twins
                fields["flips"], fields["margin"] = choices.impose(kind.base, named, twins, real, twin)
            twin = self._stored(real, twin)
            if not real.numel():
                continue
            reads = [each for each in self._read if each[2] is None or each[2] == position % length]
            inputs = [node for _, nodes, _ in reads for node in nodes] + (inner[position] if inner[position:] else [])
            if kind.switch_names:
                fields["switches"] = kind.switches(self._named)
            if self._tracked and is_float(real):
                fields["tracked"] = self._tracked
            if self._detached:
                fields["detached"] = self._detached[:2]
            if flags & UNFOLLOWED:
                fields["blur"] = max((node.error for node in inputs), default=0.0)
            if flags & MOVED and self._is_choice(real):
                flags &= ~MOVED
            graph.wrote(
                real, graph.add(kind.name, flags, inputs, self._where, real, twin, scalars=self._scalars, **fields)
            )

    def _stored(self, real: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
        """The twin of an output, once it holds the exact values."""
        if not is_float(real):
            return real
        twins = self._graph.twins
        copy = twins.copy_of(real)
        if copy.values is not None and exact.untyped_storage() is copy.values.untyped_storage():
            return exact
        may_keep = exact is not real and exact.untyped_storage() not in self._storages
        self._storages.add(exact.untyped_storage())
        return twins.store(real, copy, exact, may_keep=may_keep)
