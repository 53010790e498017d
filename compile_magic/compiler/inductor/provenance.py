"""Which of the user's ops each launch computes, and the memory that fusing them saved.

On a fresh compile this is read from Inductor's scheduler, and stored beside the wrapper in
torch's cache. A cache hit reads it back. It is stored as indexes into Dynamo's ops, not as lines,
since the same kernels may come from a cell that has since been edited or renumbered.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import hashlib
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from compile_magic.compiler.captured import USERS_KERNEL_OP, EagerOp, Provenance, SourceOp, Wrapper
from compile_magic.compiler.dynamo.graph import innermost_module, module_path, op_name
from compile_magic.compiler.inductor import traffic
from compile_magic.compiler.inductor.wrapper import Launch, parse
from compile_magic.compiler.positions import position_in
from compile_magic.runtime.files import write_whole

_MOST_SWALLOWED = 6
_IN_PLACE = ("slice_scatter", "select_scatter", "copy_")


def of(wrapper: Wrapper, ops: Sequence[SourceOp]) -> dict[int, Provenance] | None:
    """The origin of each launch in a wrapper, by line. Call this while torch logs the wrapper."""
    from torch._inductor.virtualized import V

    signature = hashlib.sha256(" ".join(op.op for op in ops).encode()).hexdigest()[:16]
    stored = Path(wrapper.path).with_suffix(f".{signature}.provenance_4.json")
    scheduler = getattr(V.graph, "scheduler", None)
    if scheduler is None:
        return _read(stored)
    launches = parse(wrapper.code).launches
    found = _from_scheduler(V.graph, [x for x in launches if x.subgraph is None], ops)
    with contextlib.suppress(OSError):  # without it, a later cache hit infers the lines
        data = {line: dataclasses.asdict(item) for line, item in found.items()}
        write_whole(stored, json.dumps(data).encode())
    return found


def _read(path: Path) -> dict[int, Provenance] | None:
    try:
        stored = json.loads(path.read_text())
    except (OSError, ValueError):
        return None
    return {
        int(line): Provenance(**{**item, "replaced": [EagerOp(**op) for op in item["replaced"]]})
        for line, item in stored.items()
    }


def _users_call(scheduled: Any) -> Any:
    """The node of Inductor's graph that launches a hand-written Triton kernel, if this is one."""
    parts = (part.node for part in scheduled.get_nodes())
    return next((p.fx_node for p in parts if type(p).__name__ == "UserDefinedTritonKernel"), None)


def _does_work(scheduled: Any) -> bool:
    """Whether a node computes anything. A ``MultiOutput`` only picks a call's result.

    It does so under a name that its reader bears first.
    """
    is_pick = type(scheduled.node).__name__ == "MultiOutput"
    return not is_pick and type(scheduled).__name__ != "NopKernelSchedulerNode"


def _match(graph: Any, launches: Sequence[Launch]) -> list[list[Any]]:
    """The scheduler nodes of each launch.

    A buffer is written by the first launch that names it. A node whose buffers no launch names
    (they were reused in place, or it changes an input) goes with its neighbour in the schedule.
    """
    nodes = list(filter(_does_work, graph.scheduler.nodes))
    writers = {name: index for index, n in enumerate(nodes) for name in n.get_buffer_names()}
    users = [number for number, launch in enumerate(launches) if launch.is_users]
    owners = dict(zip((i for i, n in enumerate(nodes) if _users_call(n)), users, strict=False))
    for number, launch in enumerate(launches):
        for index in (writers[n] for n in launch.names if n in writers and not launch.is_users):
            if nodes[index].is_extern() == (launch.language == "extern"):
                owners.setdefault(index, number)
    for index, node in enumerate(nodes):
        is_call = node.is_extern()
        if index in owners or (is_call and not any(b.get_mutations() for b in node.get_outputs())):
            continue
        low = max((n for i, n in owners.items() if i < index), default=0)
        high = min((n for i, n in owners.items() if i > index), default=len(launches) - 1)
        between = [n for n in range(low, high + 1) if (launches[n].language == "extern") == is_call]
        between = [n for n in between if n not in users]
        idle = [n for n in between if n not in owners.values()]
        if idle or (between and not is_call):
            owners[index] = idle[0] if idle else between[-1]
    matched: list[list[Any]] = [[] for _ in launches]
    for index, number in sorted(owners.items()):
        matched[number].append(nodes[index])
    return matched


def _only_copies(loop: Any) -> bool:
    ops = getattr(getattr(loop, "_body", None), "op_counts", {})
    return set(ops) == {"load", "store", "output"}


def _fx_nodes(scheduled: Sequence[Any], order: dict[Any, int]) -> list[Any]:
    """The nodes of Inductor's graph that some scheduler nodes compute, in the graph's order."""
    found: set[Any] = set()
    for loop in (part for node in scheduled for part in node.get_nodes() if part.node is not None):
        origins = [o for o in loop.node.origins if o.op == "call_function" and o in order]
        # What computes a hand-written kernel's argument bears that kernel's origin too.
        origins = [o for o in origins if not op_name(o).startswith(USERS_KERNEL_OP)]
        # A weight that is laid out anew for a convolution bears the origins of its input too.
        writes_in_place = any(op_name(o).startswith(_IN_PLACE) for o in origins)
        if (
            _only_copies(loop)
            and not writes_in_place
            and (working := [o for o in origins if not traffic.is_view(o)])
        ):
            origins = [max(working, key=order.__getitem__)]
        found.update(origins)
    return sorted(found, key=order.__getitem__)


