"""Finds where one side is far less accurate than the other, by each one's error against its own float64 values."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from samebits.analysis.dataflow import FEW, Dataflow, Vertex, computed_by, reached, time_of
from samebits.analysis.match.by_value import ByValue
from samebits.recording.model import OUTPUT, READOUT, SAVE, WATCH, Site
from samebits.recording.nodes import GRADIENT, HANDED, INNER, MOVED, SCORE, SLICE, START, WEIGHTS

_FLOAT32, _16_BITS = 2.0**-24, ("float16", "bfloat16")
#: No smaller error is a loss. Two ways to compute in float32 differ much in accuracy, and two in 16 bits little.
_LEAST_LOSS = 3e-5
_TIMES_IN_FLOAT32, _TIMES_IN_16_BITS, _ERROR_IN_16_BITS = 100, 5, 2e-4
#: Once a run has carried its roundings this far, the ratio of two errors is luck.
_MOST_GAIN_IN_FLOAT32, _MOST_GAIN_IN_16_BITS, _MOST_STEPS_IN_16_BITS = 300, 25, 10
#: The ratio that is enough for a known fault, and the number of terms that makes a sum long.
_TIMES_IF_KNOWN, _LONG_SUM = 2, 6
#: What a known fault costs shows within this many ops.
_SOON = 3
_UPDATING = ("add", "sub", "mul", "lerp", "addcmul", "addcdiv", "copy")
#: Weights and data are no more ops than this from a draw or a file.
_STORED = 2
#: The logarithm of the ratio that one pair of numbers must show.
_ONE_NUMBER = 5
#: On the way back from a result, a tensor with this many times its counterpart's error is still affected.
_AFFECTED, _SLIGHTLY = 3, 1.5


class Loss(NamedTuple):
    """A result that is far less accurate than the other side's, and the op that makes it so."""

    result: Vertex
    error: float
    other_error: float
    op: Vertex
    #: The first tensor from there on that the other side has too, and that one.
    shown: Vertex
    counterpart: Vertex


def lost_precision(pairing: ByValue) -> Loss | None:
    """The first, on the second side if that has one."""
    for flow in reversed(pairing.flows):
        if loss := _known_loss(pairing, flow):
            return loss
        typical = _typical_errors(pairing.flows[flow is pairing.flows[0]])
        for result in flow.results(READOUT, HANDED, WATCH, OUTPUT, SAVE, GRADIENT, WEIGHTS, SCORE):
            if result.is_telling and _matters(result) and (loss := _loss_in(pairing, result, typical)):
                return loss
        for search in (_loss_in_numbers, _loss_without_autograd, _loss_in_state, _loss_in_choices):
            if loss := search(pairing, flow):
                return loss
    return None


def shared_roundings(pairing: ByValue) -> list[list[int]]:
    """For each side, the positions of the ops that first round values to 16 bits which the other side rounds too.

    Where both do that to their weights, its error is the same in both and may hide what only one goes on to lose.
    """

    def is_first(vertex: Vertex) -> bool:
        node = vertex.node
        is_cast = node.base in ("to_copy", "copy") and node.dtype in _16_BITS and vertex.is_telling
        return is_cast and all(each.node.grain <= _FLOAT32 and each.depth <= _STORED for each in vertex.inputs)

    casts = [set(filter(is_first, flow.vertices)) for flow in pairing.flows]

    def is_shared(cast: Vertex, others: set[Vertex]) -> bool:
        alike = {each for each in others if each.node.dtype == cast.node.dtype}
        return bool(alike.intersection(pairing.partners(cast)) or pairing.containers_among(cast, alike))

    return [sorted({x.node.position for x in casts[side] if is_shared(x, casts[1 - side])}) for side in (0, 1)]


def _loss_in_numbers(pairing: ByValue, flow: Dataflow) -> Loss | None:
    """One number may be accurate by luck. The fewer a line reads out, the greater the ratio of errors must be."""
    by_line: dict[Site | None, list[tuple[Vertex, Vertex]]] = {}
    for result in flow.results(READOUT, HANDED, WATCH):
        is_early = result.node.step <= _MOST_STEPS_IN_16_BITS
        shows = result.is_telling or (result.node.error > _LEAST_LOSS and not result.is_void)  # As a count may.
        if is_early and result.elements < FEW and shows and (other := _counterpart(pairing, result)):
            by_line.setdefault(result.node.site, []).append((result, other))
    for pairs in by_line.values():
        ratios = [max(a.node.error, _FLOAT32) / max(b.node.error, b.node.grain / 8, _LEAST_LOSS) for a, b in pairs]
        least = max(math.log(2 * _TIMES_IN_16_BITS), _ONE_NUMBER / math.sqrt(len(pairs)))
        if sum(map(math.log, ratios)) / len(ratios) > least:
            result, other = pairs[ratios.index(max(ratios))]
            return Loss(result, result.node.error, other.node.error, *_where_lost(pairing, result, other, times=1.5))
    return None


