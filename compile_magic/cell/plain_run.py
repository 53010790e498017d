"""Run a cell once, as ordinary code, and read its Step."""

from __future__ import annotations

import ast
import collections
import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from compile_magic.barrier.own_run import OwnRun
from compile_magic.cell import unused
from compile_magic.cell.choose import Choice, Chooser
from compile_magic.cell.instrument import Cell, instrumented, names_written, number
from compile_magic.cell.narrowed import narrowed
from compile_magic.cell.recorder import Recorder
from compile_magic.cell.replay import Replay
from compile_magic.cell.trainer_step import trainer_step
from compile_magic.compiler import capture
from compile_magic.compiler.captured import Capture
from compile_magic.compiler.inductor.recovery import surviving_interrupts
from compile_magic.errors import SettingsError, StepError, first_line
from compile_magic.runtime import interrupts
from compile_magic.settings import Settings
from compile_magic.state.modes import Modes
from compile_magic.step.definition import Call, Step
from compile_magic.step.naming import others_in


class PlainRun:
    """A cell's one run. ``source`` must be plain Python, with the cell's own line numbers."""

    def __init__(
        self,
        source: str,
        filename: str,
        namespace: dict[str, Any],
        local: dict[str, Any] | None = None,
        tree: ast.Module | None = None,
        timed: Sequence[range] = (),
        around: ast.AST | None = None,
    ) -> None:
        tree = tree or ast.parse(source, filename)
        awaits = compile(tree, filename, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        if awaits.co_flags & 0x80:
            raise StepError("A timed cell cannot use await. Move that line to a cell before it.")
        self.cell = Cell(source, filename, tree, around)
        self.namespace, self._local = namespace, namespace if local is None else local
        self._names: Mapping[str, Any] = collections.ChainMap(self._local, namespace)
        self._recorder = Recorder(self.cell, self._names, timed)
        self.own_compiles = Capture()
        self.value: Any = None
        """The value of the cell's last line, if that is an expression."""

    def execute(self, flags: int = 0) -> None:
        """Run the cell. Its errors pass through. ``flags`` are those of ``compile``."""
        try:
            with (
                capture.present_or_new() as self.own_compiles,
                surviving_interrupts([]),
                self._recorder.listener.listening(),
            ):
                exec(instrumented(self.cell, self._recorder, flags), self.namespace, self._local)
        finally:
            self._recorder.end()
        body, last = self.cell.tree.body, self._recorder.last_result
        if body and last is not None and last[0] == number(body[-1]):
            self.value = last[1]

    @property
    def own_run(self) -> OwnRun:
        return self._recorder.listener.own_run

    @property
    def ran_a_trainer(self) -> bool:
        return self._recorder.training is not None

    def recording_s(self) -> float:
        """How much of the run so far was our recording of it."""
        return self._recorder.own_s

    def stop_recording(self) -> None:
        """Let the rest run at full speed. There is then no reading it as a cell."""
        self._recorder.retire()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For a block in the middle of the run that is no part of it."""
        with self._recorder.paused():
            yield

    def step_of_a_pass(self, stack: contextlib.ExitStack) -> Step:
        """The step of statements that are one pass of a loop, until ``stack`` is closed."""
        choice = Chooser(self._recorder).whole_pass()
        for site in choice.sites:  # the model is as the pass found it, which is better still
            site.state = None
        step = replace(self._replayed(choice, None, stack), taken=self._recorder.taken)
        if not step.calls and (loss := step.with_loss):  # its weights are plain tensors
            step = replace(step, calls=[loss.call], bind=loss.bind, in_a_graph=None)
        return step

    @contextlib.contextmanager
    def step(self, settings: Settings) -> Iterator[Step]:
        """The cell's step. In the block, its model and inputs are as the step first saw them."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(interrupts.deferred())
            yield replace(
                self._read(settings, stack),
                own_compiles=self.own_compiles,
                taken=self._recorder.taken,
                own_run=self.own_run,
                others=others_in(settings.vs, self._names, lambda t: self._evaluate("--vs", t)),
            )

    def _evaluate(self, flag: str, text: str) -> Any:
        try:
            return eval(text, self.namespace, self._local)
        except Exception as error:
            raise SettingsError(f"{flag} {text} cannot be read: {first_line(error)}") from None

    def _read(self, settings: Settings, stack: contextlib.ExitStack) -> Step:
        only = None
        if settings.module is not None:
            only = Call(settings.module, self._evaluate("--module", settings.module))
            if not callable(only.callee) or isinstance(only.callee, type):
                kind = type(only.callee).__name__
                raise SettingsError(
                    f"--module takes a module or a function; {only.name} is a {kind}."
                )
        training = self._recorder.training
        if training is not None and training.step is not None and settings.inputs is None:
            return replace(
                trainer_step(training, training.step, self.cell, self._names, stack), only=only
            )
        chooser, defined = Chooser(self._recorder), self._defined()
        models = [only] if only else unused.models_in(defined)
        details = {"names": dict(self._names), "modes": self._modes(chooser)}
        if settings.inputs is not None:
            called = {self.cell.text(s.node.func): s.callee for s in chooser.model_sites()}
            models = [only] if only else unused.models_in(called) or models
            models = models or unused.models_in(self._names)
            if len(models) != 1:
                raise unused.ambiguous(models, [settings.inputs])
            inputs = self._evaluate("--inputs", settings.inputs)
            return unused.step_with(models[0], settings.inputs, inputs, **details)

        choice = chooser.choose(only, defines_model=bool(models))
        if choice is None and "_magic('timeit'" in self.cell.source:
            raise StepError(
                "%timeit hides its code, and %%compile_bench does the timing. Leave it out."
            )
        if choice is None:
            return unused.only_reading(models, defined, **details)
        return self._replayed(choice, only, stack)

    def _replayed(self, choice: Choice, only: Call | None, stack: contextlib.ExitStack) -> Step:
        replay = Replay(self._recorder, choice, self._names)
        moments = [site.state for site in reversed(choice.sites)] + [self._recorder.schedules]
        for site in reversed(choice.sites):
            moments += [*reversed(site.inputs), *site.activations.values()]
        if choice.expression is not None:
            moments += [statement.inputs for statement in reversed(choice.statements)]
        moments += [statement.containers for statement in reversed(replay.statements)]
        for moment in moments:  # the earliest goes last, and so wins
            if moment is not None:
                stack.enter_context(moment.applied())
        natively = (site.node.lineno for site in choice.sites if site.wrote_natively)
        return replace(
            replay.step(self._names, only),
            narrowed=narrowed(choice.sites, self._names),
            unplaced_write=next(((self.cell.filename, line) for line in natively), None),
        )

    def _defined(self) -> dict[str, Any]:
        """The variables that the cell assigns, or names on a line of their own."""
        names: list[str] = []
        for statement in self._recorder.statements.values():
            names += sorted(names_written(statement.node))
            if isinstance(statement.node, ast.Expr) and isinstance(statement.node.value, ast.Name):
                names.append(statement.node.value.id)
        return {name: self._names[name] for name in names if name in self._names}

    def _modes(self, chooser: Chooser) -> Modes:
        """The modes under which the cell last called a model, or else the present ones."""
        sites = chooser.model_sites()
        for statement in self._recorder.statements.values():
            if sites and any(site is sites[-1] for site in statement.calls):
                return statement.modes
        return Modes.current()
