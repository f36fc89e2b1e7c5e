"""The findings of a comparison, in words."""

from __future__ import annotations

import dataclasses
import math

from samebits import causes
from samebits.analysis.dataflow import Vertex, computed_by, reached, whole_op
from samebits.analysis.findings import Finding, FirstDifference, at_site, shown_site
from samebits.analysis.match.by_value import ByValue, distance
from samebits.commands.compare.blame import Blame
from samebits.commands.compare.detached import Detached
from samebits.commands.compare.ledger import Mismatch
from samebits.commands.compare.precision import Loss
from samebits.recording.model import COMPILED_REGION, OUTPUT, READOUT, SAVE, WATCH, site_at
from samebits.recording.nodes import DRAWN, GRADIENT, HANDED, LOADED, MOVED, SCORE, START, UNFOLLOWED, WEIGHTS, Strayed

DIFFERENT_FUNCTION = causes.Cause("different-function", causes.ARGUMENTS)
LOST_PRECISION = causes.Cause("lost-precision", causes.ALGORITHMIC)
DIFFERENT_INPUT = causes.Cause("different-input", causes.ARGUMENTS)

SIDES = ("the first program", "the second program")
_RESULTS = {
    READOUT: "the value read out",
    WATCH: "the value",
    OUTPUT: "the model's output",
    SAVE: "the saved tensor",
    SCORE: "the scores of the choice",
    GRADIENT: "the gradient",
    HANDED: "the value read out",
    WEIGHTS: "the updated value",
}
_MOST_SUSPECTS = 3
_CONSTANT_OPS = {"mul", "div", "add", "sub", "erfinv", "clamp"}
_NOISE = {"bernoulli", "multinomial", "native_dropout", "exponential", "poisson", "rand_like", "randn_like"}


def result_words(result: Vertex) -> str:
    """What it is, and where."""
    node = result.node
    name = node.label.partition(" ")[2] if node.kind in (WEIGHTS, GRADIENT) else node.label
    if node.kind in (WEIGHTS, GRADIENT):
        return f"{_RESULTS[node.kind]} {f'of {name}' if name else f'of shape {node.shape}'}"
    return f"{_RESULTS[node.kind]}{f' {name!r}' if name else ''}{at_site(node.site)}"


def op_words(vertex: Vertex) -> str:
    """The op, with its plain arguments."""
    node = vertex.node
    return node.op.removesuffix(".default") + (f" ({node.scalars})" if node.scalars else "")


def unfollowed(vertex: Vertex, side: int) -> str:
    """For the list of what was not observed."""
    node = vertex.node
    what = f"{node.op.removesuffix('.default')} computes{at_site(node.site)}"
    if node.op == "native code":
        what = f"native code or NumPy computes before{at_site(node.site).removeprefix(' at')}"
    return f"what {what} in {SIDES[side]}: it cannot be run in float64, so its output is taken as it is"


def _figure(error: float) -> str:
    return f"{error:.1e}" if math.isfinite(error) else "NaN or infinity"


def phase_of(vertex: Vertex) -> str:
    """An update that no Optimizer makes is known by what it leads to."""
    node = vertex.node
    if node.phase != "forward":
        return node.phase
    after = reached(
        [vertex], lambda x: [y for y in x.users if y.node.phase != "backward"] if not x.leads_to(WEIGHTS) else []
    )
    return "optimizer" if any(each.leads_to(WEIGHTS) for each in after) else node.phase


def _first_difference(op: Vertex, result: Vertex, detail: str) -> FirstDifference:
    node = whole_op(op).node
    detail += f"; the op is called from {node.library}" if node.library else ""
    return FirstDifference(
        result_words(result), node.step, op.rank, node.site, None, node.op, node.module, phase_of(op), detail
    )


