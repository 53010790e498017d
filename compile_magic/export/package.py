"""``--export PATH.pt2``: build a package of the target, and check what a fresh process gets."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import numbers
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import torch

from compile_magic.accuracy.call import CheckedCall
from compile_magic.accuracy.stages import Judge
from compile_magic.accuracy.values import Tolerance
from compile_magic.backends.coded import Coded
from compile_magic.backends.config import Config
from compile_magic.backends.protocol import Runner
from compile_magic.benchmark.experiment import Experiment
from compile_magic.compiler import capture
from compile_magic.compiler.captured import Capture
from compile_magic.compiler.inductor.export import write_package
from compile_magic.explain.places import without_home
from compile_magic.export.afresh import run_afresh, try_package
from compile_magic.export.loading import kinds_of, loading_lines
from compile_magic.fast.installing import Stage, is_from_fast
from compile_magic.measure.checked import Check, Draws, Judgement
from compile_magic.measure.exported import Exported, Problem
from compile_magic.runtime import interrupts
from compile_magic.runtime.progress import RunStage, Update
from compile_magic.state.modes import Modes
from compile_magic.step.targets import Target

T = TypeVar("T")
Work = Callable[[Target, Callable[..., Any], tuple[Any, ...], dict[str, Any]], T]
_OF_MEMORY = (Judgement.ALIASES, Judgement.NO_LONGER_ALIASES)
"""These say nothing of outputs that came through a file."""


class _Reached(BaseException):
    """Ends the step. Not an Exception, so that the user's code cannot swallow it."""


def _at_first_call(runner: Runner, work: Work[T]) -> T:
    """Do some work in place of the target's first call, with gradients off."""

    def wrap(target: Target, own: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(own, updated=())
        def reached(*args: Any, **kwargs: Any) -> Any:
            with runner.unwrapped(), torch.no_grad():
                raise _Reached(work(target, own, args, kwargs))

        return reached

    try:
        with runner.active(wrap) as run:
            runner.prepared.guard.reset()
            interrupts.allowed(run)
    except _Reached as reached:
        return reached.args[0]  # type: ignore[no-any-return]
    finally:
        runner.prepared.guard.restore()
    raise RuntimeError("The step did not call its target.")


def plain(value: Any) -> Any:
    """In containers that load without their library. Other objects, such as a cache, are None."""
    if isinstance(value, Mapping):
        return {key: part for key, item in value.items() if (part := plain(item)) is not None}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(plain, value))
    if dataclasses.is_dataclass(value):
        return plain(
            {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        )
    is_plain = isinstance(value, torch.Tensor | numbers.Real | torch.SymInt)
    return value if is_plain else None


def _build(
    experiment: Experiment, config: Config, folder: Path, *, dynamic: bool
) -> tuple[str, str | None, bool]:
    """Returns the condition on the sizes that it serves, the precision of its float32 products,
    and whether it gives a plainer container than the target."""
    prepared, is_plainer = experiment.prepared, list[bool]()

    def build(own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> NoReturn:
        def function(*args: Any, **kwargs: Any) -> Any:
            result = own(*args, **kwargs)
            is_plainer.append(type(made := plain(result)) is not type(result))
            return made

        modules = prepared.models or list(prepared.eager_run.whole.outermost)
        # The weights' own mode: quantized ones cannot be traced in inference mode, nor ones that
        # were made in it outside.
        is_inference = any(w.is_inference() for module in modules for w in module.parameters())
        options = {
            **config.all_options,
            "aot_inductor.metadata": {"arguments": kinds_of(args, kwargs)},
        }
        with (
            capture.into(Capture()),
            torch.compiler.set_stance("default"),
            torch.inference_mode(is_inference),
            torch.no_grad(),
        ):
            path = str(folder / "package.pt2")
            sizes = write_package(function, modules, (args, kwargs), path, options, dynamic=dynamic)
        torch.save((args, kwargs), folder / "inputs.pt")
        raise _Reached((sizes, Modes.current().values["matmul_precision"], any(is_plainer)))

    def within_its_code(target: Target, own: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Copies of the weights, and settings, are put in place around what is exported."""
        if not is_from_fast(faster := runner.installed[0]):
            build(own, *args, **kwargs)
        traced = faster.through(stage for stage in Stage if stage < Stage.LAYOUT)
        around = (stage for stage in Stage if stage >= Stage.LAYOUT)
        return faster.through(around, functools.partial(build, traced))(*args, **kwargs)

    with contextlib.closing(Coded(prepared, config.uncompiled())) as runner:
        runner.build()
        return _at_first_call(runner, within_its_code)  # type: ignore[no-any-return]


def _checked(experiment: Experiment, config: Config, outputs: Any) -> Check:
    """Against the cell as typed, by the stages that judge any call."""
    prepared, settings = experiment.prepared, experiment.settings
    excused = (settings.max_error or 0.0) if config.rewrites.is_lossy else 0.0
    judge = Judge(
        Tolerance(settings.rtol, settings.atol, excused),
        prepared.ranks,
        prepared.eps,
        experiment.progress,
        tests_draws=False,
    )

    def check(target: Target, own: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Check:
        call = CheckedCall(prepared, target, "output", args, kwargs)
        eager = functools.partial(call.again, lambda *args, **kwargs: plain(own(*args, **kwargs)))
        loaded = functools.partial(call.again, lambda *args, **kwargs: outputs)
        with interrupts.held(), call.rewound():
            values = judge.of_call(call, loaded, eager, loaded(), eager())
        draws = Draws.SKIPPED if judge.draws is Draws.SKIPPED else Draws.NONE
        return Check(values=[v for v in values if v.result not in _OF_MEMORY], draws=draws)

    return _at_first_call(experiment.eager.runner, check)


def package(experiment: Experiment, config: Config, folder: Path, so_far: Exported) -> Exported:
    """Leaves the file in ``folder``, as ``export``."""
    prepared = experiment.prepared
    if prepared.kind != "inference" or len(prepared.targets) > 1 or prepared.sharded:
        return replace(so_far, problem=Problem.NOT_ONE_CALL)
    if any(map(prepared.guard.changes, prepared.guard.tensors)):
        return replace(so_far, problem=Problem.CHANGES_STATE)
    sizes, precision, is_plainer = _build(experiment, config, folder, dynamic=so_far.is_dynamic)
    lines_for = functools.partial(
        loading_lines, sizes=sizes, precision=precision, device_index=prepared.device.index
    )
    experiment.progress(Update(RunStage.LOADING_EXPORT, so_far.path))
    lines, threads = lines_for(str(folder / "package.pt2")), prepared.step.modes.values["threads"]
    job = functools.partial(try_package, lines, folder, threads, prepared.accelerators)
    first_answer_s, median_s = run_afresh(job, folder)
    (folder / "package.pt2").rename(folder / "export")
    return replace(
        so_far,
        snippet=lines_for(without_home(so_far.path)),
        is_plainer=is_plainer,
        first_answer_s=first_answer_s,
        median_s=median_s,
        check=_checked(experiment, config, torch.load(folder / "outputs.pt", weights_only=False)),
    )
