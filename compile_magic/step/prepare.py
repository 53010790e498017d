"""Make a step safe to repeat: guard its state, watch one eager run, and choose its targets."""

from __future__ import annotations

import contextlib
import operator
import time
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from compile_magic.barrier.attempt import Barrier
from compile_magic.barrier.standing import standing
from compile_magic.compiler import hooks
from compile_magic.compiler.dynamo.frames import compiled_parts, original
from compile_magic.compiler.dynamo.switches import eagerly
from compile_magic.compiler.eager_trace import EagerRun
from compile_magic.compiler.features import Unavailable
from compile_magic.errors import EffectError, RankError, StepError, first_line
from compile_magic.integrations import fsdp, transformers
from compile_magic.runtime import interrupts
from compile_magic.runtime.asked import Asked
from compile_magic.runtime.devices import CPU
from compile_magic.runtime.patching import replaced_item
from compile_magic.runtime.ranks import Ranks
from compile_magic.state import iterators
from compile_magic.state.differences import Difference
from compile_magic.state.guard import StateGuard
from compile_magic.state.reach import is_array, reachable
from compile_magic.step import targets as targeting
from compile_magic.step.added_backward import with_backward
from compile_magic.step.definition import Step
from compile_magic.step.names import names_of
from compile_magic.step.own_compiled_code import OwnCompiledCode, own_compiled_code
from compile_magic.step.priming import call_others_once
from compile_magic.step.refusals import refusing
from compile_magic.step.safety import Safety, audited
from compile_magic.step.targets import Target
from compile_magic.step.watch import watch_repeat, watch_with_room


@dataclass(frozen=True)
class LongLoop:
    """A step that calls its model many times in the same way."""

    turns: int
    profiled: int
    """How many of them a profile covers."""
    eager_s: float
    """How long the eager step took while its turns were counted."""


@dataclass(frozen=True, kw_only=True)
class PreparedStep:
    """What the baseline and every variant of a run share."""

    step: Step
    guard: StateGuard
    safety: Safety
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
    """Whether the step changes its own state, on any rank."""
    scaler_skips: bool
    """Whether gradients overflow, so that a ``GradScaler`` skips the optimizer."""
    unavailable: list[Unavailable]
    outer_guard: StateGuard | None = None
    added_backward: bool = False
    watched_s: float = 0.0
    """What the watched run took, or 0 if watching was much of that."""
    shares_state: bool = False
    """Whether the step shares state with another of the user's threads."""
    long_loop: LongLoop | None = None

    @property
    def models(self) -> list[torch.nn.Module]:
        """The modules behind the targets."""
        owners = (getattr(target.callee, "__self__", target.callee) for target in self.targets)
        return [owner for owner in owners if isinstance(owner, torch.nn.Module)]

    @property
    def has_static_cache(self) -> bool:
        return any(target.eager_prefill for target in self.targets)

    @property
    def eps(self) -> float:
        """The machine epsilon of the coarsest dtype in the step."""
        dtypes = self.eager_run.float_dtypes or {torch.float32}
        return max(torch.finfo(dtype).eps for dtype in dtypes)

    @property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        return [value for value in self.guard.objects if isinstance(value, torch.optim.Optimizer)]

    @property
    def sharded(self) -> list[torch.nn.Module]:
        return fsdp.innermost(target.callee for target in self.targets if target.is_sharded)

    @property
    def compiled_targets(self) -> list[Target]:
        """The targets, with FSDP's innermost modules in place of what holds them."""
        parts = [Target(self.names[id(part)], part) for part in self.sharded]
        return [target for target in self.targets if not target.is_sharded] + parts

    @property
    def layers_in_training(self) -> list[str]:
        """The kinds of layer that did what they do only in training."""
        modules = [m for m in self.guard.objects if isinstance(m, torch.nn.Module) and m.training]
        means = (getattr(module, "running_mean", None) for module in modules)
        counted = any(mean is not None and self.guard.changes(mean) for mean in means)
        drops = self.is_random and any(
            "Dropout" in type(m).__name__ and getattr(m, "p", 1) for m in modules
        )
        return (["batch-norm"] if counted else []) + (["dropout"] if drops else [])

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
    """Look ``generate`` or ``step`` up at each call: we swap them to count tokens and to time."""
    if not isinstance(callee, types.MethodType) or callee.__name__ not in ("generate", "step"):
        return callee
    own, name = getattr(callee.__self__, "__dict__", {}), callee.__name__
    if name in own:  # the user's own replacement, which they chose to go around
        return callee
    return lambda *args, **kwargs: own.get(name, callee)(*args, **kwargs)


def _looking_up_late(form: Any) -> Any:
    """A step, and each of its other forms, with a ``bind`` that looks such methods up late."""
    bind, names = form.bind, ("with_loss", "in_a_graph")
    others = {name: _looking_up_late(own) for name in names if (own := getattr(form, name, None))}
    return replace(form, bind=lambda callees: bind(list(map(_looked_up_late, callees))), **others)


def _scales(objects: list[Any]) -> list[float]:
    return [value.get_scale() for value in objects if isinstance(value, torch.amp.GradScaler)]


def _is_only_called(target: Target, eager_run: EagerRun) -> bool:
    """Whether a module is only called and has no hooks, so its call is the same as ``forward``."""
    is_called = target.call is None and id(target.callee) not in eager_run.forwards_called
    return (
        is_called
        and isinstance(target.callee, torch.nn.Module)
        and not hooks.has_any(target.callee)
    )


