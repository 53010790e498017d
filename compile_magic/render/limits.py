"""Hold a report to a test's limits, and word what falls short of them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from compile_magic.errors import SettingsError
from compile_magic.render.results import listed, result_text
from compile_magic.report.model import GraphBreak, Origin, Recompile, Report, Variant
from compile_magic.report.regressions import Measured, results_of
from compile_magic.report.units import count, place
from compile_magic.settings.values import parse_count, parse_number

_MOST_SHOWN = 5


def _line(at: Origin | GraphBreak | Recompile | None) -> str:
    return listed(place(at.file, at.line), at.code, separator=": ") if at and at.file else ""


def _paragraph(lead: str, *details: str | None) -> str:
    return listed(lead, *(detail.strip() for detail in details if detail), separator="\n  ")


def _findings(report: Report) -> list[str]:
    """Each finding and its line. Where none has a line, the step's own are given."""
    texts = [t for f in report.findings for t in (f"{f.text} {f.suggestion}", _line(f.origin))]
    if report.step and not any(finding.origin for finding in report.findings):
        texts += list(map(_line, report.step.lines[:_MOST_SHOWN])) or [report.step.code]
    return texts


def _too_many(label: str, noun: str, found: Sequence[GraphBreak | Recompile], most: int) -> str:
    details = []
    for item in found[:_MOST_SHOWN]:
        cause = item.reason if isinstance(item, GraphBreak) else f"A guard failed: {item.guard}."
        details += [_line(item), f"{cause} {item.hint}"]
    return _paragraph(f"{label} has {count(len(found), noun)}; the limit is {most}.", *details)


def _judged(report: Report) -> dict[str, Measured]:
    """Every configuration that was asked for, and of a search its result alone."""
    return {report.variants[0].label: report.variants[0]} if report.tuning else results_of(report)


@dataclass(frozen=True)
class Limits:
    min_speedup: float | None = None
    max_graph_breaks: int | None = None
    max_recompiles: int | None = None

    @classmethod
    def parse(cls, min_speedup: Any, max_graph_breaks: Any, max_recompiles: Any) -> Limits:
        parsed: dict[str, Any] = {}
        for name, value, parse in (
            ("min_speedup", min_speedup, parse_number(zero=False)),
            ("max_graph_breaks", max_graph_breaks, parse_count(0)),
            ("max_recompiles", max_recompiles, parse_count(0)),
        ):
            try:
                parsed[name] = None if value is None else parse(value)
            except ValueError as expected:
                raise SettingsError(f"{name}= takes {expected}, not {value!r}.") from None
        return cls(**parsed)

    def _is_too_slow(self, result: Measured) -> bool | None:
        """None if the interval leaves it open."""
        if self.min_speedup is None:
            return False
        if result.hits_recompile_limit:
            return True
        low, high = result.speedup_interval or (0.0, float("inf"))
        return True if high < self.min_speedup else False if low >= self.min_speedup else None

    def failures(self, report: Report) -> Iterator[str]:
        """Yield a paragraph for each reason to fail the test."""
        results = _judged(report)
        for point in report.sweep.points if report.sweep else ():
            if point.error and report.sweep:
                yield f"At {report.sweep.name}={point.value} nothing was measured: {point.error}"
        for label, result in results.items():
            own = result if isinstance(result, Variant) else None
            details = _findings(report) if own in (None, report.variants[0]) else []
            if not result.is_valid:
                if own is not None and not details:
                    details = [own.accuracy.reason if own.accuracy else "", *_findings(report)[-1:]]
                faults = map(_line, own.fault.origins if own and own.fault else ())
                lead = f"{label}: {result_text(result)}."
                yield _paragraph(lead, own.error if own else None, *details, *faults)
            elif self._is_too_slow(result):
                lead = f"{label} is below min_speedup={self.min_speedup:g}: {result_text(result)}."
                yield _paragraph(lead, *details)
        for variant in report.variants[:1] if report.tuning else report.variants:
            for noun, found, most in (
                ("graph break", variant.graph_breaks, self.max_graph_breaks),
                ("recompile", variant.recompiles, self.max_recompiles),
            ):
                if most is not None and len(found) > most:
                    yield _too_many(variant.label, noun, found, most)

    def doubts(self, report: Report) -> Iterator[str]:
        """Yield a sentence for what the run could not tell, and so does not fail for."""
        for label, result in _judged(report).items():
            if result.is_valid and result.is_unchecked:
                yield f"The answer of {label} could not be checked."
            if result.is_valid and self._is_too_slow(result) is None:
                yield (
                    f"The run is too noisy to hold {label} to min_speedup={self.min_speedup:g}: "
                    f"{result_text(result)}. Give it longer, as with time=10."
                )
