"""Two reports side by side, as ``compile-magic compare`` prints them: as text or as data."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from compile_magic.render.brief import brief_of, capped, clipped
from compile_magic.render.results import duration, listed, ratio, result_text
from compile_magic.report import labels
from compile_magic.report.diff import match_kernels, summary_of
from compile_magic.report.model import GraphBreak, KernelChange, Origin, Report, Variant
from compile_magic.report.regressions import Change, Measured, Metric, Pair, Worse
from compile_magic.report.units import place

_MOST_ROWS = 8
_METRICS = {"both": "time or speed-up", "speedup": "speed-up", "time": "time"}
_WORDS = {
    Worse.MISSING: "it is missing",
    Worse.BROKEN: "it no longer works",
    Worse.UNCHECKED: "its answer is no longer checked",
    Worse.NOT_LASTING: "it now recompiles until torch gives up",
    Worse.GRAPH_BREAK: "it has a new graph break",
    Worse.RECOMPILE: "it has a new recompile",
}
_OUTCOMES = {"regression": "REGRESSION", "too_noisy": "too noisy to tell", "ok": "ok"}


@dataclass(frozen=True)
class Comparison:
    old: Report
    new: Report
    pairs: list[Pair]
    metric: Metric
    percent: float

    @property
    def outcome(self) -> str:
        """The worst of the pairs' outcomes."""
        return min((pair.outcome for pair in self.pairs), key=list(_OUTCOMES).index)

    @property
    def summary(self) -> str:
        bound = f"at {self.percent:g}% of {_METRICS[self.metric]}"
        if self.outcome == "too_noisy":
            return (
                f"No regression is shown {bound}, but the runs are too noisy to tell. Time them "
                "for longer with --time, or on a quieter machine."
            )
        return f"{'A' if self.outcome == 'regression' else 'No'} regression, {bound}."


def _change_text(change: Change) -> str:
    if change.percent is not None:
        is_time = change.kind is Worse.TIME
        way = "rose" if is_time == (change.percent >= 0) else "fell"
        return f"its {'time' if is_time else 'speed-up'} {way} by {abs(change.percent):.1f}%"
    found = change.obstacle
    return _WORDS[change.kind] + (f" at {place(found.file, found.line)}" if found else "")


def _cause(change: Change) -> str | None:
    if (found := change.obstacle) is None:
        return None
    return found.reason if isinstance(found, GraphBreak) else f"A guard failed: {found.guard}"


def _result_text(result: Measured | None) -> str:
    if result is None:
        return "absent"
    return listed(duration(result.median_s), result_text(result), separator=", ")


def _hardware(report: Report) -> str:
    where = report.environment
    return where.device_name + (f", {where.threads} threads" if where.device == "cpu" else "")


def _notes(old: Report, new: Report) -> Iterator[str]:
    if old.baseline != new.baseline:
        first, second = labels.BASELINE[old.baseline], labels.BASELINE[new.baseline]
        yield f"The speed-ups have different baselines: {first}, then {second}."
    if _hardware(old) != _hardware(new):
        yield f"The hardware differs: {_hardware(old)}, then {_hardware(new)}."
    if old.environment.torch != new.environment.torch:
        before, after = (duration(r.eager.median_s if r.eager else None) for r in (old, new))
        yield (
            f"Torch differs: {old.environment.torch}, then {new.environment.torch}. Eager took "
            f"{before}, then {after}; a faster eager lowers the speed-up too."
        )


@dataclass(frozen=True)
class _LineChange:
    """A line whose kernels changed, with its own speed-up in each run."""

    origin: Origin
    old_speedup: float | None
    new_speedup: float | None


@dataclass(frozen=True)
class _Upgrade:
    """What another version of torch made of the same step, the largest changes first."""

    summary: str
    kernels: list[KernelChange]
    lines: list[_LineChange]


def _line_speedups(variant: Variant) -> dict[str, float]:
    """By a line's text, since its number and its file may differ in another version."""
    times: dict[str, list[float]] = collections.defaultdict(lambda: [0.0, 0.0])
    for line in variant.by_line:
        times[line.origin.code][0] += line.eager_s
        times[line.origin.code][1] += line.compiled_s
    return {code: eager / own for code, (eager, own) in times.items() if eager > 0 and own > 0}


def _share_moved(change: KernelChange) -> float:
    before, after = (k.share or 0.0 if k else 0.0 for k in (change.before, change.after))
    return abs(after - before)


