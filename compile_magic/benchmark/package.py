"""``--export PATH.pt2``: build a package of the target, and check what a fresh process gets."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import numbers
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch

from compile_magic.accuracy.call import Call
from compile_magic.accuracy.stages import Judge
from compile_magic.accuracy.values import Tolerance
from compile_magic.backends.config import Config
from compile_magic.backends.protocol import Runner
from compile_magic.backends.uncompiled import Uncompiled
from compile_magic.benchmark.experiment import Experiment, LiveVariant
from compile_magic.compiler import capture
from compile_magic.compiler.captured import Capture
from compile_magic.compiler.inductor.export import write_package
from compile_magic.measure.checked import Check, Draws, Judgement
from compile_magic.measure.exported import Exported, Hitch
from compile_magic.runtime import interrupts
from compile_magic.runtime.progress import Doing, Update
from compile_magic.step.targets import Target
from compile_magic.workers.fresh import run_afresh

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


def _build(experiment: Experiment, config: Config, folder: Path, *, dynamic: bool) -> bool:
    """Says whether the package returns a plainer container than the target."""
    prepared, kinds = experiment.prepared, list[bool]()

    def build(target: Target, own: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
        def function(*args: Any, **kwargs: Any) -> Any:
            result = own(*args, **kwargs)
            kinds.append(type(made := plain(result)) is not type(result))
            return made

        modules = prepared.models or list(prepared.eager_run.whole.outermost)
        path, modes = str(folder / "package.pt2"), runner.prepared.step.modes.values
        # The weights' own mode: quantized ones cannot be traced in inference mode, nor ones that
        # were made in it outside.
        is_inference = any(w.is_inference() for module in modules for w in module.parameters())
        with (
            capture.into(Capture()),
            torch.compiler.set_stance("default"),
            torch.inference_mode(is_inference),
            torch.no_grad(),
        ):
            write_package(
                function,
                modules,
                (args, kwargs),
                path,
                config.all_options,
                dynamic=dynamic,
            )
        job = {name: modes[name] for name in ("threads", "matmul_precision")}
        job |= {
            "path": path,
            "inputs": (args, kwargs),
            "on_accelerator": bool(prepared.accelerators),
        }
        torch.save(job, folder / "job.pt")

    with contextlib.closing(Uncompiled(prepared, config.uncompiled())) as runner:
        runner.build()
        _at_first_call(runner, build)
    return any(kinds)


def _checked(experiment: Experiment, config: Config, outputs: Any) -> Check:
    """Against the cell as typed, by the stages that judge any call."""
    prepared, settings = experiment.prepared, experiment.settings
    excused = (settings.max_error or 0.0) * config.rewrites.is_lossy
    judge = Judge(
        Tolerance(settings.rtol, settings.atol, excused),
        prepared.ranks,
        prepared.eps,
        experiment.progress,
        tests_draws=False,
    )

    def check(target: Target, own: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Check:
        call = Call(prepared, target, "output", args, kwargs)
        eager = functools.partial(call.again, lambda *args, **kwargs: plain(own(*args, **kwargs)))
        loaded = functools.partial(call.again, lambda *args, **kwargs: outputs)
        with interrupts.held(), call.rewound():
            values = judge.of_call(call, loaded, eager, loaded(), eager())
        draws = Draws.SKIPPED if judge.draws is Draws.SKIPPED else Draws.NONE
        return Check(values=[v for v in values if v.result not in _OF_MEMORY], draws=draws)

    return _at_first_call(experiment.eager.runner, check)


def package(
    experiment: Experiment, variant: LiveVariant, folder: Path, so_far: Exported
) -> Exported:
    """Leaves the file in ``folder``, as ``export``."""
    prepared = experiment.prepared
    if prepared.kind != "inference" or len(prepared.targets) > 1 or prepared.sharded:
        return replace(so_far, hitch=Hitch.NOT_ONE_CALL)
    if any(map(prepared.guard.changes, prepared.guard.tensors)):
        return replace(so_far, hitch=Hitch.CHANGES_STATE)
    config, check = variant.runner.config, variant.measured.check
    varies = check is not None and len(check.shapes) > 1
    dynamic = varies if config.dynamic is None else config.dynamic
    is_plainer = _build(experiment, config, folder, dynamic=dynamic)
    experiment.progress(Update(Doing.LOADING_EXPORT, so_far.path))
    run_afresh("compile_magic.workers.try_package", folder)
    outputs, first_answer_s, median_s = torch.load(folder / "result.pt", weights_only=False)
    (folder / "package.pt2").rename(folder / "export")
    return replace(
        so_far,
        is_plainer=is_plainer,
        is_dynamic=dynamic,
        first_answer_s=first_answer_s,
        median_s=median_s,
        check=_checked(experiment, config, outputs),
    )