def _loss_without_autograd(pairing: ByValue, flow: Dataflow) -> Loss | None:
    """A side that works out its gradients by hand has its weights only as the counterparts of the other side's."""
    other = pairing.flows[flow is pairing.flows[0]]
    for result in other.results(WEIGHTS) if not flow.results(WEIGHTS) else ():
        tensor = min(pairing.partners(result), key=lambda each: each.node.error, default=None)
        if tensor and tensor.is_telling and tensor.elements >= FEW and tensor.node.error > _LEAST_LOSS:
            base = result.maker
            if _is_far_greater(tensor, base.budget, base):
                return Loss(result, tensor.node.error, base.budget, *_where_lost(pairing, tensor, base))
    return None


def _loss_in_state(pairing: ByValue, flow: Dataflow) -> Loss | None:
    """A state that goes from step to step in 16 bits, such as an average of the weights, drops its small updates.

    A few steps need not show that in a result, least of all if the other side rounds its own state to compute with it.
    """

    def carried(vertex: Vertex) -> list[Vertex]:
        alike = (x for x in vertex.inputs if (x.node.dtype, x.elements) == (vertex.node.dtype, vertex.elements))
        return [x for x in alike if x.node.base in _UPDATING]

    for op in (x for x in flow.vertices if x.node.dtype in _16_BITS and x.node.base in _UPDATING and x.is_telling):
        other = _counterpart(pairing, op) if op.elements >= FEW and not op.node.flags & INNER else None
        if not other or other.node.dtype in _16_BITS or not _is_far_greater(op, other.budget, other):
            continue
        is_carried = any(x.node.site == op.node.site and x.node.step < op.node.step for x in reached([op], carried))
        if is_carried and (result := _first_result(op)):
            return Loss(result, op.node.error, other.budget, op, op, other)
    return None


def _loss_in_choices(pairing: ByValue, flow: Dataflow) -> Loss | None:
    """Choices follow float64, so no result shows that positions or ids have been cast to a type that confuses them."""

    def inexact_counts(side: Dataflow) -> list[Vertex]:
        return [each for each in side.vertices if each.node.error and _is_counted_out(each)]

    def soon_after(op: Vertex) -> list[Vertex]:
        return reached([op], lambda x: x.users if x.is_float and x.depth <= op.depth + _SOON else [])

    if inexact_counts(pairing.flows[flow is pairing.flows[0]]):
        return None
    for op in inexact_counts(flow):
        flipped = (each for each in soon_after(op) if each.node.flips)
        if result := next(map(_first_result, flipped), None):
            other = _counterpart(pairing, op) or _counterpart(pairing, result) or result
            return Loss(result, op.node.error, 0.0, op, op, other)
    return None


def _is_counted_out(op: Vertex) -> bool:
    are_whole = all(each.node.base == "arange" or not each.is_float for each in op.inputs)
    return op.node.base in ("to_copy", "arange") and are_whole


def _first_result(op: Vertex) -> Vertex | None:
    return next((x for x in reached([op], lambda vertex: vertex.users) if x.node.kind not in ("", START)), None)


