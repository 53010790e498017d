"""A move is a change that the tuner can make to a configuration: where it applies, and its promise.

Gains and costs are rough guesses. They only order the search: every figure shown is measured.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Flag, auto
from typing import Any

from compile_magic.backends.config import Config
from compile_magic.backends.rewrites import Technique
from compile_magic.settings import Settings
from compile_magic.step.prepare import PreparedStep
from compile_magic.tune.shares import Shares

_USUAL_COMPILE_S = 10.0
WORTH_A_TRY = 0.05
"""A gain that is enough to be tried, whatever the profile says."""
Obstacle = Callable[[PreparedStep, Settings], str | None]


class Tried(Flag):
    """What a move is made on. One that gains uncompiled is then added to compiled code too."""

    COMPILED = auto()
    UNCOMPILED = auto()
    BOTH = COMPILED | UNCOMPILED


@dataclass(frozen=True, kw_only=True, eq=False)
class Move:
    name: str
    apply: Callable[[Config], Config | None]
    """None if the configuration has it already, or has something that excludes it."""
    obstacles: tuple[Obstacle, ...] = ()
    """Each gives a reason why it cannot be used on this step at all, or None."""
    gain: Callable[[Shares], float]
    """The fraction of the step that it may save."""
    evidence: Callable[[Shares], str]
    cost: float = 1.0
    """In plain compiles."""
    more_s: Callable[[Shares], float] = lambda shares: 0.0
    """What it takes beyond those."""
    is_listed: Callable[[PreparedStep, Settings], bool] = lambda prepared, settings: True
    """False if it has nothing to do with this kind of step, or was not asked for."""
    tried: Tried = Tried.COMPILED
    saves_memory: bool = False
    is_customary: bool = False
    """Whether it so seldom loses that one trial makes it along with all the others of its kind."""
    is_in: Callable[[Config], bool] = lambda config: False
    """Whether a configuration has it. Needed only if one can get it without this move."""
    for_step: Callable[[Move, PreparedStep], Move] = lambda move, prepared: move
    """Gives the move as it is for one step. It is asked only if nothing else rules the move out."""
    replaces: tuple[str, ...] = ()
    """The names of moves that it includes, and that must not be made without it."""

    def obstacle(self, prepared: PreparedStep, settings: Settings) -> str | None:
        return next(filter(None, (find(prepared, settings) for find in self.obstacles)), None)

    def worth(self, shares: Shares) -> float:
        """Its gain for the time that it takes."""
        return self.gain(shares) / (self.cost + self.more_s(shares) / _USUAL_COMPILE_S)


def adding(technique: Technique, **fields: Any) -> Move:
    """The move that adds a line of ``fast``. One that is lossy needs ``--max-error``."""
    if technique.is_lossy:
        is_listed = fields.get("is_listed", lambda prepared, settings: True)
        fields["is_listed"] = lambda prepared, settings: (
            settings.max_error is not None and is_listed(prepared, settings)
        )
    fields.setdefault("apply", lambda config: config.with_technique(technique))
    fields.setdefault("name", technique.label)
    return Move(**fields)


def with_option(config: Config, option: str) -> Config | None:
    if option in config.all_options:  # also where the user turned it off
        return None
    return replace(config, options=dict(sorted({**config.options, option: True}.items())))


def unless_kept(prepared: PreparedStep, settings: Settings) -> str | None:
    return "--keep cannot bind it without changing your own model." if settings.keep else None


def needs_gpu(prepared: PreparedStep, settings: Settings) -> str | None:
    return None if prepared.device.type == "cuda" else "It needs a CUDA GPU."


def needs_own_loop(prepared: PreparedStep, settings: Settings) -> str | None:
    if prepared.step.trainer is not None:
        return "The trainer has its own setting for this."
    return "FSDP owns the weights." if prepared.sharded else None


def needs_inference(prepared: PreparedStep, settings: Settings) -> str | None:
    """With gradients off, and weights that stay as they are."""
    if prepared.kind == "training":
        return "It is for inference only."
    if prepared.eager_run.builds_autograd_graph:
        return "It needs gradients off: put the call in torch.no_grad()."
    models = prepared.models
    if any(prepared.guard.changes(t) for m in models for t in (*m.parameters(), *m.buffers())):
        return "The step changes the model's weights or buffers. Call .eval() first."
    return None


def overhead_text(shares: Shares) -> str:
    return f"Python and launches take {shares.overhead:.0%} of the step."


def matmul_text(shares: Shares) -> str:
    return f"Matrix products take {shares.matmul:.0%} of the step."


def products_text(shares: Shares) -> str:
    return f"Matrix products and convolutions take {shares.products:.0%} of the step."
