"""The ``Trainer`` classes of transformers and Lightning."""

from __future__ import annotations

from typing import Any

from compile_magic.runtime.user_code import is_users_class

LOOPS = ("train", "fit", "evaluate", "predict", "validate", "test")
"""The methods that read data, and write logs and checkpoints."""


def is_trainer(value: Any) -> bool:
    """A library's Trainer. One that the user wrote is ordinary code."""
    kinds = type(value).__mro__
    return any(kind.__name__ == "Trainer" and not is_users_class(kind) for kind in kinds)


def one_step(trainer: Any, name: str) -> list[str]:
    """The lines that run one training step of the trainer called ``name``."""
    if not hasattr(trainer, "get_train_dataloader"):
        return ["loss = model.training_step(batch, 0)", "loss.backward()"]
    return [
        f"batch = next(iter({name}.get_train_dataloader()))",
        f"{name}.model.train()",
        f"{name}.model(**batch).loss.backward()",
    ]
