"""What the magic, ``bench()`` and the command all call: a benchmark, a sweep or a search."""

from __future__ import annotations

import contextvars
import time
from collections.abc import Sequence
from dataclasses import replace

from compile_magic import fast
from compile_magic.backends.config import Config
from compile_magic.benchmark.experiment import experiment_on
from compile_magic.benchmark.keep import keep
from compile_magic.benchmark.method import Result, concluded, measured, ranked
from compile_magic.benchmark.sweep import sweep
from compile_magic.errors import SettingsError
from compile_magic.export.writing import export
from compile_magic.locate.locating import locate
from compile_magic.measure.exported import kind_of
from compile_magic.runtime.progress import Progress, silent
from compile_magic.settings import Settings
from compile_magic.step.definition import Step, StepSource
from compile_magic.tune.tuning import tune


def run_as_asked(
    source: StepSource, settings: Settings, configs: Sequence[Config], progress: Progress = silent
) -> Result:
    """In a copy of the context, since a context variable that a repeat sets cannot be unset."""
    context = contextvars.copy_context()
    if settings.sweep is not None:
        return context.run(sweep, settings.sweep, source, settings, configs, progress)

    def as_given() -> Result:
        with source.as_given() as step:
            return run_step(step, settings, configs, progress)

    return context.run(as_given)


def run_step(
    step: Step, settings: Settings, configs: Sequence[Config], progress: Progress = silent
) -> Result:
    """Measure or tune one step, and locate, export or keep as asked."""
    start_s, kept = time.monotonic(), None
    if settings.export is not None and kind_of(settings.export) == "module":
        configs = [replace(config, library=fast.__name__) for config in configs]
    with experiment_on(step, settings, progress) as experiment:
        if (settings.locate or settings.export) and experiment.prepared.ranks.size > 1:
            flag = "--locate" if settings.locate else "--export"
            raise SettingsError(f"{flag} works in one process. Run the step without torchrun.")
        if settings.tune:
            run, config = tune(experiment, configs, step.modes, start_s)
            ranking = [(config, run.variants[0])]
        else:
            variants = measured(experiment, configs)
            if settings.locate:
                locate(experiment, variants)
            run = experiment.measurements(variants := ranked(variants))
            ranking = [(variant.runner.config, variant.measured) for variant in variants]
        if settings.export is not None:
            run = replace(run, exported=export(experiment, *ranking[0], settings.export))
        if settings.keep is not None:
            edited = (pair for pair in ranking if pair[1].edits and pair[1].is_correct)
            kept, how = keep(experiment, *next(edited, ranking[0]))
            run = replace(run, kept=(settings.keep, how))
        return replace(concluded(experiment, run), kept=kept, config=ranking[0][0])
