"""``--keep``: a variant's targets, compiled for the user and warm."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch

from compile_magic.benchmark.experiment import Experiment, LiveVariant
from compile_magic.measure.measurements import Kept
from compile_magic.runtime.progress import Doing, Update


def keep(experiment: Experiment, variant: LiveVariant) -> tuple[Any, Kept]:
    """Isolated code cannot be handed over, so this compiles again, from the disk cache."""
    if not variant.measured.is_correct:
        return None, Kept.NOTHING
    if experiment.prepared.sharded:
        return None, Kept.IN_PLACE_ONLY
    experiment.close()
    experiment.progress(Update(Doing.KEEPING))
    runner = variant.runner.lasting()
    runner.build()
    experiment.warm_up(runner, cuda_graphs=variant.measured.wants_cuda_graphs)
    values = [
        _with_forward(target.callee, function) if target.call is None else function
        for target, function in zip(runner.prepared.targets, runner.functions, strict=True)
    ]
    kept = Kept.PARTLY_EAGER if runner.capture.hit_limit else Kept.WHOLE
    return values[0] if len(values) == 1 else tuple(values), kept


def _with_forward(module: torch.nn.Module, forward: Callable[..., Any] | None) -> torch.nn.Module:
    """A module that shares the user's weights, whose methods reach the compiled forward."""
    twin = copy.copy(module)
    vars(twin)["forward"] = forward
    return twin
