"""Write the result, and replace an older file only once it has been tried afresh."""

from __future__ import annotations

import tempfile
import traceback
from dataclasses import replace
from pathlib import Path

import torch

from compile_magic.backends.config import Config
from compile_magic.benchmark.experiment import Experiment
from compile_magic.compiler.captured import Position
from compile_magic.compiler.inductor.export import depends_on_data
from compile_magic.compiler.inductor.recovery import surviving_interrupts
from compile_magic.errors import RankError, first_line
from compile_magic.export.caches import caches
from compile_magic.export.module import module
from compile_magic.export.onnx import onnx
from compile_magic.export.package import package
from compile_magic.measure.compiles import CompileTooLong
from compile_magic.measure.exported import Exported, Problem
from compile_magic.measure.measurements import VariantMeasurements
from compile_magic.report.files import writable
from compile_magic.runtime.deadline import deadline
from compile_magic.runtime.files import write_whole
from compile_magic.runtime.progress import RunStage, Update
from compile_magic.runtime.user_code import OUR_FOLDER, is_users, library_root
from compile_magic.workers.worker import Lost

_WRITERS = {"module": module, "package": package, "caches": caches, "onnx": onnx}


def _line_of(error: BaseException) -> Position | None:
    """The innermost of the user's, or else of a library's that is not torch."""
    frames = traceback.extract_tb(error.__traceback__)
    torchs = str(Path(torch.__file__).parent)
    own = [frame for frame in frames if is_users(frame.filename)]
    ours = [frame for frame in frames if frame.filename.startswith(OUR_FOLDER)]
    inside = frames[frames.index(ours[-1]) + 1 :] if ours else frames
    others = [f for f in inside if library_root(f.filename) and not f.filename.startswith(torchs)]
    found = [frame for frame in own if frame in inside] or others
    return (found[-1].filename, found[-1].lineno or 1) if found else None


def export(
    experiment: Experiment, config: Config, variant: VariantMeasurements, path: str
) -> Exported:
    """Whatever goes wrong, the benchmark's own result is not lost."""
    varies = variant.check is not None and len(variant.check.shapes) > 1
    result = Exported(path=path, is_dynamic=varies if config.dynamic is None else config.dynamic)
    if not variant.is_correct and result.kind != "onnx":  # which holds no compiled code
        return replace(result, problem=Problem.NO_RIGHT_VARIANT)
    experiment.progress(Update(RunStage.EXPORTING, path))
    try:
        with (
            tempfile.TemporaryDirectory(prefix="compile-magic-export-") as name,
            surviving_interrupts([]),
        ):
            folder = Path(name)
            with deadline(experiment.settings.compile_timeout, CompileTooLong):
                result = _WRITERS[result.kind](experiment, config, folder, result)
            if result.check is not None and result.check.passed is False:
                return replace(result, problem=Problem.WRONG_AFRESH)
            if result.problem in (None, Problem.CANNOT_BE_SENT, Problem.CACHES_MISSED):
                write_whole(writable(path), content := (folder / "export").read_bytes())
                return replace(result, size_bytes=len(content))
            return result
    except RankError:
        raise
    except Lost as lost:
        return replace(result, problem=Problem.FAILS_AFRESH, message=lost.last_words or lost.how)
    except Exception as error:
        problem = Problem.DEPENDS_ON_DATA if depends_on_data(error) else Problem.FAILED
        return replace(result, problem=problem, message=first_line(error), position=_line_of(error))
    except CompileTooLong:
        return replace(result, problem=Problem.TOO_LONG)
    except KeyboardInterrupt:
        return replace(result, problem=Problem.INTERRUPTED)
    finally:
        experiment.prepared.guard.restore()