def _is_input(op: Vertex) -> bool:
    """Whether it makes starting weights or data, as opposed to computing with them."""
    node = op.node
    if node.flags & LOADED:
        return op.elements > 1 and not (node.module and node.phase != "setup" and node.op != "input")
    if node.flags & MOVED:  # A batch is put together.
        sources = reached([op], lambda each: each.inputs if each.node.flags & MOVED else [])
        is_data = all(each.node.flags & (MOVED | LOADED | DRAWN) and not each.leads_to(START) for each in sources)
        is_data = is_data and not _only_labels(op)
        return is_data and not node.module and all(each.is_float == op.is_float for each in op.inputs)
    setup = reached([op], lambda x: [y for y in x.users if y.node.flags & MOVED or y.node.base in _CONSTANT_OPS])
    is_start = any(each.leads_to(START) for each in setup)
    if node.flags & DRAWN:
        is_compared = any(user.node.dtype == "bool" for user in op.users)  # As for a dropout that is written out.
        is_noise = node.base in _NOISE or node.module is not None or node.phase == "backward" or is_compared
        return is_start or not is_noise
    is_scaled_draw = node.base in _CONSTANT_OPS and len(op.inputs) == 1 and op.inputs[0].node.flags & DRAWN
    return bool(is_scaled_draw and is_start)


def _only_labels(op: Vertex) -> bool:
    """Whether it shifts labels for a loss, as a part of that."""
    copies = reached([op], lambda vertex: [x for x in vertex.users if x.node.flags & MOVED and not x.is_float])
    readers = [whole_op(user) for each in copies for user in each.users if user.node.phase != "backward"]
    losses = [each.node.base.startswith("nll_loss") for each in readers if each.is_float]
    return op.node.base == "slice" and bool(losses) and all(losses)


def _gap_words(mismatch: Mismatch) -> str:
    a, b = mismatch.first[0], mismatch.second[0]
    if mismatch.is_order:
        return "has the same elements in another order"
    if a.elements == b.elements == 1:
        x, y = (each.node.sums.total if not each.node.sums.odd else math.nan for each in (a, b))
        return f"is {y:.10g} where the first program has {x:.10g}"
    if a.elements != b.elements:
        return "has values that the first program has nowhere"
    return f"is about {_figure(distance(a.node.sums, b.node.sums))} of its size away from the first program's"


def different(pairing: ByValue, mismatch: Mismatch, first: Blame, second: Blame, others: list[Vertex]) -> Finding:
    """`first` and `second` are the ops that each side blames. `others` are further suspects on the second side."""
    op, other, result = second.op, first.op, mismatch.second[0]
    draws = (op.node.flags | other.node.flags) & DRAWN
    if _is_input(op) or (
        _is_input(other) and (not second.lost or any(x.node.op == "input" and not x.leads_to(START) for x in op.inputs))
    ):
        cause, meaning = DIFFERENT_INPUT, "the two programs start from different weights or data"
        fix = "give both the same weights and data: load them from one file, or draw them in the same order"
    elif draws:
        cause, meaning = DIFFERENT_FUNCTION, "the two programs draw different random numbers here"
        fix = (
            "draw the same numbers in the same order and layout, or switch dropout and sampling off for the comparison"
        )
    else:
        cause, meaning = DIFFERENT_FUNCTION, "from here on the two programs compute different things, even in float64"
        fix = "make this line compute what its counterpart does"
        if second.is_in_call:
            fix = f"the code{at_site(op.node.site)} is right in other calls, so look at this call and what it is given"
        elif op.node.site == other.node.site:
            fix = "both programs run this line, so look at the settings, weights and code that it is given"
        sites = [site for site in dict.fromkeys(each.node.site for each in others) if site and site != op.node.site]
        if sites:
            listed = ", ".join(map(shown_site, sites[:_MOST_SUSPECTS]))
            fix += f"; if the fault is not here, it is most likely at {listed}"
    if mismatch.is_order:
        detail = "the elements that it computes are read out in another order"
    elif second.multiple:
        detail = f"its output is {second.multiple[1]:.6g} times the first program's"
        other = computed_by(second.multiple[0])
    elif not second.lost:
        detail = f"the first program has this too, and goes on with {op_words(other)}"
    elif op.node.flags & UNFOLLOWED:
        detail = "its output comes from code that cannot be followed, so the difference may lie anywhere in that"
    elif op.inputs:
        detail = f"the first program has its inputs, but not its output: {op_words(op)} here, {op_words(other)} there"
    else:
        detail = f"the first program has no such tensor of shape {op.node.shape}"
    evidence = (
        f"with every op run in float64, {result_words(result)} {_gap_words(mismatch)}; "
        f"rounding explains {pairing.tolerance(result):.0e} at most"
    )
    difference = _first_difference(op, result, detail)
    is_call = second.is_in_call and other.node.caller
    counterpart = site_at(*other.node.caller) if is_call else other.node.site
    return Finding(cause, False, second.site, meaning, evidence, fix, difference, counterpart=counterpart)


