"""``--keep``: a variant's targets, compiled for the user and warm."""

from __future__ import annotations

import copy
import functools
from typing import Any

import torch

from compile_magic.backends.choose import runner_for
from compile_magic.backends.config import Config
from compile_magic.benchmark.experiment import Experiment
from compile_magic.benchmark.history import HISTORY
from compile_magic.compiler.dynamo.frames import AROUND_HOOKS
from compile_magic.measure.measurements import Kept, VariantMeasurements
from compile_magic.runtime.progress import RunStage, Update
from compile_magic.step.targets import Target


def keep(experiment: Experiment, config: Config, variant: VariantMeasurements) -> tuple[Any, Kept]:
    """Isolated code cannot be handed over, so this compiles again, from the disk cache."""
    if not variant.is_correct:
        return None, Kept.NOTHING
    if experiment.prepared.sharded:
        return None, Kept.IN_PLACE_ONLY
    experiment.close()
    experiment.progress(Update(RunStage.KEEPING))
    runner = runner_for(experiment.prepared, config).for_keeping()
    runner.build()
    experiment.warm_up(runner, config.warm_up_calls)
    HISTORY.add_kept(runner.capture.snapshot())
    values = list(map(_kept, runner.prepared.targets, runner.functions, runner.installed))
    kept = Kept.PARTLY_EAGER if runner.capture.hit_limit else Kept.WHOLE
    return values[0] if len(values) == 1 else tuple(values), kept


def _train(twin: torch.nn.Module, module: torch.nn.Module, mode: bool = True) -> torch.nn.Module:
    twin.training = module.train(mode).training
    return twin


def _kept(target: Target, function: Any, installed: Any) -> Any:
    """A module that was compiled in place gets a twin, which shares its weights and its mode."""
    if target.call is not None and function is installed:
        return function
    module = target.callee if target.call is None else function
    twin = copy.copy(module)
    vars(twin)[target.attribute if target.call is None else AROUND_HOOKS] = installed
    vars(twin)["train"] = functools.partial(_train, twin, module)
    return twin