class _Sources:
    """Finds the op of the user's code that a node of Inductor's graph came from."""

    def __init__(self, ops: Sequence[SourceOp]) -> None:
        self._ops = ops
        self._by_name = {op.name: index for index, op in enumerate(ops) if op.subgraph is None}
        self._by_place: dict[Any, list[int]] = collections.defaultdict(list)
        for index, op in enumerate(ops):
            self._by_place[op.position].append(index)

    def index(self, node: Any) -> int | None:
        position = position_in(node.meta.get("stack_trace") or "")
        todo = list(node.meta.get("from_node") or ())
        while todo:  # passes rename nodes, and keep the chain of names
            source = todo.pop(0)
            index = self._by_name.get(source.name)
            if index is not None and position in (None, self._ops[index].position):
                if not source.from_node:
                    return index
            todo += source.from_node
        candidates = self._by_place.get(position, []) if position else []
        if module := innermost_module(node):
            path, among = module_path(module[1]), candidates or range(len(self._ops))
            candidates = [i for i in among if self._ops[i].module_path == path] or candidates
        return next(iter(candidates), None)


def _from_scheduler(
    graph: Any, launches: Sequence[Launch], ops: Sequence[SourceOp]
) -> dict[int, Provenance]:
    order = {node: index for index, node in enumerate(graph.module.graph.nodes)}
    finder = _Sources(ops)
    sources = {node: finder.index(node) for node in order if node.op == "call_function"}
    eager = traffic.EagerGraph(sources, ops)
    scheduled = _match(graph, launches)
    computed = [
        [] if launch.is_users else _fx_nodes(nodes, order)
        for launch, nodes in zip(launches, scheduled, strict=True)
    ]

    homes = _homes(launches, computed, eager)

    def working(nodes: Sequence[Any]) -> list[traffic.Group]:
        groups = list(dict.fromkeys(map(eager.op_of, nodes)))
        return [group for group in groups if not eager.is_view(group)] or groups

    found = {}
    for number, launch in enumerate(launches):
        if launch.is_users:
            calls = (sources.get(_users_call(node)) for node in scheduled[number])
            found[launch.line] = Provenance([source for source in calls if source is not None])
            continue
        shown = working(computed[number])
        own = [group for group in shown if homes.get(group) == number]
        shares: dict[int, float] = collections.defaultdict(float)
        if launch.language == "extern":
            shown = own or shown[-1:]
            known = (group.source for group in shown if group.source is not None)
            shares.update({_doing_the_bulk(launch, source, ops): 1.0 for source in known})
        else:  # a C++ kernel may hold several loops, each for other lines
            for loop in (part for node in scheduled[number] for part in node.get_nodes()):
                groups = [g for g in working(_fx_nodes([loop], order)) if g.source is not None]
                moved = sum(traffic.of_kernel(graph, [loop])[1:]) or 1
                weights = [_bytes_alone(group, eager) for group in groups]
                for group, weight in zip(groups, weights, strict=True):
                    shares[group.source or 0] += moved * weight / sum(weights)
        passes, bytes_read, bytes_written = traffic.of_kernel(graph, scheduled[number])
        found[launch.line] = Provenance(
            sources=sorted(shares),
            aten_ops=list(dict.fromkeys(group.op for group in shown)),
            shares=[shares[source] for source in sorted(shares)],
            replaced=[eager.cost(group) for group in own if not eager.is_view(group)],
            passes=passes,
            bytes_read=bytes_read,
            bytes_written=bytes_written,
        )
    return found


def _bytes_alone(group: traffic.Group, eager: traffic.EagerGraph) -> int:
    """What an op would move by itself. A product's weights outweigh all that is fused with it."""
    cost = eager.cost(group)
    return cost.bytes_read + cost.bytes_written or 1


def _doing_the_bulk(launch: Launch, source: int, ops: Sequence[SourceOp]) -> int:
    """The index of the convolution or product behind a call that bears its activation's name."""
    found = re.search("conv|linear", launch.name)
    near = range(source, max(source - _MOST_SWALLOWED, -1), -1)
    return next((index for index in near if found and found[0] in ops[index].op), source)


def _homes(
    launches: Sequence[Launch], computed: Sequence[list[Any]], eager: traffic.EagerGraph
) -> dict[traffic.Group, int]:
    """The one launch that each eager op is counted for.

    That is the library call that does the bulk of it, or else the kernel that finishes it. A
    later kernel that only computes it again does not count.
    """
    homes: dict[traffic.Group, int] = {}
    seen: set[Any] = set()
    for number, launch in enumerate(launches):
        if launch.language != "extern":
            homes.update({eager.op_of(n): number for n in computed[number] if n not in seen})
            seen.update(computed[number])
    for number, launch in enumerate(launches):
        if launch.language == "extern":
            homes.update({eager.op_of(node): number for node in computed[number][-1:]})
    return homes
