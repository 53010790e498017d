"""Fill in the fields that a report lacks because it is older than they are."""

from __future__ import annotations

from dataclasses import replace

from compile_magic.report.model import Report, SweepResult


def upgraded(report: Report) -> Report:
    if report.sweep is None:
        return report
    points = [
        replace(point, results=list(map(_with_checked, point.results)))
        for point in report.sweep.points
    ]
    return replace(report, sweep=replace(report.sweep, points=points))


def _with_checked(result: SweepResult) -> SweepResult:
    """Fill in ``checked`` from the summary's fixed words, an older report's only record of it."""
    if result.checked is None and ", not checked" in result.summary:
        return replace(result, checked=False)
    return result
