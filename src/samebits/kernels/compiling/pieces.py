"""Cuts a graph after each output that gets a gradient and that the graph goes on to use.

The program may hook such a tensor, or ask for its gradient. So what comes after it must be another autograd node.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from samebits.torch_internals import dynamo


def _cuts(nodes: Sequence[fx.Node], outputs: Sequence[fx.Node]) -> set[fx.Node]:
    """The last node of each piece but the last. The parts of a result of several tensors stay with it."""
    found, is_due = set(), False
    for node, following in itertools.pairwise(nodes):
        is_due |= node in outputs and len(node.users) > 1 and dynamo.gets_gradient(node)
        if is_due and following.target is not operator.getitem:
            found.add(node)
            is_due = False
    return found


def _between_pieces(nodes: Sequence[fx.Node], cuts: set[fx.Node]) -> set[fx.Node]:
    """Where an autocast region with a cut in it begins and ends. Those run by themselves, so it stays one region."""
    found = set()
    for at, node in enumerate(nodes):
        if start := dynamo.start_of_autocast(node):
            found |= {start, node} if cuts.intersection(nodes[nodes.index(start) : at]) else set()
    return found


def in_pieces(module: fx.GraphModule, compile_piece: Callable[[fx.GraphModule], Any]) -> Callable[..., Any]:
    """A function that does what the graph does, through what `compile_piece` makes of each piece."""
    nodes = [node for node in module.graph.nodes if node.op.startswith("call_")]
    [output] = module.graph.find_nodes(op="output")
    if not (cuts := _cuts(nodes, output.all_input_nodes)):
        return compile_piece(module)  # type: ignore[no-any-return]
    whole, alone, piece = fx.Graph(), _between_pieces(nodes, cuts), list[fx.Node]()
    known = {node: whole.node_copy(node) for node in module.graph.find_nodes(op="placeholder")}

    def end_piece() -> None:
        graph, own = fx.Graph(), dict.fromkeys(piece)
        outer = list({x: None for node in piece for x in node.all_input_nodes if x not in own})
        inner = {x: graph.node_copy(x) if x.op == "get_attr" else graph.placeholder(x.name) for x in outer}
        for node in piece:
            inner[node] = graph.node_copy(node, inner.__getitem__)
        results = [node for node in piece if not own.keys() >= node.users.keys()]
        graph.output(tuple(inner[node] for node in results))
        call = whole.call_function(
            compile_piece(fx.GraphModule(module, graph)), tuple(known[x] for x in outer if x in known)
        )
        known.update((node, whole.call_function(operator.getitem, (call, at))) for at, node in enumerate(results))
        piece.clear()

    for node in nodes:
        piece += [] if node in alone else [node]
        if piece and (node in alone or node in cuts or node is nodes[-1]):
            end_piece()
        if node in alone:
            known[node] = whole.node_copy(node, known.__getitem__)
    whole.node_copy(output, known.__getitem__)
    return fx.GraphModule(module, whole).forward
