"""accelerate: its wrappers around training objects, and models that it spreads over devices."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

SCHEDULER = "AcceleratedScheduler"
"""The class name of accelerate's scheduler wrapper, which is no ``LRScheduler``."""


def owns(value: Any) -> bool:
    """Whether a class or function is accelerate's own."""
    return (getattr(value, "__module__", None) or "").startswith("accelerate.")


def step_method(optimizer: torch.optim.Optimizer) -> str:
    """The attribute through which an optimizer does its step.

    Accelerate's wrapper steps the optimizer inside it. Under a scaler, it first gives that one a
    ``step`` which it has kept.
    """
    return "step" if "param_groups" in vars(optimizer) else "_optimizer_patched_step_method"


def split_model(objects: Iterable[Any]) -> torch.nn.Module | None:
    """A model that is split or offloaded by ``device_map``. Hooks move its weights as it runs."""
    modules = [value for value in objects if isinstance(value, torch.nn.Module)]
    split = [
        m for m in modules if len(set(map(str, vars(m).get("hf_device_map", {}).values()))) > 1
    ]
    split += [m for m in modules if getattr(vars(m).get("_hf_hook"), "offload", False)]
    return next(
        (module for module in split if "hf_device_map" in vars(module)), next(iter(split), None)
    )
