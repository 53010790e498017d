"""Benchmark a model from timm, torchvision or Hugging Face."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from compile_magic.backends.choose import configs_of
from compile_magic.benchmark.method import Result
from compile_magic.errors import SettingsError, unknown
from compile_magic.models.build import build
from compile_magic.models.spec import SIZES, ModelSpec, Setup, size
from compile_magic.running.dispatch import run_as_asked
from compile_magic.runtime.progress import RunStage, Update
from compile_magic.runtime.progress_line import progress_line
from compile_magic.settings import Settings
from compile_magic.settings.values import Swept
from compile_magic.step.definition import Step, StepSource


def _swept_size(swept: Swept, spec: ModelSpec) -> str:
    name = "batch_size" if swept.name == "batch" else swept.name
    sizes = [key for key in SIZES if key != "seq_len" or spec.source == "hf"]
    if name not in sizes:
        raise SettingsError(f"--sweep takes a size of {spec}. {unknown('size', name, sizes)}")
    for value in swept.values:
        size(name, value)
    return name


def bench_named(spec: ModelSpec, setup: Setup, settings: Settings) -> Result:
    configs = configs_of(settings)
    swept_size = _swept_size(settings.sweep, spec) if settings.sweep else ""
    settings = replace(settings, name=settings.name or str(spec))
    shapes = []
    with progress_line(quiet=settings.quiet) as progress:
        progress(Update(RunStage.BUILDING, str(spec)))
        built = build(spec, setup)

        @contextlib.contextmanager
        def step_at(value: Any) -> Iterator[Step]:
            step, shape = built.step(spec.sized(**{swept_size: value}), train=settings.train)
            shapes.append(shape)
            yield step

        source = StepSource(lambda: step_at(None), step_at)
        result = run_as_asked(source, settings, configs, progress)
    report = result.report
    what = f"{spec}, {built.weights} {setup.dtype} weights, input {', '.join(shapes)}."
    info = report.step and replace(report.step, description=f"{what} {report.step.description}")
    return result.with_report(replace(report, step=info))
