"""Whether a configuration has got worse between two reports. Pure functions."""

from __future__ import annotations

import difflib
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Literal, TypeVar

from compile_magic.errors import ReportError
from compile_magic.report.model import GraphBreak, Recompile, Report, SweepResult, Variant

Metric = Literal["speedup", "time", "both"]
Measured = Variant | SweepResult
Obstacle = TypeVar("Obstacle", GraphBreak, Recompile)
_LIKE_CODE = 0.6
"""How alike two lines must be, from 0 to 1, for one to count as an edit of the other."""


class Worse(str, Enum):
    """A way in which a configuration can get worse."""

    MISSING = "missing"
    BROKEN = "broken"
    UNCHECKED = "unchecked"
    NOT_LASTING = "not_lasting"
    GRAPH_BREAK = "graph_break"
    RECOMPILE = "recompile"
    TIME = "time"
    SPEEDUP = "speedup"


@dataclass(frozen=True)
class Change:
    kind: Worse
    percent: float | None = None
    """How far the time rose or the speed-up fell."""
    obstacle: GraphBreak | Recompile | None = None


@dataclass(frozen=True)
class Pair:
    """One configuration in both reports, and how it fared."""

    label: str
    old: Measured
    new: Measured | None
    regressions: list[Change] = field(default_factory=list)
    doubts: list[Change] = field(default_factory=list)
    """The figures whose intervals neither show a regression nor rule one out."""

    @property
    def outcome(self) -> Literal["regression", "too_noisy", "ok"]:
        return "regression" if self.regressions else "too_noisy" if self.doubts else "ok"


@dataclass(frozen=True)
class _Figure:
    """The logarithm of a figure in which more is better, and its interval's reach either way."""

    value: float
    below: float = math.inf
    above: float = math.inf


def _around(value: float, interval: Sequence[float] | None) -> _Figure:
    if not interval or min(interval) <= 0:
        return _Figure(math.log(value))
    low, high = interval
    return _Figure(math.log(value), max(math.log(value / low), 0), max(math.log(high / value), 0))


def _speedup(result: Measured) -> _Figure | None:
    is_known = result.speedup is not None and result.speedup > 0
    return _around(result.speedup or 1, result.speedup_interval) if is_known else None


def _rate(result: Measured) -> _Figure | None:
    """Calls a second. A sweep keeps no samples, so its speed-up's interval stands in."""
    if result.median_s is None or result.median_s <= 0:
        return None
    samples_s = result.samples_s if isinstance(result, Variant) else []
    rates = sorted(1 / sample_s for sample_s in samples_s if sample_s > 0)
    if len(rates) < 2:
        reach = _speedup(result) or _Figure(0)
    else:  # the order statistics that hold a median 95 times in 100
        outside = max(math.floor((len(rates) - 1.96 * math.sqrt(len(rates))) / 2), 0)
        reach = _around(statistics.median(rates), (rates[outside], rates[-1 - outside]))
    return _Figure(-math.log(result.median_s), reach.below, reach.above)


def _has_fallen(old: _Figure, new: _Figure, least_ratio: float) -> bool | None:
    """Whether ``new`` is below ``least_ratio`` times ``old``; None if the intervals leave it open.

    A fall is shown only if the best that ``new`` may be is that far below the worst of ``old``.
    """
    margin = new.value - old.value - math.log(least_ratio)
    if margin + new.above + old.below < 0:
        return True
    return False if margin >= math.hypot(new.below, old.above) else None


def _unmatched(
    old: Sequence[Obstacle], new: Sequence[Obstacle], cause: Callable[[Obstacle], str]
) -> list[Obstacle]:
    """Those of ``new`` that ``old`` lacks, though lines move and torch rewords its reasons."""

    def same_line(one: Obstacle, other: Obstacle) -> bool:
        return one.code == other.code and (bool(one.code) or cause(one) == cause(other))

    def edited_line(one: Obstacle, other: Obstacle) -> bool:
        likeness = difflib.SequenceMatcher(None, one.code or "", other.code or "").ratio()
        return cause(one) == cause(other) and likeness >= _LIKE_CODE

    before, after = list(old), list(new)
    for matches in (same_line, edited_line):
        for found in list(after):
            if partner := next((known for known in before if matches(known, found)), None):
                before.remove(partner)
                after.remove(found)
    return after


def _new_obstacles(old: Variant, new: Variant) -> Iterator[Change]:
    for split in _unmatched(old.graph_breaks, new.graph_breaks, lambda found: found.reason):
        yield Change(Worse.GRAPH_BREAK, obstacle=split)
    for again in _unmatched(old.recompiles, new.recompiles, lambda found: found.guard):
        yield Change(Worse.RECOMPILE, obstacle=again)


def _judged(
    label: str, old: Measured, new: Measured | None, metric: Metric, percent: float
) -> Pair:
    pair = Pair(label, old, new)
    if not old.is_valid:  # what did not work cannot get worse
        return pair
    if new is None or not new.is_valid:
        return Pair(label, old, new, [Change(Worse.MISSING if new is None else Worse.BROKEN)])
    if new.is_unchecked and not old.is_unchecked:
        pair.regressions.append(Change(Worse.UNCHECKED))
    if new.hits_recompile_limit and not old.hits_recompile_limit:
        pair.regressions.append(Change(Worse.NOT_LASTING))
    if isinstance(old, Variant) and isinstance(new, Variant):
        pair.regressions.extend(_new_obstacles(old, new))
    for kind, figure, least_ratio in (
        (Worse.TIME, _rate, 1 / (1 + percent / 100)),
        (Worse.SPEEDUP, _speedup, max(1 - percent / 100, 1e-9)),
    ):
        before, after = figure(old), figure(new)
        if metric not in ("both", kind.value) or before is None or after is None:
            continue
        ratio = math.exp(max(min(after.value - before.value, 50), -50))
        change = Change(kind, 100 * (1 / ratio - 1 if kind is Worse.TIME else 1 - ratio))
        if (has_fallen := _has_fallen(before, after, least_ratio)) is not False:
            (pair.regressions if has_fallen else pair.doubts).append(change)
    return pair


def results_of(report: Report) -> dict[str, Measured]:
    """Each configuration's result by its label; in a sweep, at each of the points."""
    if report.sweep is None:
        return {variant.label: variant for variant in report.variants}
    return {
        f"{result.label} at {report.sweep.name}={point.value}": result
        for point in report.sweep.points
        for result in point.results
    }


def compared(old: Report, new: Report, metric: Metric, percent: float) -> list[Pair]:
    """Judge each result of ``old`` against the one of the same label in ``new``.

    Two searches, or two runs with no label in common, pair their best. ``percent`` is how much
    worse a figure may get.
    """
    before, after = results_of(old), results_of(new)
    if (old.tuning and new.tuning) or not (before.keys() & after.keys() or old.sweep or new.sweep):
        first, second = old.variants[0], new.variants[0]
        label = " → ".join(dict.fromkeys([first.label, second.label]))
        return [_judged(label, first, second, metric, percent)]
    if not before.keys() & after.keys():
        raise ReportError("The reports have no point in common. Give both the same --sweep.")
    pairs = [
        _judged(key, result, after.get(key), metric, percent) for key, result in before.items()
    ]
    if old.sweep and new.sweep:  # only the variants hold its graph breaks and recompiles
        variants = {variant.label: variant for variant in new.variants if variant.is_valid}
        for variant in (v for v in old.variants if v.is_valid and v.label in variants):
            if found := list(_new_obstacles(variant, variants[variant.label])):
                pairs.append(Pair(variant.label, variant, variants[variant.label], found))
    return pairs
