"""The method: from a step and settings to a report."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from compile_magic.backends.config import Config
from compile_magic.backends.others import with_others
from compile_magic.benchmark.experiment import Experiment, LiveVariant, experiment_on
from compile_magic.explain.benchmark import explain
from compile_magic.explain.run import Run
from compile_magic.measure.measurements import Measurements
from compile_magic.report.model import Report
from compile_magic.runtime.progress import Progress, RunStage, Update, silent
from compile_magic.settings import Settings
from compile_magic.step.definition import Step


@dataclass(frozen=True)
class Result:
    run: Run
    measurements: Measurements
    rank: int = 0
    kept: Any = None
    """For ``--keep``: the fastest correct variant, compiled and warm."""
    config: Config | None = None
    """That of the first variant."""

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
        variants = measured(experiment, configs, shares_machine=shares_machine)
        return concluded(experiment, experiment.measurements(ranked(variants)))


def measured(
    experiment: Experiment, configs: Sequence[Config], *, shares_machine: bool = False
) -> list[LiveVariant]:
    """A variant for each configuration: compiled, timed, profiled and checked."""
    variants = list(map(experiment.compile, with_others(configs, experiment.prepared)))
    if shares_machine:  # warming up beside other jobs would size the samples wrongly
        experiment.time(variants, repeat=2)
    experiment.time(variants, repeat=experiment.settings.repeat, budget_s=experiment.settings.time)
    experiment.profile(variants)
    experiment.check(variants)
    return variants


def ranked(variants: Sequence[LiveVariant]) -> list[LiveVariant]:
    """Those found right by speed, then the unchecked, the wrong, and those that did not run."""

    def rank(variant: LiveVariant) -> tuple[bool, bool, float]:
        measured = variant.measured
        time_s = measured.samples.median_s if measured.samples else math.inf
        return not measured.is_correct, not measured.can_win, time_s

    return sorted(variants, key=rank)


def concluded(experiment: Experiment, run: Measurements) -> Result:
    """Put the user's state back, and word the report."""
    experiment.progress(Update(RunStage.REPORTING))
    differences = tuple(experiment.finish())
    run = replace(run, differences=differences, why_unprotected=experiment.why_unprotected)
    return Result(explain(run), run, experiment.prepared.ranks.rank)