def _upgrade(comparison: Comparison) -> _Upgrade | None:
    if comparison.old.environment.torch == comparison.new.environment.torch:
        return None
    old, new = comparison.pairs[0].old, comparison.pairs[0].new
    if not (isinstance(old, Variant) and isinstance(new, Variant)):
        old, new = comparison.old.variants[0], comparison.new.variants[0]
    every = match_kernels(old.kernels, new.kernels)
    changes = sorted((c for c in every if c.change != "same"), key=_share_moved, reverse=True)
    origins: dict[str, Origin] = {}
    for kernel in (k for change in changes for k in (change.after, change.before) if k):
        for origin in kernel.origins:
            origins.setdefault(origin.code, origin)
    before, after = _line_speedups(old), _line_speedups(new)
    lines = [_LineChange(at, before.get(code), after.get(code)) for code, at in origins.items()]
    return _Upgrade(summary_of(every, old.kernels, new.kernels), changes, lines)


def _upgrade_text(upgrade: _Upgrade) -> Iterator[str]:
    yield f"Kernels: {upgrade.summary}"
    for change in upgrade.kernels[:_MOST_ROWS]:
        sides = [kernel for kernel in (change.before, change.after) if kernel]
        times = listed(*(duration(kernel.time_s) for kernel in sides), separator=" → ")
        yield f"  {change.change:<7}  {listed(sides[-1].name, times, separator=', ')}"
    if (more := len(upgrade.kernels) - _MOST_ROWS) > 0:
        yield f"  and {more:,} more"
    if upgrade.lines:
        yield "The lines of those kernels, each with its own speed-up where it was profiled:"
    for line in upgrade.lines[:_MOST_ROWS]:
        speedups = " → ".join(ratio(x) or "none" for x in (line.old_speedup, line.new_speedup))
        shown = speedups if line.old_speedup or line.new_speedup else None
        where = place(line.origin.file, line.origin.line)
        yield f"  {listed(where, line.origin.code[:80], shown, separator='  ')}"
    if (more := len(upgrade.lines) - _MOST_ROWS) > 0:
        yield f"  and {more:,} more"


def comparison_text(comparison: Comparison) -> str:
    lines = []
    for pair in comparison.pairs:
        changes = pair.regressions or pair.doubts
        said = " and ".join(dict.fromkeys(map(_change_text, changes)))
        lines.append(f"{pair.label}: {listed(_OUTCOMES[pair.outcome], said, separator=', ')}")
        lines += [f"  old  {_result_text(pair.old)}", f"  new  {_result_text(pair.new)}"]
        for change in changes:
            if found := change.obstacle:
                where = listed(place(found.file, found.line), found.code, separator=": ")
                lines += [f"  {where}", f"    {listed(_cause(change), found.hint, separator=' ')}"]
    lines += _notes(comparison.old, comparison.new)
    if upgrade := _upgrade(comparison):
        lines += _upgrade_text(upgrade)
    return "\n".join([*lines, comparison.summary])


def _change_data(change: Change) -> dict[str, Any]:
    data: dict[str, Any] = {"kind": change.kind.value, "percent": change.percent}
    data["text"] = _change_text(change)
    if found := change.obstacle:
        origin = {"file": found.file, "line": found.line, "code": found.code}
        data |= {"origin": origin, "reason": clipped(_cause(change) or "")}
    return data


def _pair_data(pair: Pair) -> dict[str, Any]:
    figures = ("status", "median_s", "speedup", "speedup_interval")
    return {
        "label": pair.label,
        "outcome": pair.outcome,
        **capped("regressions", list(map(_change_data, pair.regressions))),
        "doubts": list(map(_change_data, pair.doubts)),
        "old": brief_of(pair.old, *figures),
        "new": pair.new and brief_of(pair.new, *figures),
    }


def _upgrade_data(upgrade: _Upgrade) -> dict[str, Any]:
    kernels = [
        {
            "change": change.change,
            "before": change.before and brief_of(change.before, "name", "time_s"),
            "after": change.after and brief_of(change.after, "name", "time_s"),
        }
        for change in upgrade.kernels
    ]
    lines = [brief_of(line, "origin", "old_speedup", "new_speedup") for line in upgrade.lines]
    return {"summary": upgrade.summary, **capped("kernels", kernels), **capped("lines", lines)}


def comparison_data(comparison: Comparison) -> dict[str, Any]:
    """The JSON object of ``compare --json``."""
    upgrade = _upgrade(comparison)
    return {
        "summary": comparison.summary,
        "outcome": comparison.outcome,
        "metric": comparison.metric,
        "threshold": comparison.percent,
        "results": list(map(_pair_data, comparison.pairs)),
        "notes": [{"text": text} for text in _notes(comparison.old, comparison.new)],
        "upgrade": upgrade and _upgrade_data(upgrade),
    }