def left_out(mismatch: Mismatch) -> Finding:
    """The second side updates fewer weights."""
    result, op = mismatch.first[0], mismatch.second[0].maker
    return Finding(
        DIFFERENT_FUNCTION,
        False,
        op.node.site,
        "the second program leaves weights as they are that the first one updates",
        f"with every op run in float64, the second program has {result_words(result)} nowhere",
        "see that they get a gradient and are in the optimizer; look for requires_grad, detach() and no_grad()",
        _first_difference(op, result, "the other weights get the same update in both"),
        counterpart=result.maker.node.site,
    )


def detached(pairing: ByValue, finding: Finding, mismatch: Mismatch, found: Detached) -> Finding:
    """`finding` is about a gradient that differs."""
    side = pairing.flows.index(found.op.flow)
    sites = [found.counterpart.node.site] * 2
    sites[side] = found.site
    second = found.op if side else found.counterpart
    detail = f"{SIDES[side]} passes no gradient through this, and {SIDES[1 - side]} does"
    return dataclasses.replace(
        finding,
        cause=DIFFERENT_FUNCTION,
        origin=sites[1],
        counterpart=sites[0],
        meaning="the two programs compute the same values here, but differentiate them differently",
        fix="put detach(), torch.no_grad() and create_graph where the first program has them, and nowhere else",
        first_difference=_first_difference(second, mismatch.second[0], detail),
    )


def less_accurate(pairing: ByValue, loss: Loss) -> Finding:
    """Either side may be the one."""
    side, node = pairing.flows.index(loss.op.flow), loss.op.node
    detail = (
        f"in {node.dtype}, {op_words(loss.op)} leaves an error of {_figure(loss.shown.node.error)}, "
        f"where {SIDES[1 - side]} has {_figure(loss.counterpart.node.error)}"
    )
    evidence = (
        f"in float64 the two agree; against that, {result_words(loss.result)} rests on an error of "
        f"{_figure(loss.error)} in {SIDES[side]}, and of {_figure(loss.other_error)} in {SIDES[1 - side]}"
    )
    if node.dtype in ("float32", "float64"):
        fix = "use a form of this that does not cancel, overflow or underflow, as the other program does"
    else:
        fix = f"keep this in float32; if {node.dtype} is meant here, this is what it costs"
    meaning = f"the mathematics is the same, but {SIDES[side]} loses far more accuracy here"
    sites = [loss.counterpart.node.site] * 2
    sites[side] = node.site
    difference = _first_difference(loss.op, loss.result, detail)
    return Finding(LOST_PRECISION, False, sites[1], meaning, evidence, fix, difference, counterpart=sites[0])


def strayed(fact: Strayed, side: int) -> Finding:
    """Compiled code against its own graph."""
    what = "gradient" if fact.phase == "backward" else "output"
    if fact.draws:
        meaning = f"the code that torch.compile made for {SIDES[side]} draws other random numbers than its source does"
        fix = "set torch._inductor.config.fallback_random = True, or switch dropout off for the comparison"
    else:
        meaning = f"the compiler is at fault: the code that it made for {SIDES[side]} does not compute its own graph"
        fix = "leave this region uncompiled, or try another backend, and report it to the compiler's makers"
    evidence = (
        f"against the graph in float64, the compiled code's {what} has an error of {_figure(fact.error)}, "
        f"and the graph run op by op one of {_figure(fact.eager_error)}"
    )
    result = f"the {what} of the compiled region"
    first = FirstDifference(result, fact.step, None, fact.site, None, COMPILED_REGION, fact.module, fact.phase)
    sites = (None, fact.site) if side == 0 else (fact.site, None)
    return Finding(DIFFERENT_FUNCTION, False, sites[0], meaning, evidence, fix, first, counterpart=sites[1])
