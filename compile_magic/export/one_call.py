"""What a package and an ONNX file share: each holds one call, and is checked on it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch

from compile_magic.accuracy.call import CheckedCall
from compile_magic.accuracy.stages import Judge
from compile_magic.accuracy.values import Tolerance
from compile_magic.backends.protocol import Runner
from compile_magic.benchmark.experiment import Experiment
from compile_magic.compiler import capture
from compile_magic.compiler.captured import Capture
from compile_magic.measure.checked import Check, Draws, Judgement
from compile_magic.measure.exported import Problem
from compile_magic.runtime import interrupts
from compile_magic.step.prepare import PreparedStep
from compile_magic.step.targets import Target

T = TypeVar("T")
Work = Callable[[Target, Callable[..., Any], tuple[Any, ...], dict[str, Any]], T]
_OF_MEMORY = (Judgement.ALIASES, Judgement.NO_LONGER_ALIASES)
"""These say nothing of outputs that came through a file."""


class Reached(BaseException):
    """Ends the step. Not an Exception, so that the user's code cannot swallow it."""


def at_first_call(runner: Runner, work: Work[T]) -> T:
    """Do some work in place of the target's first call, with gradients off."""

    def wrap(target: Target, own: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(own, updated=())
        def reached(*args: Any, **kwargs: Any) -> Any:
            with runner.unwrapped(), torch.no_grad():
                raise Reached(work(target, own, args, kwargs))

        return reached

    try:
        with runner.active(wrap) as run:
            runner.prepared.guard.reset()
            interrupts.allowed(run)
    except Reached as reached:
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


def with_plain_mappings(value: Any) -> Any:
    """A copy of some arguments with a dict for each mapping, such as a tokenizer's result."""
    if isinstance(value, Mapping):
        return {key: with_plain_mappings(item) for key, item in value.items()}
    return type(value)(map(with_plain_mappings, value)) if type(value) in (list, tuple) else value


def obstacle(prepared: PreparedStep) -> Problem | None:
    """Why the step is more than one call that leaves its state alone, if it is."""
    if prepared.kind != "inference" or len(prepared.targets) > 1 or prepared.sharded:
        return Problem.NOT_ONE_CALL
    changes_state = any(map(prepared.guard.changes, prepared.guard.tensors))
    return Problem.CHANGES_STATE if changes_state else None


def modules_of(prepared: PreparedStep) -> list[torch.nn.Module]:
    """The modules that hold the target's weights."""
    return prepared.models or list(prepared.eager_run.whole.outermost)


@contextlib.contextmanager
def tracing(modules: Sequence[torch.nn.Module]) -> Iterator[None]:
    """The modes in which ``torch.export`` can trace these modules."""
    # The weights' own mode: quantized ones cannot be traced in inference mode, nor ones that were
    # made in it outside.
    is_inference = any(w.is_inference() for module in modules for w in module.parameters())
    with (
        capture.into(Capture()),
        torch.compiler.set_stance("default"),
        torch.inference_mode(is_inference),
        torch.no_grad(),
    ):
        yield


def checked(experiment: Experiment, outputs: Any, *, is_lossy: bool) -> Check:
    """Judge the outputs of an export against the cell as typed, as any call is judged."""
    prepared, settings = experiment.prepared, experiment.settings
    excused = (settings.max_error or 0.0) if is_lossy else 0.0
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

    return at_first_call(experiment.eager.runner, check)
