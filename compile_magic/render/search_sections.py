"""The sections on a sweep and on the tuner's search."""

from __future__ import annotations

from compile_magic.render.blocks import Block, Column, Curves, Paragraph, fold, table
from compile_magic.render.budget import Budget, excerpt
from compile_magic.render.results import duration, listed, ratio, result_text
from compile_magic.report import labels, units
from compile_magic.report.model import Report, Sweep, Trial

_MOST_CURVES = 6
_MOST_POINTS = 64


def _unless_headline(summary: str, report: Report) -> list[Block]:
    return [Paragraph(summary)] if summary not in report.summary else []


def _curves(result: Sweep, baseline: str) -> list[Block]:
    points = result.points[:_MOST_POINTS]
    chart = Curves(result.name, [str(point.value) for point in points], baseline=baseline)
    for index, point in enumerate(points):
        for item in point.results:
            room = item.label in chart.curves or len(chart.curves) < _MOST_CURVES
            if room and item.is_valid and item.speedup is not None:
                low, high = item.speedup_interval or (item.speedup, item.speedup)
                chart.curves.setdefault(item.label, {})[index] = (low, item.speedup, high)
    return [chart] if chart.curves else []


def sweep(report: Report, budget: Budget) -> list[Block]:
    """Speed-up against the swept variable, as a chart and as figures."""
    if report.sweep is None:
        return []
    rows, baseline = [], labels.BASELINE[report.baseline]
    for point in report.sweep.points:
        value, eager = str(point.value), duration(point.as_typed_median_s or point.eager_median_s)
        if point.error or not point.results:
            rows.append([value, "", eager, "", point.error or "", "", ""])
        for item in point.results:
            ran = item.is_valid or item.status == "mismatch"
            time = duration(item.median_s) if ran else ""
            cost = [duration(item.compile_s), "" if item.compiles is None else str(item.compiles)]
            rows.append([value, item.label, eager, time, result_text(item), *cost])
    columns = [Column(report.sweep.name, "number"), Column("Configuration")]
    columns += [
        Column(baseline.capitalize(), "number"),
        Column("Compiled", "number"),
        Column("Result"),
    ]
    columns += [Column("Compile", "number"), Column("Compiles", "number")]
    shown, more = budget.first(rows, "result")
    summary = _unless_headline(report.sweep.summary, report)
    return summary + _curves(report.sweep, baseline) + table(columns, shown) + more


def _costs(trial: Trial) -> list[str]:
    error = "" if trial.error is None else units.percent(trial.error)
    memory = "" if trial.peak_memory_bytes is None else units.size(trial.peak_memory_bytes)
    return [error, memory, duration(trial.compile_s)]


_COSTS = [Column(title, "number") for title in ("Error", "Peak memory", "Compile")]


def ladder(report: Report, budget: Budget) -> list[Block]:
    """A table of the speed that each line of the winner's code adds, and what it costs."""
    if report.tuning is None or report.tuning.winner is None:
        return []
    rungs, more = budget.first([t for t in report.tuning.trials if t.is_rung], "rung")
    rows = [
        [
            f"{'+ ' if index else ''}{rung.move}",
            ratio(rung.gain),
            ratio(rung.speedup),
            *_costs(rung),
        ]
        for index, rung in enumerate(rungs)
    ]
    columns = [Column("Rung"), Column("Gain", "number"), Column("In all", "number"), *_COSTS]
    return table(columns, rows) + more if len(rows) > 1 else []


def tuning(report: Report, budget: Budget) -> list[Block]:
    """What the tuner tried, and why each candidate won or lost."""
    result = report.tuning
    if result is None:
        return []
    trials, more = budget.first(sorted(result.trials, key=lambda t: t.outcome != "winner"), "trial")
    columns = [Column("Configuration"), Column("Outcome"), Column("Speed-up", "number"), *_COSTS]
    columns += [Column("Spent", "number"), Column("Why")]
    rows = [
        [
            trial.label,
            labels.OUTCOME[trial.standing],
            ratio(trial.speedup) if trial.outcome in ("winner", "slower") else "",
            *_costs(trial),
            duration(trial.spent_s),
            trial.reason,
        ]
        for trial in trials
    ]
    hint = listed(
        labels.without_winner(report.baseline, is_unclear=result.is_unclear)
        if result.winner is None
        else f"{result.winner} won",
        units.count(len(result.trials), "candidate"),
        f"{duration(result.spent_s)} of {duration(result.budget_s)}",
        "interrupted" if result.interrupted else None,
    )
    summary = _unless_headline(result.summary, report)
    return summary + fold("Search", hint, table(columns, rows) + more)


def export(report: Report) -> list[Block]:
    """What ``--export`` wrote and the lines that load it, or why it wrote nothing."""
    if (result := report.export) is None:
        return []
    blocks: list[Block] = [Paragraph(result.summary, "plain" if result.written else "error")]
    if result.error:
        at = result.origin
        where = f" That is at {units.place(at.file, at.line)}: `{at.code}`" if at else ""
        blocks.append(Paragraph(result.error + where, "warning" if result.written else "error"))
    for title, code in (("To load it", result.snippet), (labels.NEW_STEP, result.step)):
        blocks += excerpt(code, "python", title, room=4000) if code else []
    return blocks
