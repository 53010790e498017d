"""Find a Python loop that Dynamo has written out turn by turn."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from dataclasses import dataclass

from compile_magic.compiler.captured import Graph, Position

_MANY_TURNS = 32


@dataclass(frozen=True)
class Unrolled:
    position: Position
    """The first line of the loop's body."""
    turns: int


def unrolled_in(graphs: Sequence[Graph]) -> Unrolled | None:
    """The same line comes round again and again for one module. A stack of layers has many."""
    for graph in graphs:
        places = [(op.position, op.module_id) for op in graph.ops if op.subgraph is None]
        visits = collections.Counter(
            place for place, before in zip(places, [None, *places], strict=False) if place != before
        )
        modules = collections.Counter(position for position, _ in visits)
        # A line that calls a layer is also visited on the way back from it.
        turns = min((times for times in visits.values() if times >= _MANY_TURNS), default=0)
        for (position, _), times in visits.items():
            if position is not None and times == turns > max(modules.values()):
                return Unrolled(position, turns)
    return None
