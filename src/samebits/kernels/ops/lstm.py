"""`nn.LSTM` on the CPU, with the bits of PyTorch's own loop over the steps, which other cases are left to."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from samebits import devices, torch_internals
from samebits.kernels.cpu import recurrence
from samebits.kernels.numerics import CHAIN
from samebits.kernels.shortcut import (
    CHANGED_INPUT,
    Gradients,
    Stretch,
    detached,
    independent,
    is_first_sender,
    is_plain_call,
    kind_of,
)
from samebits.kernels.table import op

#: A weight that is used elsewhere too gets the gradients of a stretch's steps one by one, and they must fit in this.
_MOST_BYTES = 1 << 29


class _Steps(Stretch):
    """Its inputs are the steps' products with the input's weight, h, c, the other weight, and its bias or None."""

    def __init__(self, *inputs: Any) -> None:
        counts = (1, 1, 1, len(inputs[0]), len(inputs[0]))
        super().__init__(
            inputs, [count * (x is not None and x.requires_grad) for x, count in zip(inputs, counts, strict=True)]
        )

    def forward(self) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        hidden, cells, *rest = recurrence.forward(*self.inputs)
        return (hidden[1:].clone(), hidden[-1].clone(), cells[-1].clone()), (self.inputs[3], hidden, cells, *rest)

    def backward(self, node: Any, grads: Gradients) -> Gradients | None:
        if torch.is_autocast_enabled("cpu") or (grads[0] is None and grads[1] is None):
            return None
        if not all(each is None or torch_internals.is_ordinary(each) for each in grads):
            return None
        weight, hidden, *saved = node.saved_tensors
        to_gates, *_ = firsts = recurrence.backward(list(grads), weight, *saved)
        found: list[Tensor | None] = [each for each, count in zip(firsts, self.uses, strict=False) if count]
        steps = range(len(to_gates))[::-1]
        if self.uses[3] and is_first_sender(node, len(found)):
            found += [recurrence.to_weight(to_gates, hidden), *[None] * (len(steps) - 1)]
        elif self.uses[3]:
            found += [to_gates[step].T @ hidden[step] for step in steps]
        if self.uses[4]:
            sums = to_gates.sum(1).flip(0)
            if is_first_sender(node, len(found)):
                total = torch.zeros_like(sums[:1]).index_add_(0, sums.new_zeros(len(steps), dtype=torch.int64), sums)
                return [*found, total[0], *[None] * (len(steps) - 1)]
            found += [each.clone() for each in sums]
        return found

    def rebuild(self, node: Any, *, is_attached: bool) -> tuple[Sequence[Tensor], Sequence[Any]]:
        inputs = (
            independent(self.inputs) if is_attached else list(map(detached, self.inputs, map(kind_of, self.inputs)))
        )
        (products, h, c, weight, bias), outputs = inputs, []
        with torch_internals.no_autocast():
            for product in products.unbind():
                enter, forget, candidate, leave = F.linear(h, weight, bias).add_(product).unsafe_chunk(4, 1)
                enter, forget, candidate, leave = (
                    enter.sigmoid_(),
                    forget.sigmoid_(),
                    candidate.tanh_(),
                    leave.sigmoid_(),
                )
                c = (forget * c).add_(enter * candidate)
                outputs.append(h := leave * c.tanh())
        whole = torch.stack(outputs)
        if not torch.equal(whole.detach().nan_to_num(), node.saved_tensors[1][1:].nan_to_num()):
            raise RuntimeError(CHANGED_INPUT)
        return (whole, h, c), inputs


def _layer(products: Tensor, h: Tensor, c: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, ...]:
    most, parts = max(_MOST_BYTES // weight.nbytes, 1), []
    for part in products.split(most) if len(products) > most else [products]:
        outputs, h, c = _Steps(part, h, c, weight, bias).run()
        parts.append(outputs)
    return torch.cat(parts) if len(parts) > 1 else parts[0], h, c


def _suits(x: Tensor, state: Sequence[Tensor], parameters: Sequence[Tensor], count: int, layers: int) -> bool:
    """`x` has the steps first, and `count` parameters belong to each layer and direction."""
    if not is_plain_call() or torch.jit.is_tracing() or torch.is_autocast_enabled("cpu"):  # type: ignore[attr-defined,no-untyped-call]
        return False
    tensors = x, *state, *parameters
    if not all(torch_internals.is_ordinary(each) and each.is_cpu and each.dtype is x.dtype for each in tensors):
        return False
    if x.dtype not in (torch.float32, torch.float64) or devices.uses_triton(x) or len(parameters) != count * layers:
        return False
    size = state[0].shape[-1]
    shapes = ((4 * size,), (4 * size, size), (4 * size,), (4 * size,))
    fits = all((x.shape[:1] if at % count == 0 else x.shape) == shapes[at % count] for at, x in enumerate(parameters))
    fits = fits and [each.shape for each in state] == [(layers, x.shape[1], size)] * 2
    return fits and len(x) > 1 and 0 < x.shape[1] <= CHAIN and size > 0


@op("lstm", composite=True)
def lstm(x: Tensor, state: Any, parameters: Any, *settings: Any) -> Any:
    if isinstance(state, Tensor) or x.dim() != 3 or len(state) != 2:  # The first is for packed sequences.
        return NotImplemented
    is_biased, layers, dropout, is_training, is_bidirectional, is_batch_first = settings
    x, count, directions = x.transpose(0, 1) if is_batch_first else x, 2 + 2 * is_biased, 1 + is_bidirectional
    if not _suits(x, state, parameters, count, layers * directions):
        return NotImplemented
    firsts, lasts = list(zip(state[0].unbind(), state[1].unbind(), strict=True)), []
    for layer in range(layers):
        if layer and dropout and is_training:
            x = torch.dropout(x, dropout, True)
        outputs = []
        for is_reversed in range(directions):
            at = layer * directions + is_reversed
            to_input, to_hidden = parameters[at * count : at * count + 2]
            input_bias, bias = parameters[at * count + 2 : at * count + 4] if is_biased else (None, None)
            products, (h, c) = F.linear(x, to_input, input_bias), firsts[at]
            output, *last = _layer(products.flip(0) if is_reversed else products, h, c, to_hidden, bias)
            outputs.append(output.flip(0) if is_reversed else output)
            lasts.append(last)
        x = torch.cat(outputs, -1) if is_bidirectional else outputs[0]
    return x.transpose(0, 1) if is_batch_first else x, *(torch.stack(each) for each in zip(*lasts, strict=True))