def _known_loss(pairing: ByValue, flow: Dataflow) -> Loss | None:
    """A long sum, a log-probability or a log-sum-exp in 16 bits is a known fault, so less of a ratio shows it."""
    rounded = (x for x in flow.vertices if x.node.dtype in _16_BITS and not x.node.flags & INNER)
    for ops in [*_long_sums(flow), *([each] for each in rounded if _is_logarithmic(pairing, each))]:
        # The error of a sum grows with its terms, and that of one small tensor is partly luck.
        late = itertools.islice(filter(None, (_shown(pairing, op) for op in reversed(ops))), len(ops) // 8 + 1)
        losses = sorted(late, key=lambda each: each.error / max(each.other_error, _FLOAT32))
        loss = losses[len(losses) // 2] if losses else None
        is_far = loss and _is_far_greater(loss.shown, loss.other_error, loss.counterpart, _TIMES_IF_KNOWN)
        if loss and is_far and (result := _first_result(loss.op)):
            return loss._replace(result=result)
    return None


def _shown(pairing: ByValue, op: Vertex) -> Loss | None:
    """The two sides' errors soon after a rounding op. A cast shows what the casts before it have cost in its input."""
    computed = computed_by(op)
    if not op.is_telling or _has_inherited(pairing, computed):
        return None
    shown = _first_real(pairing, computed)
    other = _counterpart(pairing, shown) if shown.elements >= FEW else None
    return Loss(shown, shown.node.error, _error_in(other, shown), op, shown, other) if other else None


def _is_logarithmic(pairing: ByValue, vertex: Vertex) -> bool:
    """Whether it is a log-softmax, or the log-sum-exp that the other side has inside one, however it is computed."""
    if vertex.node.base in ("log_softmax", "logsumexp"):
        return True
    inner = (x for x in pairing.counterparts(vertex) if x.node.flags & INNER and x.node.base == "add")
    return any(term.node.base == "log" for each in inner for term in each.inputs)


def _first_real(pairing: ByValue, op: Vertex) -> Vertex:
    """From it on, the first tensor that the other side has outside an op, where its error is measured."""

    def is_real(vertex: Vertex) -> bool:
        return vertex.is_telling and any(not each.node.flags & INNER for each in pairing.counterparts(vertex))

    def following(vertex: Vertex) -> list[Vertex]:
        return [] if is_real(vertex) or vertex.depth > op.depth + _SOON else vertex.users

    return next((x for x in reached([op], following) if not x.node.flags & INNER and is_real(x)), op)


def _has_inherited(pairing: ByValue, op: Vertex) -> bool:
    """Whether what it is given, other than the sum so far, is already less accurate than the other side's."""
    given = [x for x in op.inputs if x.is_telling and not x.node.flags & INNER and not _has_sum_so_far(x, op)]
    return any((other := _counterpart(pairing, x)) and x.node.error > _SLIGHTLY * other.budget for x in given)


def _has_sum_so_far(given: Vertex, op: Vertex) -> bool:
    def sources(vertex: Vertex) -> list[Vertex]:
        return vertex.inputs if vertex.node.base in ("mul", "to_copy") and vertex.depth > op.depth - _SOON - 2 else []

    return any(each.node.op == op.node.op for each in reached([given], sources))


def _long_sums(flow: Dataflow) -> list[list[Vertex]]:
    """For each sum that a line rounds to 16 bits term by term, the ops that do so. It may decay, as in a scan."""
    #: For a sum so far, its latest such op and their number.
    latest: dict[Vertex, tuple[Vertex, int]] = {}
    before: dict[Vertex, Vertex] = {}
    for vertex in flow.vertices:
        node = vertex.node
        carried = [x for x in vertex.inputs if x in latest and x.elements == vertex.elements]
        carried = [x for x in carried if node.base in (*_UPDATING, "to_copy") or x.node.flags & INNER]
        rounds = node.dtype in _16_BITS and not node.flags & INNER and ("add" in node.base or node.base == "to_copy")
        own = (latest[x] for x in carried if not rounds or latest[x][0].node.site == node.site)
        op, count = max(own, key=lambda pair: pair[1], default=(vertex, 0))
        if rounds or count:
            latest[vertex] = (vertex, count + 1) if rounds else (op, count)
        if rounds and count:
            before[vertex] = op
    ends = sorted(before.keys() - before.values(), key=time_of)
    sums = (reached([each], lambda x: [before[x]] if x in before else []) for each in ends)
    return [each[_LONG_SUM - 1 :] for each in sums if len(each) >= _LONG_SUM]


def _matters(result: Vertex) -> bool:
    if result.node.kind == SCORE:
        return any(user.node.flips for each in result.inputs for user in each.users)
    return result.node.kind in (READOUT, HANDED, WATCH, OUTPUT) or result.elements >= FEW


def _typical_errors(flow: Dataflow) -> dict[tuple[str, int], float]:
    """For weights and gradients, by kind and step: the median error. One tensor may be exact by luck of its form."""
    errors: dict[tuple[str, int], list[float]] = {}
    for each in flow.results(WEIGHTS, GRADIENT):
        errors.setdefault((each.node.kind, each.node.step), []).append(each.budget)
    return {key: sorted(values)[len(values) // 2] for key, values in errors.items()}


def _counterpart(pairing: ByValue, vertex: Vertex) -> Vertex | None:
    """The least accurate, since the other side may round it a line later."""
    real = [each for each in pairing.counterparts(vertex) if not each.node.flags & INNER]
    if vertex.node.kind == WEIGHTS:  # Their errors are measured in another way.
        real = [each for each in real if each.node.kind == WEIGHTS]
    return max(real or pairing.counterparts(vertex), key=lambda each: each.budget, default=None)


def _loss_in(pairing: ByValue, result: Vertex, typical: dict[tuple[str, int], float]) -> Loss | None:
    if result.budget < _LEAST_LOSS and result.elements >= FEW:
        return None
    tensors = [result]
    if result.elements < FEW:  # The errors of the tensors that it sums up say more than its own.
        tensors = reached([result], lambda x: x.inputs if x.elements < FEW and x.node.step == result.node.step else [])
        tensors = [result, *(each for each in tensors if each.elements >= FEW and each.is_telling)]
    tensors = [each for each in tensors if each.node.error > _LEAST_LOSS]
    other = _counterpart(pairing, result) if tensors else None
    usual = max(other.budget, typical.get((result.node.kind, other.node.step), 0.0)) if other else 0.0
    for tensor in tensors:
        if not (counterpart := _counterpart(pairing, tensor)):
            continue
        if _is_far_greater(tensor, base := max(usual, _error_in(counterpart, tensor)), counterpart):
            return Loss(result, tensor.node.error, base, *_where_lost(pairing, tensor, counterpart))
    return None


def _error_in(counterpart: Vertex, tensor: Vertex) -> float:
    """An error is relative to a whole tensor. A part that has its small values may have as much of it as any other."""
    # A piece of an op that was opened has no real values, and is given the error of what it is picked from.
    wholes = reached([counterpart], lambda x: x.inputs if x.node.flags & INNER and x.node.flags & MOVED else [])
    sizes = [each.size for each in wholes if each.is_float and each.elements > tensor.elements]
    return counterpart.budget * max([tensor.size, *sizes]) / tensor.size


def _is_far_greater(tensor: Vertex, base: float, counterpart: Vertex, times: float = _TIMES_IN_16_BITS) -> bool:
    error, grain = tensor.node.error, max(counterpart.node.grain, _FLOAT32)
    if math.isinf(error):
        return math.isfinite(base)
    if base < _ERROR_IN_16_BITS and (error > _TIMES_IN_FLOAT32 * base or grain == _FLOAT32):
        return error > _TIMES_IN_FLOAT32 * base and base <= _MOST_GAIN_IN_FLOAT32 * grain
    is_early = base <= _MOST_GAIN_IN_16_BITS * grain and tensor.node.step <= _MOST_STEPS_IN_16_BITS
    # The less of the other side's error is that of 16 bits, the nearer the ratio must be to that of float32.
    return is_early and error > times * max(base, math.sqrt(base * _ERROR_IN_16_BITS))


def _where_lost(
    pairing: ByValue, tensor: Vertex, counterpart: Vertex, times: float = _AFFECTED
) -> tuple[Vertex, Vertex, Vertex]:
    """Follows the greatest error back for as long as it is greater than the other side's.

    So it passes an op that only magnifies an error, such as the cosine of a large angle, and ends at the rounding.
    """

    def least_error(vertex: Vertex) -> Vertex | None:
        found = pairing.counterparts(vertex) if not vertex.is_constant else []
        return min(found, key=lambda each: each.node.error, default=None)

    def ratio(vertex: Vertex) -> float:
        other = _counterpart(pairing, vertex) if not vertex.is_constant else None
        return vertex.node.error / max(_FLOAT32, other.budget if other else 0.0)

    def affected_inputs(vertex: Vertex) -> list[Vertex]:
        if vertex.node.flags & SLICE:  # It rounds nothing.
            return real_inputs(vertex)
        # An op in float32 does not make an error of 16 bits. It has it from an input, if only a little is to be seen.
        has_inherited = vertex.node.dtype == "float32" and vertex.node.error > vertex.node.grain > _FLOAT32
        found = [each for each in real_inputs(vertex) if ratio(each) > times]
        return found or [each for each in real_inputs(vertex) if has_inherited and ratio(each) > _SLIGHTLY]

    def real_inputs(vertex: Vertex) -> list[Vertex]:
        return [each for each in vertex.inputs if each.is_float and not (each.is_void or each.node.flags & INNER)]

    def jump(vertex: Vertex) -> float:
        return min(vertex.node.error, 1e9) / max(_FLOAT32, *(min(x.node.error, 1e9) for x in real_inputs(vertex)), 0.0)

    shown, stretch, vertex = tensor, [tensor], tensor
    while affected := affected_inputs(vertex):
        vertex = max(affected, key=lambda each: each.node.error)
        if other := least_error(vertex):
            shown, counterpart, stretch = vertex, other, []
        stretch.append(vertex)
    return max((each for each in stretch if not each.node.kind), key=jump, default=tensor.maker), shown, counterpart
