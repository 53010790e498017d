"""``--export PATH.bin``: gather the compile caches, and benchmark with them in a fresh process."""

from __future__ import annotations

import contextlib
import functools
import time
from dataclasses import replace
from pathlib import Path

import torch

from compile_magic.backends.choose import runner_for
from compile_magic.backends.config import Config
from compile_magic.benchmark import sending
from compile_magic.benchmark.experiment import Experiment
from compile_magic.benchmark.method import measured
from compile_magic.compiler.dynamo.frames import import_compiler
from compile_magic.compiler.inductor.export import own_caches
from compile_magic.export.afresh import run_afresh
from compile_magic.measure.exported import Exported, Problem
from compile_magic.measure.measurements import VariantMeasurements
from compile_magic.runtime.progress import RunStage, Update
from compile_magic.workers.channel import Channel


def _gathered(experiment: Experiment, config: Config) -> bytes | None:
    """It compiles again, from the disk cache, so that no other compile gets into the file."""
    with own_caches(), contextlib.closing(runner_for(experiment.prepared, config)) as runner:
        runner.build()
        experiment.warm_up(runner, config.warm_up_calls)
        found = torch.compiler.save_cache_artifacts()
    return found[0] if found else None


def _job(
    parcel: sending.Parcel, file: Path, channel: Channel
) -> tuple[VariantMeasurements, float] | str:
    """What was measured and the time that loading took; or why the step does not work here."""
    start_s = time.perf_counter()
    torch.compiler.load_cache_artifacts(file.read_bytes())
    import_compiler()
    loading_s = time.perf_counter() - start_s
    parcel = replace(parcel, settings=replace(parcel.settings, profile=False), in_notebook=False)
    try:
        with sending.unpacked(parcel) as (experiment, config):
            return experiment.measurements(measured(experiment, [config])).variants[0], loading_s
    except sending.CannotBeSent as error:
        return str(error)


def caches(experiment: Experiment, config: Config, folder: Path, so_far: Exported) -> Exported:
    """Leaves the file in ``folder``, as ``export``."""
    if (content := _gathered(experiment, config)) is None:
        return replace(so_far, problem=Problem.NO_CACHES)
    (folder / "export").write_bytes(content)
    experiment.prepared.guard.restore()
    try:
        parcel = sending.pack(experiment, folder, config)
    except sending.CannotBeSent as error:
        return replace(so_far, problem=Problem.CANNOT_BE_SENT, message=str(error))
    experiment.progress(Update(RunStage.LOADING_EXPORT, so_far.path))
    if isinstance(
        result := run_afresh(functools.partial(_job, parcel, folder / "export"), folder), str
    ):
        return replace(so_far, problem=Problem.CANNOT_BE_SENT, message=result)
    found, loading_s = result
    if not found.runs:
        message = found.failure.message.partition("\n")[0] if found.failure else ""
        return replace(so_far, problem=Problem.FAILS_AFRESH, message=message)
    return replace(
        so_far,
        problem=None if found.capture.cache_hits else Problem.CACHES_MISSED,
        first_answer_s=loading_s + found.compile_s + found.guess_s,
        median_s=found.guess_s,
        speedup=found.comparison and found.comparison.speedup,
        check=found.check,
    )
