"""A backend that compiles only some statements of a graph, and runs the rest as they are.

A fault that comes from fusion vanishes if every value is made an output. A cut keeps it.
"""

from __future__ import annotations

import collections
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from compile_magic.compiler.captured import Statement
from compile_magic.compiler.dynamo.graph import op_name, source_ops

Compile = Callable[[torch.fx.GraphModule], Callable[..., Any]]
_SWITCHES = ("_set_grad_enabled", "_enter_autocast", "_exit_autocast")
"""Ops that switch a mode. They stay uncompiled, since they must act on the eager code too."""


@dataclass(frozen=True, eq=False)
class Cutter:
    is_compiled: Callable[[Statement], bool]
    """Says whether to compile a statement. It is called for each one, in order."""
    compile_piece: Compile
    __name__ = "cutter"

    def __call__(self, graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        chosen = [
            (node, is_chosen and op_name(node) not in _SWITCHES)
            for statement, nodes in _statements(graph)
            for is_chosen in [self.is_compiled(statement)]
            for node in nodes
        ]
        for is_chosen, run in itertools.groupby(chosen, operator.itemgetter(1)):
            if is_chosen:
                _outline(graph, [node for node, _ in run], self.compile_piece)
        graph.recompile()
        return graph.forward


def _statements(graph: torch.fx.GraphModule) -> Iterator[tuple[Statement, list[torch.fx.Node]]]:
    ops = {op.name: op for op in source_ops() if op.subgraph is None}
    turns: collections.Counter[Any] = collections.Counter()
    nodes = [node for node in graph.graph.nodes if node.op.startswith("call_") and node.name in ops]
    for place, run in itertools.groupby(
        nodes, lambda n: (ops[n.name].position, ops[n.name].module_id)
    ):
        turns[place] += 1
        yield Statement(*place, turns[place]), list(run)


def _outline(
    graph: torch.fx.GraphModule, nodes: list[torch.fx.Node], compile_piece: Compile
) -> None:
    """Replace neighbouring nodes by one call."""
    inside, piece = set(nodes), torch.fx.Graph()
    given = (arg for node in nodes for arg in node.all_input_nodes if arg not in inside)
    outer = list(dict.fromkeys(given))
    inputs = [node for node in outer if node.op != "get_attr"]
    copies = {node: piece.placeholder(node.name) for node in inputs}
    for node in (*(node for node in outer if node.op == "get_attr"), *nodes):
        copies[node] = piece.node_copy(node, copies.__getitem__)
    outputs = [node for node in nodes if not inside.issuperset(node.users)]
    piece.output(tuple(copies[node] for node in outputs))
    module = torch.fx.GraphModule(graph, piece)

    @functools.cache
    def compiled() -> Callable[..., Any]:
        module.recompile()  # Dynamo skips all code that was generated while it was at work
        return compile_piece(module)

    def call_piece(*args: Any) -> Any:
        return compiled()(*args)

    with graph.graph.inserting_before(nodes[-1].next):
        results = graph.graph.call_function(call_piece, tuple(inputs))
        for index, node in enumerate(outputs):
            node.replace_all_uses_with(
                graph.graph.call_function(operator.getitem, (results, index))
            )
    for node in reversed(nodes):
        graph.graph.erase_node(node)
