"""Word a sweep: where compiling starts to pay, and what dynamic shapes save and cost."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from compile_magic.explain.summary import verdict_text
from compile_magic.explain.variant import headline_of
from compile_magic.measure.measurements import Measurements
from compile_magic.report import labels
from compile_magic.report.headline import joined
from compile_magic.report.model import Report, Scalar, Sweep, SweepPoint, SweepResult
from compile_magic.report.units import count


@dataclass(frozen=True)
class Twins:
    """A configuration's three labels: with shapes not mentioned, dynamic, and static."""

    label: str
    dynamic: str
    static: str


def _flagged(answer: str, *, checked: bool | None) -> str:
    return f"{answer}, {labels.CHECK[None]}" if checked is False else answer


def point_result(
    run: Measurements, report: Report, label: str, compiles: int | None
) -> SweepResult:
    """The sweep's result for the variant with this label, taken from one point's report."""
    index = [variant.label for variant in report.variants].index(label)
    variant = report.variants[index]
    lead, *details = headline_of(variant, run.variants[index], run)
    checked = None
    if variant.speedup is not None:
        checked = bool(variant.accuracy and variant.accuracy.passed)
        lead = _flagged(lead, checked=checked)
    return SweepResult(
        label=label,
        status=variant.status,
        summary=joined(lead, variant.error or joined(*details)),
        verdict=variant.verdict,
        median_s=variant.median_s,
        speedup=variant.speedup,
        speedup_interval=variant.speedup_interval,
        compile_s=variant.compile_s if compiles else None,
        compiles=compiles,
        checked=checked,
        hits_recompile_limit=variant.hits_recompile_limit,
    )


def point_of(run: Measurements, value: Scalar, results: list[SweepResult]) -> SweepPoint:
    return SweepPoint(
        value=value,
        eager_median_s=run.eager.guess_s,
        results=results,
        as_typed_median_s=None if run.baseline is run.eager else run.baseline.guess_s,
    )


def _gain(point: SweepPoint) -> SweepResult | None:
    faster = (result for result in point.results if result.verdict == "faster")
    return max(faster, key=lambda result: result.speedup or 0, default=None)


def where_it_pays(name: str, points: Sequence[SweepPoint]) -> str:
    """Say at which swept values compiling pays, judged by the best configuration at each."""
    points = [point for point in points if point.error is None]
    ordered = all(type(point.value) in (int, float) for point in points)
    if ordered:
        points = sorted(points, key=lambda point: float(point.value or 0))
    pays = [_gain(point) is not None for point in points]
    values = [str(point.value) for point in points if _gain(point)]
    unsure = [
        str(point.value)
        for point in points
        if not _gain(point) and any(result.verdict == "inconclusive" for result in point.results)
    ]
    noise = f" (too noisy to tell at {name}={', '.join(unsure)})" if unsure else ""
    if not values:
        return f"No gain was shown at any {name} measured{noise}"
    if all(pays):
        return f"Compiling pays at every {name} measured"
    where = f"at {name}={', '.join(values)}"
    if ordered and pays == sorted(pays):
        where = f"from {name}={values[0]}"
    elif ordered and pays == sorted(pays, reverse=True):
        where = f"up to {name}={values[-1]}"
    return f"Compiling pays {where}{noise}"


def _best(name: str, points: Sequence[SweepPoint], *, as_typed: bool) -> Iterator[str]:
    gains = [(result, point) for point in points if (result := _gain(point))]
    if gains:
        result, point = max(gains, key=lambda pair: pair[0].speedup or 0)
        label = f" with {result.label}" if len(point.results) > 1 else ""
        gain = verdict_text(
            "faster", result.speedup or 0, result.speedup_interval, as_typed=as_typed
        )
        yield f"at best {_flagged(gain, checked=result.checked)}, at {name}={point.value}{label}"


def dynamic_against_static(points: Sequence[SweepPoint], twins: Sequence[Twins]) -> Iterator[str]:
    """Compare each configuration's dynamic and static forms at the points where both are right."""
    pairs: dict[str, list[tuple[SweepResult, SweepResult]]] = {}
    for point in points:
        valid = {result.label: result for result in point.results if result.speedup is not None}
        for twin in twins:
            if twin.dynamic in valid and twin.static in valid:
                pairs.setdefault(twin.label, []).append((valid[twin.dynamic], valid[twin.static]))
    for stem, both in pairs.items():
        needed, without = (sum(pair[side].compiles or 0 for pair in both) for side in (0, 1))
        ratio = statistics.geometric_mean((d.speedup or 1) / (s.speedup or 1) for d, s in both)
        subject = "dynamic shapes" + (f" in {stem}" if len(pairs) > 1 else "")
        yield (
            f"{subject} need {count(needed, 'compile')} against {without}, "
            f"and run at {ratio:.2f}× the static speed"
        )


def with_sweep(
    report: Report,
    name: str,
    points: list[SweepPoint],
    twins: Sequence[Twins],
    detailed: Scalar,
    interrupted: bool,
) -> Report:
    """Add a sweep and its summary to ``report``, which was made at the swept value ``detailed``."""
    parts = [
        where_it_pays(name, points),
        *_best(name, points, as_typed=report.baseline == "as_typed"),
        *dynamic_against_static(points, twins),
    ]
    if failed := sum(point.error is not None for point in points):
        parts.append(f"{count(failed, 'point')} failed")
    if wrong := sum(any(r.status == "mismatch" for r in point.results) for point in points):
        parts.append(f"a wrong answer at {count(wrong, 'point')}")
    if interrupted:
        parts.append(f"interrupted after {count(len(points), 'point')}")
    summary = joined(*parts)
    sentence = f"Findings, distributions and kernels are those of {name}={detailed}."
    step = report.step and replace(report.step, description=f"{report.step.description} {sentence}")
    return replace(
        report,
        summary=summary,
        step=step,
        findings=[replace(f, text=f"At {name}={detailed}: {f.text}") for f in report.findings],
        sweep=Sweep(name=name, points=points, summary=summary),
    )
