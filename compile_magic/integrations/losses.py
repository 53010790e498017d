"""The losses, metrics and data transforms of torch, torchvision, timm and torchmetrics."""

from __future__ import annotations

import re

import torch


def is_auxiliary(module: torch.nn.Module) -> bool:
    """Whether a module is a loss, a metric or a data transform, and so not the model."""
    homes = ("torch.nn.modules.loss", "torchvision.transforms", "timm.loss", "torchmetrics")
    if any(kind.__module__.startswith(homes) for kind in type(module).__mro__):
        return True
    named_so = re.search("(Loss|Criterion)$", type(module).__name__)
    return bool(named_so) and next(module.parameters(), None) is None
