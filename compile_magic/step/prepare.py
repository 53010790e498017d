"""Make a step safe to repeat: guard its state, watch one eager run, and choose its targets."""

from __future__ import annotations

import contextlib
import operator
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from compile_magic.compiler.dynamo.frames import compiled_parts, original
from compile_magic.compiler.eager_trace import Activity, EagerRun
from compile_magic.compiler.features import Unavailable
from compile_magic.errors import CompileMagicError, StepError, first_line
from compile_magic.integrations import transformers
from compile_magic.runtime import interrupts
from compile_magic.runtime.devices import CPU
from compile_magic.runtime.patching import replaced_item
from compile_magic.runtime.ranks import Ranks
from compile_magic.state import iterators
from compile_magic.state.guard import StateGuard
from compile_magic.state.reach import reachable
from compile_magic.step import targets as targeting
from compile_magic.step.added_backward import with_backward
from compile_magic.step.definition import Step
from compile_magic.step.names import names_of
from compile_magic.step.own_compiled_code import OwnCompiledCode, own_compiled_code
from compile_magic.step.refusals import refusing
from compile_magic.step.targets import Target


@dataclass(frozen=True, kw_only=True)
class PreparedStep:
    """What the baseline and every variant of a run share."""

    step: Step
    guard: StateGuard
    eager_run: EagerRun
    targets: list[Target]
    names: dict[int, str]
    device: torch.device
    """Where most of its ops run."""
    accelerators: list[torch.device]
    ranks: Ranks
    is_random: bool
    own_compiled: OwnCompiledCode | None
    changes_state: bool
    """On any rank."""
    scaler_skips: bool
    """Whether gradients overflow, so that a ``GradScaler`` skips the optimizer."""
    unavailable: list[Unavailable]
    outer_guard: StateGuard | None = None
    added_backward: bool = False

    @property
    def models(self) -> list[torch.nn.Module]:
        """The modules behind the targets."""
        owners = (getattr(target.callee, "__self__", target.callee) for target in self.targets)
        return [owner for owner in owners if isinstance(owner, torch.nn.Module)]

    @property
    def layers_in_training(self) -> list[str]:
        """The kinds of layer that did what they do only in training."""
        modules = [m for m in self.guard.objects if isinstance(m, torch.nn.Module) and m.training]
        means = (getattr(module, "running_mean", None) for module in modules)
        counted = any(mean is not None and self.guard.changes(mean) for mean in means)
        drops = self.is_random and any("Dropout" in type(module).__name__ for module in modules)
        return ["batch-norm"] * counted + ["dropout"] * drops

    def copies_bytes(self) -> int:
        """The device memory that the guards' copies take."""
        guards = filter(None, (self.guard, self.outer_guard))
        return sum(guard.device_bytes(self.device) for guard in guards)

    @property
    def kind(self) -> Literal["inference", "training", "generation"]:
        if self.eager_run.whole.has_backward:
            return "training"
        return "inference" if self.eager_run.whole.generator is None else "generation"


def _looked_up_late(callee: Callable[..., Any]) -> Callable[..., Any]:
    """Tokens are counted, and optimizers timed, by replacing these methods on their owners."""
    if not isinstance(callee, types.MethodType) or callee.__name__ not in ("generate", "step"):
        return callee
    own, name = getattr(callee.__self__, "__dict__", {}), callee.__name__
    if name in own:  # the user's own replacement, which they chose to go around
        return callee
    return lambda *args, **kwargs: own.get(name, callee)(*args, **kwargs)


def _watch(
    step: Step, guard: StateGuard, unavailable: list[Unavailable]
) -> tuple[EagerRun, list[Activity], Any]:
    """What one eager run did, in all and in each call, and the step's result."""
    eager_run, activities = EagerRun(guard.save_before_write), [Activity() for _ in step.calls]
    callees = [original(call.callee) for call in step.calls]
    watched = step.bind(list(map(eager_run.watching, callees, activities)))
    with step.modes.applied(), torch.compiler.set_stance("force_eager"):
        try:
            result = interrupts.allowed(lambda: eager_run.run(watched))
        except (CompileMagicError, torch.OutOfMemoryError):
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


