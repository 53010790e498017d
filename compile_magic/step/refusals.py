"""Steps that cannot be timed truly or repeated safely. Each error shows code that can."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import torch

from compile_magic.errors import StepError
from compile_magic.integrations import accelerate, trainers
from compile_magic.runtime.asked import Asked
from compile_magic.runtime.patching import replaced
from compile_magic.step.definition import Step
from compile_magic.step.names import names_of


def _cell(*lines: str) -> str:
    return Asked.example("\n".join(lines))


def _refuse_trainer(trainer: Any, name: str, /, *_: Any, **__: Any) -> NoReturn:
    lines = trainers.one_call(trainer, name)
    raise StepError(
        "A Trainer's loop cannot be repeated: it reads data, and writes logs and checkpoints. "
        "Its train() and fit() run once, and one step that they make is timed. "
        f"For inference, time one call:\n\n{_cell(*lines)}"
    )


def refuse_trainer_call(name: str, callee: Any) -> None:
    """Refuse ``trainer.train``, where ``name`` is how the user wrote it."""
    owner = getattr(callee, "__self__", None)
    if trainers.is_trainer(owner) and getattr(callee, "__name__", "") in trainers.LOOPS:
        _refuse_trainer(owner, name.rpartition(".")[0] or "trainer")


def _refuse_split_model(step: Step, objects: Sequence[Any]) -> None:
    if (model := accelerate.split_model(objects)) is None:
        return
    name = names_of(step, list(objects))[id(model)]
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    load = f'{name} = type({name}).from_pretrained({name}.name_or_path).to("{device}")'
    if not hasattr(model, "from_pretrained"):
        load = f'# First build {name} again without device_map, and call {name}.to("{device}")'
    raise StepError(
        f"{name} is split or offloaded by device_map. Hooks move its tensors as it runs, and they "
        f"cannot be compiled. Load it on one device:\n\n{_cell(load, step.code)}"
    )


@contextlib.contextmanager
def refusing(step: Step, objects: Sequence[Any]) -> Iterator[None]:
    """Refuse what is plain to see now, and a Trainer loop that the step starts in the block."""
    for call in step.calls:
        refuse_trainer_call(call.name, call.callee)
    _refuse_split_model(step, objects)
    with contextlib.ExitStack() as stack:
        for trainer in filter(trainers.is_trainer, objects):
            name = names_of(step, list(objects)).get(id(trainer), "trainer")
            for method in trainers.LOOPS:
                refuse = functools.partial(_refuse_trainer, trainer, name)
                stack.enter_context(replaced(trainer, method, refuse))
        yield