def _with_prefill(target: Target, step: Step, guard: StateGuard) -> Target:
    if target.call is not None or not transformers.can_generate(target.callee):
        return target
    run = step.bind([original(call.callee) for call in step.calls])
    with step.modes.applied(), eagerly():
        static = transformers.makes_static_cache(target.callee, lambda: interrupts.allowed(run))
    guard.restore()
    return replace(target, eager_prefill=static)


@contextlib.contextmanager
def prepare(
    step: Step, differences: list[Difference], *, train: bool, ranks: Ranks
) -> Iterator[PreparedStep]:
    """Prepare a step for a block. Then the user's state is put back, or added to ``differences``.

    A step that cannot go on without one of its effects is narrowed to its model's call.
    """
    with standing(step.own_run) as barrier, contextlib.ExitStack() as stack:

        def prepared(step: Step) -> PreparedStep:
            with_train = train or step.needs_backward
            return stack.enter_context(_prepared(step, barrier, differences, with_train, ranks))

        try:
            if step.unplaced_write is not None:
                raise EffectError(step.unplaced_write)
            ready = prepared(step)
        except EffectError as error:
            if step.narrowed is None or ranks.size > 1:
                raise
            barrier.met.clear()
            ready = prepared(replace(step.narrowed, narrowed_for=error.position))
        if ready.step.precision and ready.kind == "training":
            # Within one autocast block, its cached casts would hide every update of the weights.
            modes = ready.step.modes.changed(autocast_cache=False)
            ready = replace(ready, step=replace(ready.step, modes=modes))
        yield ready


@contextlib.contextmanager
def _blaming_effects(barrier: Barrier) -> Iterator[None]:
    """Blame a first repeat's failure on the last effect that was left out of it, if any was."""
    try:
        yield
    except EffectError:
        raise
    except Exception as error:
        if not barrier.met or isinstance(error, torch.OutOfMemoryError | RankError):
            raise
        cause = f"left out, it leads to {first_line(error.__cause__ or error)}"
        raise EffectError(barrier.left_out[-1].position, cause) from error


@contextlib.contextmanager
def _prepared(
    step: Step, barrier: Barrier, differences: list[Difference], train: bool, ranks: Ranks
) -> Iterator[PreparedStep]:
    unavailable: list[Unavailable] = []
    others = (original(other.callee) for other in step.others)
    step = replace(
        _looking_up_late(step),
        state=[*step.state, *others, *hooks.of_all_modules_and_optimizers()],
    )
    with contextlib.ExitStack() as stack:
        objects = reachable([*step.inputs, *step.state])
        stack.enter_context(fsdp.sharded(objects))
        safety = stack.enter_context(audited(step, barrier, differences))
        stack.enter_context(refusing(step, objects))
        parts = [*compiled_parts(objects), *transformers.automatic_compiles(objects)]
        for part in parts:
            stack.enter_context(replaced_item(part.table, part.name, part.plain))
        stack.enter_context(iterators.protected(step.roots, step.taken))
        shares_state = safety.settle_threads(ranks)
        outer, added, roots = None, False, len(step.state)
        if train or not step.has_run or step.others:
            outer = stack.enter_context(safety.guarded(step))
        if outer is not None and step.others:
            with safety.new_path():
                call_others_once(step, outer)
        if outer is not None and (train or not step.has_run):
            # One call first, so that lazy modules and optimizer state are not made in each repeat.
            with safety.new_path(), _blaming_effects(barrier):
                first, _, result = watch_with_room(step, [outer], unavailable)
            safety.audit.after_a_step()
            outer.learn()
            outer.reset_inputs()
            if train and not first.whole.has_backward:
                step, added = with_backward(step, result), True
                outer.drop_gradients()
            del result

        while True:
            guard = stack.enter_context(safety.guarded(step))
            scales, start = _scales(guard.objects), time.perf_counter()
            with safety.new_path(), _blaming_effects(barrier):
                guards = [*filter(None, [outer]), guard]
                eager_run, activities = watch_repeat(step, guards, unavailable)
            known = set(map(id, guard.objects))
            unseen = [module for module in eager_run.whole.outermost if id(module) not in known]
            if not unseen or len(step.state) > roots:  # it may build a module on each call
                break
            safety.audit.after_a_step()
            guard.restore()
            step = replace(step, state=[*step.state, *unseen])
        watched_s = time.perf_counter() - start
        safety.audit.after_a_step()
        eager_run.has_collective |= any(map(fsdp.is_wrapped, objects))
        scaler_skips = any(map(operator.lt, _scales(guard.objects), scales))
        is_random = guard.drew_random_numbers()
        guard.learn()
        guard.reset()

        names = names_of(step, guard.objects)
        targets = targeting.choose(step, activities, names)
        if not targets and any(map(is_array, objects)):  # Dynamo compiles NumPy code too
            targets = targeting.whole_calls(step)
        if not targets and barrier.met and step.narrowed is not None:
            raise EffectError(barrier.left_out[-1].position)
        if not targets:
            raise StepError(
                f"{step.code} does no tensor work, so there is nothing to compile. Try:\n\n"
                + Asked.example("x = torch.randn(1000)\ntorch.sin(x) + torch.cos(x)")
            )
        targets = [replace(t, is_called=_is_only_called(t, eager_run)) for t in targets]
        if eager_run.whole.generator is not None:
            targets = [_with_prefill(target, step, guard) for target in targets]
        accelerators = {d: n for d, n in eager_run.devices.items() if d.type not in ("cpu", "meta")}
        yield PreparedStep(
            step=step,
            guard=guard,
            safety=safety,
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
            watched_s=watched_s if eager_run.own_s < watched_s / 10 else 0.0,
            shares_state=shares_state,
        )
