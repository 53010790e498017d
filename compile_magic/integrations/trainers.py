"""The ``Trainer`` classes of transformers and Lightning."""

from __future__ import annotations

import inspect
import types
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from compile_magic.runtime.user_code import is_users_class

TRAINING_LOOPS = ("train", "fit")
LOOPS = (*TRAINING_LOOPS, "evaluate", "predict", "validate", "test")
"""The methods that read data, and write logs and checkpoints."""
DATA = ("train_dataset", "eval_dataset")
"""The attributes that no single step reads, and that may be huge."""


class Library(Enum):
    TRANSFORMERS = auto()
    LIGHTNING = auto()


@dataclass(frozen=True)
class Trainer:
    """Whose loop a step is from, and what the user calls the trainer and its model."""

    library: Library
    name: str
    model: str


@dataclass(frozen=True)
class SeenStep:
    """A call that a trainer made for one batch."""

    library: Library
    method: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def is_trainer(value: Any) -> bool:
    """Whether a value is a library's Trainer. One that the user wrote is ordinary code."""
    kinds = type(value).__mro__
    return any(kind.__name__ == "Trainer" and not is_users_class(kind) for kind in kinds)


def step_starting_in(frame: types.FrameType, trainer: Any) -> SeenStep | None:
    """The one-batch step that a newly entered frame of the trainer's loop starts, or None."""
    if (name := frame.f_code.co_name) not in ("training_step", "run"):
        return None
    named, rest, keywords, values = inspect.getargvalues(frame)
    owner = values.get("self")
    if name == "training_step" and owner is trainer:
        library = Library.TRANSFORMERS
    elif name == "run" and type(owner).__name__ in (
        "_AutomaticOptimization",
        "_ManualOptimization",
    ):
        library = Library.LIGHTNING
    else:
        return None
    count = frame.f_code.co_argcount
    args = (*(values[key] for key in named[1:count]), *values.get(rest or "", ()))
    kwargs = {key: values[key] for key in named[count:]} | values.get(keywords or "", {})
    return SeenStep(library, getattr(owner, name), args, kwargs)


def transformers_step(trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Do what transformers' training loop does for one batch, except callbacks and logs."""
    loss = trainer.training_step(*args, **kwargs)
    if trainer.args.max_grad_norm:
        trainer.accelerator.clip_grad_norm_(args[0].parameters(), trainer.args.max_grad_norm)
    trainer.optimizer.step()
    if "metrics" not in inspect.signature(trainer.lr_scheduler.step).parameters:
        trainer.lr_scheduler.step()
    args[0].zero_grad()
    return loss


def one_call(trainer: Any, name: str) -> list[str]:
    """The lines that run the model of the trainer called ``name`` on one batch."""
    if not hasattr(trainer, "get_train_dataloader"):
        return ["with torch.no_grad():", f"    {name}.lightning_module(inputs)"]
    has_eval_data = getattr(trainer, "eval_dataset", None) is not None
    return [
        f"batch = next(iter({name}.get_{'eval' if has_eval_data else 'train'}_dataloader()))",
        "with torch.no_grad():",
        f"    {name}.model.eval()(**batch)",
    ]
