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
    """The global hooks, not their tables: torch's own come and go in those as it compiles."""
    owners = (sys.modules[name] for name in ("torch.nn.modules.module", "torch.optim.optimizer"))
    return [
        hook
        for owner in owners
        for name, table in vars(owner).items()
        if name.startswith("_global_") and name.endswith("_hooks") and isinstance(table, dict)
        for hook in table.values()
    ]


def has_any(module: torch.nn.Module) -> bool:
    """Whether calling a module does more than call its ``forward``."""
    own = (table for name, table in vars(module).items() if name.endswith("ward_hooks"))
    before = (table for name, table in vars(module).items() if name.endswith("ward_pre_hooks"))
    return any(own) or any(before) or bool(torch.nn.modules.module._has_any_global_hook())


def of_leaf(tensor: torch.Tensor) -> list[tuple[str, Any]]:
    """Each hook of a leaf tensor, after the name of the method that registers it."""
    tables = {
        "register_hook": tensor._backward_hooks,
        "register_post_accumulate_grad_hook": tensor._post_accumulate_grad_hooks,
    }
    return [(method, hook) for method, table in tables.items() for hook in (table or {}).values()]
