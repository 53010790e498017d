"""Kernel time by source line and by module, eager beside compiled."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping, Sequence

from compile_magic.compiler.captured import Position, SourceOp
from compile_magic.explain.kernels import merged_name, module_name
from compile_magic.explain.places import Places
from compile_magic.explain.work import Work
from compile_magic.report.model import LineTime, ModuleTime

_MOST_LINES = 40
_MOST_MODULES = 80


def _shared_out(work: Sequence[Work]) -> Iterator[tuple[SourceOp, float]]:
    """Yield each op with its share of its kernel's time, by the memory that its loops move."""
    for item in work:
        shares = (item.provenance.shares if item.provenance else []) or [1.0] * len(item.sources)
        for op, share in zip(item.sources, shares, strict=False):
            yield op, (item.time_s or 0.0) * share / sum(shares)


def rolled_up(
    eager: Sequence[Work], compiled: Sequence[Work], names: Mapping[int, str], places: Places
) -> tuple[list[LineTime], list[ModuleTime]]:
    """The lines and modules that take most time, on either side."""
    lines: dict[Position, list[float]] = collections.defaultdict(lambda: [0.0, 0.0])
    modules: dict[str, list[float]] = collections.defaultdict(lambda: [0.0, 0.0])
    owners: dict[Position, list[str | None]] = collections.defaultdict(list)
    known = set(names.values())
    sides = enumerate(map(_shared_out, (eager, compiled)))
    for side, op, time_s in ((side, *pair) for side, pairs in sides for pair in pairs):
        name = module_name(op, names)
        parts = name.split(".") if name else []
        paths = (".".join(parts[:depth]) for depth in range(1, len(parts) + 1))
        totals = [modules[path] for path in paths if path in known]
        if op.position is not None:
            totals.append(lines[op.position])
            owners[op.position].append(name)
        for total in totals:
            total[side] += time_s
    by_line = [
        LineTime(origin=places.origin(at, merged_name(owners[at])), eager_s=e, compiled_s=c)
        for at, (e, c) in sorted(lines.items(), key=lambda item: -max(item[1]))[:_MOST_LINES]
    ]
    by_module = [
        ModuleTime(module=name, eager_s=e, compiled_s=c)
        for name, (e, c) in sorted(modules.items(), key=lambda item: -max(item[1]))[:_MOST_MODULES]
    ]
    return by_line, by_module
