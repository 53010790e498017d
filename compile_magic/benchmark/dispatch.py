"""What the magic, ``bench()`` and the command all call: a benchmark, a sweep or a search."""

from __future__ import annotations

import contextvars
from collections.abc import Sequence

from compile_magic.backends.config import Config
from compile_magic.benchmark.method import Result, benchmark
from compile_magic.benchmark.sweep import sweep
from compile_magic.benchmark.tune import tune
from compile_magic.runtime.progress import Progress, silent
from compile_magic.settings import Settings
from compile_magic.step.definition import StepSource


def run_as_asked(
    source: StepSource, settings: Settings, configs: Sequence[Config], progress: Progress = silent
) -> Result:
    """In a copy of the context, since a context variable that a repeat sets cannot be unset."""
    return contextvars.copy_context().run(_run, source, settings, configs, progress)


def _run(
    source: StepSource, settings: Settings, configs: Sequence[Config], progress: Progress
) -> Result:
    if settings.sweep is not None:
        return sweep(settings.sweep, source, settings, configs, progress)
    with source.as_given() as step:
        return (tune if settings.tune else benchmark)(step, settings, configs, progress)
