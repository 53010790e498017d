"""Run a step once, eagerly and watched, to learn what it does."""

from __future__ import annotations

from typing import Any

import torch

from compile_magic.compiler.dynamo.frames import original
from compile_magic.compiler.dynamo.switches import eagerly
from compile_magic.compiler.eager_trace import Activity, EagerRun
from compile_magic.compiler.features import Unavailable
from compile_magic.compiler.indexes import BadIndex
from compile_magic.errors import CompileMagicError, StepError, first_line
from compile_magic.runtime import interrupts
from compile_magic.state.guard import StateGuard
from compile_magic.step.definition import Step


def _watch(
    step: Step, guard: StateGuard, unavailable: list[Unavailable]
) -> tuple[EagerRun, list[Activity], Any]:
    """What one eager run did, in all and in each call, and the step's result."""
    eager_run = EagerRun(guard.save_before_write, may_stop=guard.has_all_copies)
    activities = [Activity() for _ in step.calls]
    callees = [original(call.callee) for call in step.calls]
    watched = step.bind(list(map(eager_run.watching, callees, activities)))
    with step.modes.applied(), eagerly():
        try:
            result = interrupts.allowed(lambda: eager_run.run(watched))
        except (CompileMagicError, torch.OutOfMemoryError, BadIndex):
            raise
        except Exception as error:
            # Either the step fails by itself, as it now will again, or it cannot be watched.
            guard.restore()
            guard.save_everything()
            result = interrupts.allowed(step.bind(callees))
            unavailable.append(Unavailable("A look inside the eager step", first_line(error)))
            eager_run.devices.update({tensor.device: 1 for tensor in guard.tensors})
            for activity in (eager_run.whole, *activities):
                activity.ops += 1
    return eager_run, activities, result


def watch_with_room(
    step: Step, guards: list[StateGuard], unavailable: list[Unavailable]
) -> tuple[EagerRun, list[Activity], Any]:
    """Watch one run. If our copies leave it no room, move them to the host and try again."""
    try:
        return _watch(step, guards[-1], unavailable)
    except torch.OutOfMemoryError:
        if not sum(guard.move_to_host() for guard in guards):
            raise
    guards[-1].restore()
    return _watch(step, guards[-1], unavailable)


def watch_repeat(
    step: Step, guards: list[StateGuard], unavailable: list[Unavailable]
) -> tuple[EagerRun, list[Activity]]:
    try:
        return watch_with_room(step, guards, unavailable)[:2]
    except (CompileMagicError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise StepError(
            f"The step ran once, but fails when it is repeated ({first_line(error)}). "
            f"Pass in what it uses up or changes as an argument. The step: {step.code}"
        ) from error
