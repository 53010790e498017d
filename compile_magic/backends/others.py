"""``--vs``: other implementations in the target's place."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch

from compile_magic.backends.config import UNCOMPILED, Config
from compile_magic.compiler.dynamo.frames import original
from compile_magic.errors import SettingsError
from compile_magic.settings.backends import traits_of
from compile_magic.state.reach import reachable
from compile_magic.step.definition import Call
from compile_magic.step.prepare import PreparedStep
from compile_magic.step.targets import Target


def in_place_of(target: Target, other: Call | None) -> Target:
    """What runs where the step calls ``target``."""
    return target if other is None else Target(other.name, original(other.callee), target.call or 0)


def own_names(prepared: PreparedStep, other: Call) -> tuple[str, ...]:
    """The target's modules and weights that the other one does not have, and so cannot change."""
    shared = set(map(id, reachable([original(other.callee), *prepared.step.inputs])))
    held = reachable([target.callee for target in prepared.targets])
    own = (value for value in held if isinstance(value, torch.nn.Module | torch.Tensor))
    named = prepared.names.keys() - shared
    return tuple(prepared.names[id(value)] for value in own if id(value) in named)


def _refuse_unfair(prepared: PreparedStep, other: Call) -> None:
    held = set(map(id, reachable([original(other.callee)])))
    own = set(map(id, reachable([target.callee for target in prepared.targets]))) - held
    groups = (group for optimizer in prepared.optimizers for group in optimizer.param_groups)
    if any(id(weight) in own for group in groups for weight in group["params"]):
        raise SettingsError(
            f"The step's optimizer does not hold the weights of {other.name}, so it would have "
            "less to do. Time the forward and backward pass alone."
        )


def with_others(configs: Sequence[Config], prepared: PreparedStep) -> list[Config]:
    """Each of them eager, and in each configuration."""
    others, targets = prepared.step.others, prepared.targets
    if not others:
        return list(configs)
    if len(targets) > 1:
        names = ", ".join(target.name for target in targets[:4])
        raise SettingsError(f"--vs replaces one target, and the step has {names}. Add --module.")
    if prepared.sharded or not all(traits_of(c.backend).works_in_place for c in configs):
        raise SettingsError("--vs does not work with FSDP, or with --backend jit. Leave it out.")
    every = [replace(config, subject=targets[0].name) for config in configs]
    plain = [config for config in configs if not config.edits]
    for other in others:
        _refuse_unfair(prepared, other)
        every += [
            replace(config, subject=other.name, other=other) for config in (UNCOMPILED, *plain)
        ]
    return every
