"""Find the hot loop of a program as it runs, and say when it has gone round often enough.

A training loop is the innermost loop that holds the backward pass and the optimizer. Any other
loop over a model waits its turn, since the program may only be evaluating before it trains.
"""

from __future__ import annotations

import ast
import collections
import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch

from compile_magic.cell.plain_run import PlainRun
from compile_magic.cell.watch import ModuleCall
from compile_magic.compiler.dynamo.frames import original
from compile_magic.compiler.features import Unavailable, optional
from compile_magic.compiler.sightings import sightings
from compile_magic.integrations import trainers
from compile_magic.integrations.losses import is_auxiliary
from compile_magic.loop.keeping import Caller, Kept, users_callers
from compile_magic.loop.places import Loop, Places, Scope, Stack
from compile_magic.loop.plan import Plan, Sighted, plan_of
from compile_magic.loop.watched import LEAST_PASSES, Clock, Turn, Watched, is_distributed
from compile_magic.runtime.lines import RAISED, RETURNED, line_tracer
from compile_magic.state.modes import Modes
from compile_magic.state.reach import attributes, reachable
from compile_magic.step.definition import Call
from compile_magic.step.surroundings import called_name

Chain = list[tuple[int, Loop]]
"""The loops that are running, the innermost first, each with its frame's index in the stack."""


@dataclass
class Found:
    """What there is to measure. Without ``kept``, a loop is typed in the cell, and is its step."""

    kept: Kept | None
    watched: Watched | None
    only: Call | None = None
    evaluates: bool = False


def _holds_an_optimizer(variables: dict[str, Any]) -> bool:
    values = [*variables.values(), *(attributes(variables.get("self")) or {}).values()]
    return any(issubclass(type(value), torch.optim.Optimizer) for value in values)


