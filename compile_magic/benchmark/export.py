"""``--export``: write the result, and replace an older file only once it has been tried afresh."""

from __future__ import annotations

import contextlib
import tempfile
import traceback
from dataclasses import replace
from pathlib import Path

import cloudpickle
import torch

from compile_magic.benchmark.experiment import Experiment, LiveVariant
from compile_magic.benchmark.package import package
from compile_magic.compiler.captured import Position
from compile_magic.compiler.inductor.export import depends_on_data, own_caches
from compile_magic.compiler.inductor.recovery import surviving_interrupts
from compile_magic.errors import RankError, first_line
from compile_magic.measure.compiles import CompileTooLong
from compile_magic.measure.exported import Exported, Hitch
from compile_magic.report.files import writable
from compile_magic.runtime.deadline import deadline
from compile_magic.runtime.files import write_whole
from compile_magic.runtime.progress import Doing, Update
from compile_magic.runtime.user_code import OUR_FOLDER, is_users, library_root
from compile_magic.settings import Settings
from compile_magic.workers.fresh import FailedAfresh, run_afresh


def _gather_caches(experiment: Experiment, variant: LiveVariant) -> bytes | None:
    """It compiles again, from the disk cache, so that no other compile gets into the file."""
    with own_caches(), contextlib.closing(variant.runner.afresh({})) as runner:
        runner.build()
        experiment.warm_up(runner, cuda_graphs=variant.measured.wants_cuda_graphs)
        found = torch.compiler.save_cache_artifacts()
    return found[0] if found else None


def _send_step(experiment: Experiment, variant: LiveVariant, folder: Path) -> None:
    """With its classes and functions by value, since a notebook's cannot be imported."""
    step, own = experiment.prepared.step, experiment.settings
    held = set(map(id, experiment.prepared.guard.objects))
    names = {name: value for name, value in step.names.items() if id(value) in held}
    settings = Settings(
        rtol=own.rtol,
        atol=own.atol,
        tune=own.tune,
        max_error=own.max_error,
        time=own.time,
        repeat=own.repeat,
        random_check=own.random_check,
        profile=False,
    )
    sent = replace(step, names=names, own_compiles=None, own_run=None, narrowed=None)
    job = sent, settings, variant.runner.config
    torch.save(job, folder / "job.pt", pickle_module=cloudpickle, pickle_protocol=5)


def _caches(
    experiment: Experiment, variant: LiveVariant, folder: Path, so_far: Exported
) -> Exported:
    """Leaves the file in ``folder``, as ``export``."""
    if (content := _gather_caches(experiment, variant)) is None:
        return replace(so_far, hitch=Hitch.NO_CACHES)
    (folder / "export").write_bytes(content)
    try:
        _send_step(experiment, variant, folder)
    except Exception as error:
        return replace(so_far, hitch=Hitch.CANNOT_BE_SENT, message=first_line(error))
    experiment.progress(Update(Doing.LOADING_EXPORT, so_far.path))
    try:
        run_afresh("compile_magic.benchmark.try_caches", folder)
    except FailedAfresh as error:  # in making the step again; a failed compile is a result
        return replace(so_far, hitch=Hitch.CANNOT_BE_SENT, message=str(error))
    found, loading_s = torch.load(folder / "result.pt", weights_only=False)
    if not found.runs:
        raise FailedAfresh(found.failure.message.partition("\n")[0] if found.failure else "")
    return replace(
        so_far,
        hitch=None if found.capture.cache_hits else Hitch.CACHES_MISSED,
        first_answer_s=loading_s + found.compile_s + found.guess_s,
        median_s=found.guess_s,
        speedup=found.comparison and found.comparison.speedup,
        check=found.check,
    )


def _line_of(error: BaseException) -> Position | None:
    """The innermost of the user's, or else of a library's that is not torch."""
    frames = traceback.extract_tb(error.__traceback__)
    torchs = str(Path(torch.__file__).parent)
    own = [frame for frame in frames if is_users(frame.filename) and frame.filename != "<forward>"]
    ours = [frame for frame in frames if frame.filename.startswith(OUR_FOLDER)]
    inside = frames[frames.index(ours[-1]) + 1 :] if ours else frames
    others = [f for f in inside if library_root(f.filename) and not f.filename.startswith(torchs)]
    found = [frame for frame in own if frame in inside] or others
    return (found[-1].filename, found[-1].lineno or 1) if found else None


def export(experiment: Experiment, variant: LiveVariant, path: str) -> Exported:
    """Whatever goes wrong, the benchmark's own result is not lost."""
    result = Exported(path=path)
    if not variant.measured.is_correct:
        return replace(result, hitch=Hitch.NO_RIGHT_VARIANT)
    experiment.progress(Update(Doing.EXPORTING, path))
    try:
        with (
            tempfile.TemporaryDirectory(prefix="compile-magic-export-") as name,
            surviving_interrupts([]),
        ):
            folder = Path(name)
            with deadline(experiment.settings.compile_timeout, CompileTooLong):
                write = package if result.is_package else _caches
                result = write(experiment, variant, folder, result)
            if result.check is not None and result.check.passed is False:
                return replace(result, hitch=Hitch.WRONG_AFRESH)
            if result.hitch in (None, Hitch.CANNOT_BE_SENT, Hitch.CACHES_MISSED):
                write_whole(writable(path), content := (folder / "export").read_bytes())
                return replace(result, size_bytes=len(content))
            return result
    except RankError:
        raise
    except FailedAfresh as error:
        return replace(result, hitch=Hitch.FAILS_AFRESH, message=str(error))
    except Exception as error:
        hitch = Hitch.DEPENDS_ON_DATA if depends_on_data(error) else Hitch.FAILED
        return replace(result, hitch=hitch, message=first_line(error), position=_line_of(error))
    except CompileTooLong:
        return replace(result, hitch=Hitch.TOO_LONG)
    except KeyboardInterrupt:
        return replace(result, hitch=Hitch.INTERRUPTED)
    finally:
        experiment.prepared.guard.restore()
