"""Estimate the memory that ops move, from their tensors' sizes: alone, and once fused."""

from __future__ import annotations

import collections
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from compile_magic.compiler import tensors
from compile_magic.compiler.captured import EagerOp, SourceOp

_REWRITTEN = ("add", "sub", "mul", "div", "cat", "cumsum", "masked_fill")
_GATHERS = ("embedding", "index", "index_select", "gather")


class Group(NamedTuple):
    """The nodes that one eager op was decomposed into."""

    op: str
    source: int | None
    sequence: Any


def _passes(sizes: Sequence[int]) -> int:
    """Count passes over memory. A tensor under a tenth of the largest, like a bias, is none."""
    return sum(size * 10 >= max(sizes) for size in sizes)


def is_view(node: Any) -> bool:
    """Whether a node of Inductor's graph moves no data."""
    name = getattr(node.target, "__name__", "")
    aliases = node.target is operator.getitem or name.startswith(("_unsafe_view", "reshape"))
    return aliases or bool(getattr(node.target, "is_view", False))


def _aten_name(node: Any) -> str:
    aten = node.meta.get("original_aten") or node.target
    return str(getattr(aten, "__name__", "op")).partition(".")[0]


class EagerGraph:
    """Inductor's graph, with its nodes gathered back into the eager ops that they came from."""

    def __init__(self, sources: dict[Any, int | None], ops: Sequence[SourceOp]) -> None:
        self._groups: dict[Any, Group] = {}
        sequences = {
            (_aten_name(n), s): n.meta["seq_nr"] for n, s in sources.items() if "seq_nr" in n.meta
        }
        for node, source in sources.items():
            name = _aten_name(node)
            sequence = node.meta.get("seq_nr", sequences.get((name, source)))
            group = Group(name, source, sequence if source is not None else node.name)
            if node.target is operator.getitem and node.args[0] in self._groups:
                group = self._groups[node.args[0]]
            self._groups[node] = group
        self._adopt_rewritten(sources, ops)
        self._members: dict[Group, list[Any]] = collections.defaultdict(list)
        for node, group in self._groups.items():
            self._members[group].append(node)

    def _adopt_rewritten(self, sources: dict[Any, int | None], ops: Sequence[SourceOp]) -> None:
        """Assign to eager ops the nodes that a pattern put in, which name no origin.

        They stand for the op before their user if that has no node left, or else for their user.
        """
        present, adopted = set(sources.values()), set()
        for node in reversed(sources):
            user = next((user for user in node.users if user in self._groups), None)
            if sources[node] is not None or "seq_nr" in node.meta or user is None:
                continue
            group = self._groups[user]
            if group.source is None:
                continue
            before = group.source - 1
            if user not in adopted and before >= 0 and before not in present:
                if (name := ops[before].op.removeprefix("true")) in _REWRITTEN:
                    group = Group(name, before, None)
            self._groups[node] = group
            adopted.add(node)

    def op_of(self, node: Any) -> Group:
        return self._groups[node]

    def is_view(self, group: Group) -> bool:
        return all(is_view(node) for node in self._members[group])

    def cost(self, group: Group) -> EagerOp:
        members = self._members[group]
        inputs = {arg for node in members for arg in node.all_input_nodes if arg not in members}
        outputs = [node for node in members if any(user not in members for user in node.users)]
        read, written = (
            [tensors.distinct_bytes(t) for n in nodes for t in tensors.leaves(n.meta.get("val"))]
            for nodes in (inputs, outputs)
        )
        if group.op in _GATHERS:  # they read only the rows that they pick
            read = [min(size, sum(written)) for size in read]
        return EagerOp(group.op, _passes([*read, *written]), sum(read), sum(written))


def _bytes(graph: Any, access: Any) -> int:
    whole = int(access.numbytes_hint())
    if type(access).__name__ != "MemoryDep" or not access.is_indirect():
        return whole
    if not all(size.is_number for size in access.size):
        return whole
    return min(whole, int(math.prod(access.size)) * int(graph.get_dtype(access.name).itemsize))


def of_kernel(graph: Any, scheduled: Sequence[Any]) -> tuple[int, int, int]:
    """The passes over memory, bytes read and bytes written of some scheduler nodes."""
    passes = bytes_read = bytes_written = 0
    for node in scheduled:
        own = set(node.get_buffer_names())
        reads: dict[str, int] = {}
        for access in node.read_writes.reads:
            if access.name not in own and type(access).__name__ != "WeakDep":
                reads[access.name] = max(reads.get(access.name, 0), _bytes(graph, access))
        writes = {
            access.name: _bytes(graph, access)
            for access in node.read_writes.writes
            if access.name not in graph.removed_buffers
        }
        passes += _passes([*reads.values(), *writes.values()])
        bytes_read += sum(reads.values())
        bytes_written += sum(writes.values())
    return passes, bytes_read, bytes_written