def _watch_with_room(
    step: Step, guards: list[StateGuard], unavailable: list[Unavailable]
) -> tuple[EagerRun, list[Activity], Any]:
    """If our copies are what leaves the step no room, move them to the host and try again."""
    try:
        return _watch(step, guards[-1], unavailable)
    except torch.OutOfMemoryError:
        if not sum(guard.move_to_host() for guard in guards):
            raise
    guards[-1].restore()
    return _watch(step, guards[-1], unavailable)


def _scales(objects: list[Any]) -> list[float]:
    return [value.get_scale() for value in objects if isinstance(value, torch.amp.GradScaler)]


def _with_prefill(target: Target, step: Step, guard: StateGuard) -> Target:
    if target.call is not None or not transformers.can_generate(target.callee):
        return target
    run = step.bind([original(call.callee) for call in step.calls])
    with step.modes.applied(), torch.compiler.set_stance("force_eager"):
        static = transformers.makes_static_cache(target.callee, lambda: interrupts.allowed(run))
    guard.restore()
    return replace(target, eager_prefill=static)


@contextlib.contextmanager
def prepare(step: Step, *, train: bool, ranks: Ranks) -> Iterator[PreparedStep]:
    """Whatever is done with it, the user's state is put back when the block ends."""
    unavailable: list[Unavailable] = []
    bind = step.bind
    step = replace(step, bind=lambda callees: bind(list(map(_looked_up_late, callees))))
    with contextlib.ExitStack() as stack:
        objects = reachable([*step.inputs, *step.state])
        stack.enter_context(refusing(step, objects))
        parts = [*compiled_parts(objects), *transformers.automatic_compiles(objects)]
        for part in parts:
            stack.enter_context(replaced_item(part.table, part.name, part.plain))
        stack.enter_context(iterators.protected(objects))
        outer, added = None, False
        if train or not step.has_run:
            # One call first, so that lazy modules and optimizer state are not made in each repeat.
            outer = stack.enter_context(StateGuard(step.inputs, step.state))
            first, _, result = _watch_with_room(step, [outer], unavailable)
            outer.learn()
            outer.reset_inputs()
            if train and not first.whole.has_backward:
                step, added = with_backward(step, result), True
                outer.drop_gradients()
            del result

        guard = stack.enter_context(StateGuard(step.inputs, step.state))
        scales = _scales(guard.objects)
        try:
            eager_run, activities = _watch_with_room(
                step, [*filter(None, [outer]), guard], unavailable
            )[:2]
        except (CompileMagicError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise StepError(
                f"The step ran once, but fails when it is repeated ({first_line(error)}). "
                f"Pass in what it uses up or changes as an argument. The step: {step.code}"
            ) from error
        scaler_skips = any(map(operator.lt, _scales(guard.objects), scales))
        is_random = guard.drew_random_numbers()
        guard.learn()
        guard.reset()

        names = names_of(step, guard.objects)
        targets = targeting.choose(step, activities, names)
        if not targets or not eager_run.whole.ops:
            raise StepError(
                f"{step.code} does no tensor work, so there is nothing to compile. Try:\n\n"
                "    %%compile_bench\n    x = torch.randn(1000)\n    torch.sin(x) + torch.cos(x)"
            )
        if eager_run.whole.generator is not None:
            targets = [_with_prefill(target, step, guard) for target in targets]
        accelerators = {d: n for d, n in eager_run.devices.items() if d.type not in ("cpu", "meta")}
        guard.expect_any_write()
        yield PreparedStep(
            step=step,
            guard=guard,
            eager_run=eager_run,
            targets=targets,
            names=names,
            device=max(accelerators, key=accelerators.__getitem__, default=CPU),
            accelerators=list(accelerators),
            ranks=ranks,
            is_random=is_random,
            own_compiled=own_compiled_code(step, objects, parts, eager_run, targets),
            changes_state=ranks.any(guard.step_changes_state),
            scaler_skips=scaler_skips,
            unavailable=unavailable,
            outer_guard=outer,
            added_backward=added,
        )
