"""The method: from a step and settings to a report."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from compile_magic.backends.config import Config
from compile_magic.backends.others import with_others
from compile_magic.benchmark.experiment import Experiment, LiveVariant, experiment_on
from compile_magic.benchmark.export import export
from compile_magic.benchmark.keep import keep
from compile_magic.benchmark.locate import locate
from compile_magic.errors import SettingsError
from compile_magic.explain.benchmark import explain
from compile_magic.explain.run import Run
from compile_magic.measure.measurements import Measurements
from compile_magic.report.model import Report
from compile_magic.runtime.progress import Doing, Progress, Update, silent
from compile_magic.settings import Settings
from compile_magic.step.definition import Step


@dataclass(frozen=True)
class Result:
    run: Run
    measurements: Measurements
    rank: int = 0
    kept: Any = None
    """For ``--keep``: the fastest correct variant, compiled and warm."""

    @property
    def report(self) -> Report:
        return self.run.report

    def with_report(self, report: Report) -> Result:
        return replace(self, run=replace(self.run, report=report))


def benchmark(
    step: Step,
    settings: Settings,
    configs: Sequence[Config],
    progress: Progress = silent,
    *,
    shares_machine: bool = False,
) -> Result:
    """Measure one variant for each configuration against eager. The user's state is put back."""
    with experiment_on(step, settings, progress) as experiment:
        if (settings.locate or settings.export) and experiment.prepared.ranks.size > 1:
            flag = "--locate" if settings.locate else "--export"
            raise SettingsError(f"{flag} works in one process. Run the step without torchrun.")
        variants = list(map(experiment.compile, with_others(configs, experiment.prepared)))
        if shares_machine:  # warming up beside other jobs would size the samples wrongly
            experiment.time(variants, repeat=2)
        experiment.time(variants, repeat=settings.repeat, budget_s=settings.time)
        experiment.profile(variants)
        experiment.check(variants)
        if settings.locate:
            locate(experiment, variants)
        return concluded(experiment, ranked(variants))


def ranked(variants: Sequence[LiveVariant]) -> list[LiveVariant]:
    """Those found right by speed, then the unchecked, the wrong, and those that did not run."""

    def rank(variant: LiveVariant) -> tuple[bool, bool, float]:
        measured = variant.measured
        time_s = measured.samples.median_s if measured.samples else math.inf
        return not measured.is_correct, not measured.can_win, time_s

    return sorted(variants, key=rank)


def concluded(experiment: Experiment, variants: Sequence[LiveVariant], **more: Any) -> Result:
    """Export or keep the first variant if that was asked for, and word the report."""
    measurements, value = replace(experiment.measurements(variants), **more), None
    if (path := experiment.settings.export) is not None:
        measurements = replace(measurements, exported=export(experiment, variants[0], path))
    if (name := experiment.settings.keep) is not None:
        edited = (v for v in variants if v.runner.config.edits and v.measured.is_correct)
        value, kept = keep(experiment, next(edited, variants[0]))
        measurements = replace(measurements, kept=(name, kept))
    experiment.progress(Update(Doing.REPORTING))
    measurements = replace(measurements, differences=tuple(experiment.finish()))
    return Result(explain(measurements), measurements, experiment.prepared.ranks.rank, value)