class Finder:
    """``on_found`` is called at most once, while the program waits between two passes."""

    def __init__(
        self,
        plain: PlainRun,
        module: str | None,
        on_found: Callable[[Found], None],
        *,
        is_script: bool,
    ) -> None:
        self._plain, self._module, self._on_found = plain, module, on_found
        self._is_script = is_script
        self._places = Places(plain.cell.filename, plain.cell.source, plain.namespace)
        self._clock, self._tracer = Clock(plain.recording_s), line_tracer(self._on_line)
        self._hooks = contextlib.ExitStack()
        self.unavailable: list[Unavailable] = []
        self._lines: dict[Scope, Sighted] = collections.defaultdict(Sighted)
        self._plans: dict[Loop, Plan | None] = {}
        self._watches: dict[Loop, Watched] = {}
        self._watch: Watched | None = None
        self._frame: FrameType | None = None
        self._outermost: tuple[FrameType, Loop] | None = None
        self._may_train = False
        self._top_lines: dict[Watched | None, int] = {}
        """The cell's line under which each loop ran; for None, that of the last call of a model."""
        self._modes: dict[int, set[bool]] = collections.defaultdict(set)
        self._only: Call | None = None
        self._lone: Kept | None = None
        self._is_over = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with optional("Finding the program's loop", self.unavailable):
            self._hooks.enter_context(sightings(self))
        try:
            yield
        finally:
            self._close()

    def _close(self) -> None:
        self._unfollow()
        self._tracer.close()
        self._hooks.close()

    def _unfollow(self) -> None:
        if self._watch is not None:
            self._watch.leave()
        for frame in filter(None, (self._frame, self._outermost and self._outermost[0])):
            self._tracer.drop(frame)
        self._watch = self._frame = self._outermost = None

    def _note(self, stack: Stack, *kinds: str) -> bool:
        """Note that the running statements lead to these things. Says whether any of it is new."""
        is_new = False
        for _, place in stack:
            for lines in (getattr(self._lines[place.scope], kind) for kind in kinds):
                if place.line not in lines:
                    is_new = True
                    lines.add(place.line)
                    for loop in place.loops:
                        self._plans.pop(loop, None)
        return is_new

    def _plan_at(self, loop: Loop, stack: Stack, index: int) -> Plan | None:
        if loop not in self._plans:
            variables = Caller.of(*stack[index]).variables
            self._plans[loop] = plan = plan_of(loop.node, self._lines[loop.scope], variables)
            if plan is not None and loop in self._watches:
                self._watches[loop].replan(plan)
        return self._plans[loop]

    def _is_wanted(self, module: torch.nn.Module, stack: Stack) -> bool:
        """Whether a call runs what ``--module`` names, in the innermost frame that can read it."""
        for caller in users_callers(stack) if self._module and not self._only else ():
            with contextlib.suppress(Exception):  # if no frame can, the cell's own reading says why
                self._only = Call(self._module or "", eval(self._module or "", caller.variables))
                break
        wanted = original(self._only.callee) if self._only else None
        if not isinstance(wanted, torch.nn.Module):
            return False
        return any(part is wanted for part in module.modules()) or module in wanted.modules()

    def called(self, module: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if self._watch is not None and self._watch.expects_work():
            self._watch.called(module, args, kwargs)
            return
        if is_auxiliary(module):
            return
        with self._clock.stopped():
            stack = self._places.stack(with_libraries=True)
            trains = module.training and torch.is_grad_enabled()
            self._modes[id(module)].add(trains)
            self._top_lines[None] = stack[-1][1].line if stack else 0
            is_new = self._note(stack, "models", *(["training_models"] if trains else []))
            if is_new and self._module and self._is_wanted(module, stack):
                self._note(stack, "wanted")
            if is_new and self._lone is None and self._is_script:
                self._keep_lone_call(stack, ModuleCall(module, args, kwargs, Modes.current(), None))
            chain = self._chain(stack)
            if not (self._goes_on(stack, chain) or (self._watch and self._watch.trains)):
                self._watch_inference(stack, chain)
            if self._watch is not None and self._watch.is_running:
                self._watch.called(module, args, kwargs)

    def took_gradients(self) -> None:
        if self._watch is not None and self._watch.trains and self._watch.expects_work():
            return
        with self._clock.stopped():
            stack = self._places.stack(with_libraries=True)
            self._note(stack, "backward")
            self._watch_training(stack, self._chain(stack))

    def loaded(self, loader: Any, iterator: Any, items: list[Any], time_s: float) -> None:
        if self._watch is not None:
            self._watch.loaded(loader, iterator, items, time_s)

    def _chain(self, stack: Stack) -> Chain:
        chain = [(index, loop) for index, (_, place) in enumerate(stack) for loop in place.loops]
        if self._module is None:
            return chain
        return [(i, loop) for i, loop in chain if self._lines[loop.scope].wanted & set(loop.lines)]

    def _keep_lone_call(self, stack: Stack, call: ModuleCall) -> None:
        """For a script whose function calls a model outside any loop."""
        callers = users_callers(stack)
        if not callers or not (place := callers[0].place).scope.is_function:
            return
        lines = self._lines[place.scope]
        is_wanted = self._module is None or place.line in lines.wanted
        if is_wanted and (plan := plan_of(place.scope.node, lines, callers[0].variables)):
            self._lone = Kept(plan, callers, call=call)
            self._lone.note_state()

    def _goes_on(self, stack: Stack, chain: Chain) -> bool:
        """Whether the watched loop is running. If it has started again, follow it again."""
        watch = self._watch
        index = next((i for i, loop in chain if watch and loop == watch.loop), None)
        if watch is None or index is None:
            return False
        self._plan_at(watch.loop, stack, index)
        if not watch.is_running or stack[index][0] is not self._frame:
            self._follow(watch, stack, chain)
        elif not self._tracer.follow(stack[index][0]):
            watch.passes.lose_pass()
        return True

    def _follow(self, watch: Watched, stack: Stack, chain: Chain) -> None:
        self._unfollow()
        at = next(at for at, (_, loop) in enumerate(chain) if loop == watch.loop)
        index, (last, outermost) = chain[at][0], chain[-1]
        watch.outer_loops = [loop for _, loop in chain[at + 1 :]]
        self._watch, self._frame = watch, stack[index][0]
        self._outermost = stack[last][0], outermost
        self._top_lines[watch] = stack[-1][1].line
        watch.enter(stack[index + 1 :])
        self._tracer.follow(self._outermost[0])
        self._tracer.follow(self._frame)

    def _start(self, stack: Stack, chain: Chain, at: int, *, trains: bool) -> None:
        index, loop = chain[at]
        watch = self._watches.get(loop)
        if watch is None or watch.trains != trains:
            if (plan := self._plan_at(loop, stack, index)) is None:
                return
            is_typed = not self._is_script and self._places.is_top(stack[index][0])
            trainer = None if loop.is_users else _trainer_in(stack[index:])
            watch = self._watches[loop] = Watched(
                loop, plan, self._clock, trains=trains, keeps=not is_typed, trainer=trainer
            )
        if not watch.is_known:
            self._follow(watch, stack, chain)

    def _watch_inference(self, stack: Stack, chain: Chain) -> None:
        for at, (index, loop) in enumerate(chain):
            plan = self._plan_at(loop, stack, index) if loop.is_users else None
            watch = self._watches.get(loop)
            is_of_one_pass = watch is not None and watch.passes.runs > 1 and not watch.passes
            if plan is None or plan.is_carried or is_of_one_pass:
                continue
            if watch is None:
                self._may_train |= self._could_train(stack)
            if not (watch and watch.trains):
                self._start(stack, chain, at, trains=False)
            return

    def _could_train(self, stack: Stack) -> bool:
        callers = users_callers(stack)
        nodes = (n for caller in callers for n in ast.walk(caller.place.scope.module))
        names = {called_name(node) for node in nodes if isinstance(node, ast.Call)}
        has_optimizer = any(_holds_an_optimizer(caller.variables) for caller in callers)
        return has_optimizer or bool(names & {"backward", "fit", "Trainer"})

    def _watch_training(self, stack: Stack, chain: Chain) -> None:
        watch, loops = self._watch, [loop for _, loop in chain]
        if watch is None or not watch.trains:
            plans = ((at, self._plan_at(loop, stack, i)) for at, (i, loop) in enumerate(chain))
            at = next((at for at, plan in plans if plan and plan.optimizes), 0)
            if chain and not _trainer_in(stack[chain[0][0] : chain[at][0]]):
                self._start(stack, chain, at, trains=True)
            elif chain:
                self._start(stack, chain, 0, trains=True)
            return
        passes = watch.passes
        if watch.loop in loops and (passes or passes.runs < 2 or watch.loop == loops[-1]):
            self._goes_on(stack, chain)
        elif len(passes) + passes.runs < LEAST_PASSES * passes.runs:
            # It is a short part of a pass, as a critic's updates are before the generator's.
            if shared := [at for at, loop in enumerate(loops) if loop in watch.outer_loops]:
                del self._watches[watch.loop]
                self._start(stack, chain, shared[0], trains=True)

    def _on_line(self, frame: FrameType, line: int) -> None:
        if (watch := self._watch) is None or self._outermost is None:
            return
        turn = watch.at(frame, line) if frame is self._frame else None
        if turn is None and frame is self._frame and watch.is_running:
            return
        if turn is Turn.NEXT_PASS:
            if (
                watch.kept
                and self._is_script
                and self._places.is_top(frame)
                and self._counts(watch)
            ):
                if watch.trains or not self._may_train:
                    self._plain.stop_recording()
            if watch.is_known:
                self._conclude(watch, is_due=watch.trains or self._is_last(watch))
            return
        outer_frame, outermost = self._outermost
        is_failing = line == RAISED or sys.exc_info()[0] is not None
        has_ended = frame is outer_frame and line not in outermost.lines
        if has_ended or (turn is Turn.LEFT and is_distributed() and watch.kept):
            self._conclude(watch, is_due=watch.trains and not is_failing)
        elif frame is not outer_frame and (turn is Turn.LEFT or line in (RETURNED, RAISED)):
            self._tracer.drop(frame)
            self._frame = None

    def _is_last(self, watch: Watched) -> bool:
        """Whether nothing that matters more can follow an inference loop."""
        last = self._plain.cell.tree.body[-1].lineno
        is_at_the_end = self._is_script or self._top_lines[watch] >= last
        return is_at_the_end and not self._may_train

    def _counts(self, watch: Watched) -> bool:
        """Whether it is the program's work, and no detail of a step that is better timed whole."""
        if watch.kept is None:
            return False
        is_fed = bool(watch.loaders_s) and watch.trainer is None
        is_long = watch.is_known or len(watch.passes) + watch.passes.runs >= LEAST_PASSES
        if not watch.trains:
            return is_fed or is_long
        is_whole = watch.plan.optimizes or not watch.loop.is_users
        return self._is_script or is_fed or (is_long and is_whole)

    def _conclude(self, watch: Watched, *, is_due: bool) -> None:
        self._unfollow()
        if is_due and self._counts(watch):
            self._close()
            self._is_over = True
            sys.call_tracing(self._on_found, (self._found(watch),))
            self._watches.clear()  # they hold a batch, and the program has a long way to go
            self._top_lines.clear()
            self._lone = None
        elif watch.trains and not watch.keeps:
            self._close()

    def _found(self, watch: Watched) -> Found:
        is_seen = any(len(self._modes[key]) > 1 for key in watch.models)
        return Found(
            watch.kept, watch, self._only, watch.trains and (is_seen or watch.evaluates_later)
        )

    def forget(self) -> None:
        """Let go of the program's objects, which our cycles would keep. It is of no more use."""
        vars(self).clear()

    def at_the_end(self) -> Found | None:
        """Once the program has ended with no call of ``on_found``: the best that it had."""
        if self._is_over:
            return None

        def is_fit(watch: Watched) -> bool:
            if not watch.keeps:
                return len(watch.passes) >= 2
            is_last = self._top_lines[watch] == self._top_lines.get(None)
            is_chosen = self._is_script or self._module is not None
            return self._counts(watch) and (watch.trains or is_chosen or is_last)

        watches = sorted(self._watches.values(), key=lambda w: (w.trains, w.passes.settled_s))
        has_trained = any(lines.backward for lines in self._lines.values())
        for watch in reversed(watches):
            if is_fit(watch) and (watch.trains or not (has_trained and self._module is None)):
                return self._found(watch)
        return self._lone_call()

    def _lone_call(self) -> Found | None:
        """A model that the script's own variables lead to is found by reading it as a cell."""
        if (lone := self._lone) is None or lone.call is None or self._plain.ran_a_trainer:
            return None
        model = lone.call.module
        is_held = any(value is model for value in reachable(self._plain.namespace.values()))
        if is_held or next(model.parameters(), None) is None:
            return None
        caller = lone.callers[0]
        scope = caller.place.scope
        plan = plan_of(scope.node, self._lines[scope], caller.variables)
        is_ahead = plan is not None and plan.reads & set(caller.own) == lone.plan.reads
        lone.plan = plan if plan and (is_ahead or not caller.place.loops) else lone.plan
        return Found(lone, None, self._only)


def _trainer_in(stack: Stack) -> Any:
    """The library's trainer whose training loop some frames are in, if any."""
    for frame, place in stack:
        if frame.f_code.co_name in trainers.TRAINING_LOOPS:
            if trainers.is_trainer(owner := Caller.of(frame, place).own.get("self")):
                return owner
    return None
