"""The step of a cell that trains through a library's ``Trainer``: one step that it really made."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from compile_magic.cell.instrument import Cell
from compile_magic.cell.watch import Training
from compile_magic.integrations import trainers
from compile_magic.integrations.trainers import Library, SeenStep, Trainer
from compile_magic.runtime.patching import replaced, replaced_item
from compile_magic.step.definition import Call, Line, RunStep, Step, call_step


def _name_of(value: Any, names: Mapping[str, Any], otherwise: str) -> str:
    return next((n for n, item in names.items() if item is value and n[0] != "_"), otherwise)


def _of_transformers(
    trainer: Any, seen: SeenStep, about: Trainer, stack: contextlib.ExitStack
) -> Step:
    for name in trainers.DATA:
        stack.enter_context(replaced(trainer, name, None))
    for group in trainer.optimizer.param_groups:  # most schedules end at zero
        stack.enter_context(replaced_item(group, "lr", group.get("initial_lr", group["lr"])))
    one_step = functools.partial(trainers.transformers_step, trainer)
    step = call_step(f"{about.name}.training_step", one_step, seen.args, seen.kwargs, code="")
    return replace(step, has_run=True)


def _of_lightning(trainer: Any, seen: SeenStep, about: Trainer) -> Step:
    """A Lightning step. Its target is ``training_step``, which Lightning itself would compile."""
    module = trainer.lightning_module

    def bind(callees: Sequence[Callable[..., Any]]) -> RunStep:
        def run() -> Any:
            with replaced(module, "training_step", callees[0]):
                return seen.method(*seen.args, **seen.kwargs)

        return run

    return Step(
        calls=[Call(f"{about.model}.training_step", module.training_step, is_target=True)],
        bind=bind,
        code="",
        inputs=[seen.args[-1]],
        state=[module, seen.method],
        has_run=False,
    )


def trainer_step(
    training: Training,
    seen: SeenStep,
    cell: Cell,
    names: Mapping[str, Any],
    stack: contextlib.ExitStack,
) -> Step:
    """The Step for one step that a trainer made. It can be run until ``stack`` is closed."""
    trainer, name = training.trainer, _name_of(training.trainer, names, "trainer")
    if seen.library is Library.TRANSFORMERS:
        about = Trainer(seen.library, name, _name_of(trainer.model, names, f"{name}.model"))
        step = _of_transformers(trainer, seen, about, stack)
    else:
        about = Trainer(seen.library, name, _name_of(trainer.lightning_module, names, "model"))
        if training.moment is not None:
            stack.enter_context(training.moment.applied())
        step = _of_lightning(trainer, seen, about)
    return replace(
        step,
        code=cell.text(training.call),
        lines=[Line(cell.filename, training.call.lineno)],
        modes=training.modes,
        names=dict(names),
        trainer=about,
    )
