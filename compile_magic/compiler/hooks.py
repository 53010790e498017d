"""The tables in which torch keeps the user's hooks."""

from __future__ import annotations

import sys
from typing import Any

import torch


def of_tensor(tensor: torch.Tensor) -> list[Any]:
    names = ("_backward_hooks", "_post_accumulate_grad_hooks")
    with torch._C.DisableTorchFunction():
        return [table for name in names if (table := getattr(tensor, name, None)) is not None]


def of_all_modules_and_optimizers() -> list[Any]:
    """The hooks themselves. Torch's own come and go in these tables as it compiles."""
    owners = (sys.modules[name] for name in ("torch.nn.modules.module", "torch.optim.optimizer"))
    return [
        hook
        for owner in owners
        for name, table in vars(owner).items()
        if name.startswith("_global_") and name.endswith("_hooks") and isinstance(table, dict)
        for hook in table.values()
    ]
