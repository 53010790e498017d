"""Guess where each launch came from, if its wrapper was cached without that."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from compile_magic.compiler.captured import USERS_KERNEL_OP, Provenance, SourceOp
from compile_magic.compiler.inductor.wrapper import Launch


def _graph_of(launch: Launch, names: Sequence[str]) -> str | None:
    """Find a launch's subgraph, which Inductor renames: ``cond_true_0`` to ``true_graph_0``."""
    if launch.subgraph is None:
        return None
    kind, number = re.findall("true|false", launch.subgraph), re.findall(r"\d+", launch.subgraph)
    alike = [name for name in names if re.findall("true|false", name) == kind]
    return next(
        (name for name in alike if re.findall(r"\d+", name) == number), next(iter(alike), None)
    )


def inferred(launches: Sequence[Launch], ops: Sequence[SourceOp]) -> dict[int, Provenance]:
    """Guess the ops behind launches with no stored provenance, from comments and kernel names."""
    names, found = (
        list(dict.fromkeys(op.subgraph for op in ops if op.subgraph)),
        dict[int, Provenance](),
    )
    for graph in (None, *names):
        own = [launch for launch in launches if _graph_of(launch, names) == graph]
        found |= _in_one_graph(own, {i: op for i, op in enumerate(ops) if op.subgraph == graph})
    return found


def _in_one_graph(launches: Sequence[Launch], ops: Mapping[int, SourceOp]) -> dict[int, Provenance]:
    users = {op.name: index for index, op in ops.items() if op.op.startswith(USERS_KERNEL_OP)}
    by_name = {op.name: index for index, op in ops.items() if op.name not in users}
    named = [[by_name[n] for n in launch.source_nodes if n in by_name] for launch in launches]
    named = [[] if x.is_users else own for x, own in zip(launches, named, strict=True)]
    found = {}
    for number, launch in enumerate(launches):
        if launch.is_users:  # its comment also names what computed its arguments
            own = [users[name] for name in launch.source_nodes if name in users]
            only = list(users.values()) if len(users) == 1 else []
            found[launch.line] = Provenance(own[-1:] or only)
            continue
        sources = named[number][-1:] if launch.language == "extern" else named[number]
        words = re.sub(r"^(cpp|triton_\w{3})_fused_?|_\d+$", "", launch.name)
        if not launch.source_nodes:  # C++ kernels carry no comment: look between their neighbours
            low = max((i for earlier in named[:number] for i in earlier), default=0)
            high = next((max(later) for later in named[number + 1 :] if later), max(ops, default=0))
            fitting = [i for i, op in ops.items() if _stem(op.op) in words]
            sources = [i for i in fitting if low <= i <= high] or fitting[:1]
        aten_ops = list(launch.aten_ops) or list(dict.fromkeys(_stem(ops[i].op) for i in sources))
        found[launch.line] = Provenance(sources, aten_ops)
    return found


def _stem(op: str) -> str:
    """An op as kernel names spell it: ``iadd``, ``relu_`` and ``conv2d`` are add, relu and conv."""
    return re.sub(r"^i(?=add|mul|sub)|^true(?=div)|_$|\dd$", "", op)
