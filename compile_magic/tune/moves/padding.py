"""The move that pads texts of many lengths to a few, each with a CUDA graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from compile_magic.backends.config import Config
from compile_magic.backends.eager import Eager
from compile_magic.backends.rewrites import AppliesTo, Technique
from compile_magic.fast.padding import takes_tokens
from compile_magic.measure.clock import clock_for
from compile_magic.settings import Settings
from compile_magic.state.nested import tensors_in
from compile_magic.step.prepare import PreparedStep
from compile_magic.step.targets import Target
from compile_magic.tune.moves.launches import CUDA_GRAPHS
from compile_magic.tune.moves.move import Tried, adding, needs_gpu, needs_inference, overhead_text
from compile_magic.tune.moves.whole_graph import GRAPH_ALONE, needs_no_effects

_PADDED = Technique(label="buckets", function="buckets", subject=AppliesTo.MODEL, kind="buckets")
_FEW_SHAPES = 4
"""So many can each have a graph as they are."""


def _with_graphs(config: Config) -> Config | None:
    if (padded := config.with_technique(_PADDED)) is None:
        return None
    return GRAPH_ALONE.apply(padded) or CUDA_GRAPHS.apply(padded) or padded


def _is_listed(prepared: PreparedStep, settings: Settings) -> bool:
    models = prepared.models
    is_called = all(target.callee in models for target in prepared.targets)
    return prepared.kind == "inference" and is_called and all(map(takes_tokens, models))


def _needs_many_shapes(prepared: PreparedStep, settings: Settings) -> str | None:
    shapes = set()

    def noting(target: Target, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            given = tensors_in([*args, *kwargs.values()])
            shapes.add(tuple(tensor.is_nested or tensor.shape for tensor in given))
            return function(*args, **kwargs)

        return call

    with Eager(prepared).active(noting) as run:
        clock_for(prepared).sample(run)
    prepared.guard.reset()
    return None if len(shapes) > _FEW_SHAPES else "The step's texts have few lengths."


BUCKETS = adding(
    _PADDED,
    apply=_with_graphs,
    is_listed=_is_listed,
    obstacles=(needs_gpu, needs_inference, needs_no_effects, _needs_many_shapes),
    gain=lambda shares: min(1.1 * shares.overhead, 1.0),  # more than graphs for every length
    evidence=overhead_text,
    tried=Tried.BOTH,
)
