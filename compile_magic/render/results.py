"""How a variant's result reads. One that is wrong or did not run never reads as a speed-up."""

from __future__ import annotations

from compile_magic.render.blocks import Tone
from compile_magic.report import labels, units
from compile_magic.report.headline import joined, parts_of
from compile_magic.report.model import Report, SweepResult, Variant

LEAST_SHOWN_S = 5e-10
"""A shorter time is what rounding leaves of a difference. It reads as 0, and gets no ratio."""


def result_text(result: Variant | SweepResult) -> str:
    """Return the verdict in a few words, as the report words it."""
    if not result.is_valid:
        return labels.STATUS[result.status]
    lead = parts_of(result.summary)[0] or ratio(result.speedup)
    flags = [labels.STATUS["partial"]] if result.status == "partial" else []
    flags += [labels.CHECK[None]] if isinstance(result, Variant) and result.is_unchecked else []
    return joined(lead, *flags)


def result_tone(result: Variant | SweepResult) -> Tone:
    """Return the verdict's colour. Green is for a gain whose answer was not in doubt."""
    if not result.is_valid:
        return "error"
    if result.verdict == "faster" and not result.is_unchecked:
        return "good"
    return "warning" if result.verdict == "slower" or result.hits_recompile_limit else "plain"


def as_typed_text(report: Report) -> str:
    """The remark beside the time of the cell as typed: whether it is the baseline, or wrong."""
    accuracy = report.as_typed.accuracy if report.as_typed else None
    wrong = labels.STATUS["mismatch"] if accuracy and accuracy.passed is False else None
    return listed("baseline" if report.baseline == "as_typed" else None, wrong)


def ratio(value: float | None) -> str:
    """Format a ratio as ``1.42×``, or as nothing if it is absent."""
    return "" if value is None else f"{value:.2f}×"


def duration(value_s: float | None) -> str:
    """Format a time as ``12.1 ms``, or as nothing if it is absent."""
    if value_s is None:
        return ""
    if abs(value_s) < LEAST_SHOWN_S:
        return "0"
    return f"{'−' if value_s < 0 else ''}{units.seconds(abs(value_s))}"


def listed(*parts: str | None, separator: str = " · ") -> str:
    """Join the parts that are there."""
    return separator.join(filter(None, parts))
