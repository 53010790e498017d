"""``--sweep``: one whole benchmark for each value of a variable."""

from __future__ import annotations

import contextlib
import gc
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from compile_magic.backends.config import Config
from compile_magic.benchmark.method import Result, benchmark
from compile_magic.compiler.dynamo import isolation
from compile_magic.errors import RankError, SettingsError, StepError, first_line
from compile_magic.explain.secrets import without_strings
from compile_magic.explain.state import notes_on
from compile_magic.explain.sweep import Twins, point_of, point_result, with_sweep
from compile_magic.measure.measurements import VariantMeasurements
from compile_magic.report.model import Scalar, SweepPoint, SweepResult
from compile_magic.runtime.progress import Progress, RunStage, Update
from compile_magic.settings import Settings
from compile_magic.settings.values import Swept
from compile_magic.state.differences import Difference
from compile_magic.step.definition import StepSource


def _scalar(value: Any) -> Scalar:
    plain = isinstance(value, str | int | None) or (
        isinstance(value, float) and math.isfinite(value)
    )
    if plain:
        return value  # type: ignore[no-any-return]
    return getattr(value, "__name__", type(value).__name__) if callable(value) else str(value)


def _shown(values: Sequence[Any]) -> list[Scalar]:
    """Two lambdas, or two modules of one class, are told apart by their place in the list."""
    names = list(map(_scalar, values))
    return [
        f"{name} [{index}]" if callable(value) and names.count(name) > 1 else name
        for index, (name, value) in enumerate(zip(names, values, strict=True))
    ]


class _Compiles:
    """Counts what one long-lived compiled model would have had to compile.

    Each point compiles in a sandbox of its own. It needed no new compile if its graph and its
    generated code are an earlier point's: Inductor's cache hands that code back only where its
    shape guards hold, so it is also the very code that was timed.
    """

    def __init__(self) -> None:
        self._seen: set[tuple[str, ...]] = set()

    def needed_by(self, variant: VariantMeasurements) -> int | None:
        if not variant.runs:
            return None
        keys = {
            (variant.label, graph.text, *(w.key for w in graph.wrappers))
            for graph in variant.graphs_run
        }
        new = keys - self._seen
        self._seen |= keys
        return len(new)


def _with_static_twins(configs: Sequence[Config]) -> list[Config]:
    """What dynamic shapes save and cost shows only beside static ones."""
    return [*configs, *(replace(config, dynamic=False) for config in configs if config.dynamic)]


def _twins(configs: Sequence[Config]) -> list[Twins]:
    return [
        Twins(*(replace(config, dynamic=dynamic).label for dynamic in (None, True, False)))
        for config in configs
        if config.dynamic
    ]


def _results(result: Result, order: list[str], compiles: _Compiles) -> list[SweepResult]:
    """In ``order``, which is the same at every point. It learns the labels that it lacks."""
    measured = {variant.label: variant for variant in result.measurements.variants}
    order += sorted(measured.keys() - set(order))
    return [
        point_result(result.measurements, result.report, label, compiles.needed_by(measured[label]))
        for label in order
        if label in measured
    ]


def sweep(
    swept: Swept,
    source: StepSource,
    settings: Settings,
    configs: Sequence[Config],
    progress: Progress,
) -> Result:
    """A point that fails, or an interrupt, loses no other point."""
    points: list[SweepPoint] = []
    differences: list[Difference] = []
    last: tuple[Result, Scalar] | None = None
    every, compiles, interrupted = _with_static_twins(configs), _Compiles(), False
    order = [config.label for config in every]
    # One empty cache for all the points, or no point could reuse another's code.
    with isolation.empty_caches() if settings.cold else contextlib.nullcontext():
        for value, shown in zip(swept.values, _shown(swept.values), strict=True):

            def at_point(update: Update, shown: Scalar = shown) -> None:
                progress(replace(update, point=f"{swept.name}={shown}"))

            try:
                at_point(Update(RunStage.PREPARING))
                with source.at(value) as step:
                    result = benchmark(step, replace(settings, cold=False), every, at_point)
                results = _results(result, order, compiles)
            except (RankError, SettingsError):
                raise
            except Exception as error:
                points.append(SweepPoint(value=shown, error=first_line(error)))
            except KeyboardInterrupt:
                if last is None:
                    raise
                interrupted = True
                break
            else:
                last = result, shown
                differences += result.measurements.differences
                points.append(point_of(result.measurements, shown, results))
                del step
            gc.collect()  # the next point may need this one's memory
    if last is None:
        raise StepError(
            f"No point of the sweep ran. At {swept.name}={points[0].value}: {points[0].error}"
        )
    report = with_sweep(last[0].report, swept.name, points, _twins(configs), last[1], interrupted)
    earlier = [d for d in differences if d not in last[0].measurements.differences]
    report = replace(report, notes=[*notes_on(earlier), *report.notes])
    return last[0].with_report(without_strings(report, last[0].run.strings))
