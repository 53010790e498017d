"""The move that pads texts of many lengths to a few, each with a CUDA graph."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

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
from compile_magic.tune.moves.move import (
    Move,
    Tried,
    adding,
    needs_gpu,
    needs_inference,
    overhead_text,
)
from compile_magic.tune.moves.whole_graph import FEW_SHAPES, GRAPH_ALONE, needs_no_effects

_PADDED = Technique(label="buckets", function="buckets", subject=AppliesTo.MODEL, kind="buckets")


def _with_graphs(technique: Technique, config: Config) -> Config | None:
    if (padded := config.with_technique(technique)) is None:
        return None
    return GRAPH_ALONE.apply(padded) or CUDA_GRAPHS.apply(padded) or padded


def _is_listed(prepared: PreparedStep, settings: Settings) -> bool:
    models = prepared.models
    is_called = all(target.callee in models for target in prepared.targets)
    return prepared.kind == "inference" and is_called and all(map(takes_tokens, models))


def _for_its_texts(move: Move, prepared: PreparedStep) -> Move:
    """Its code warms up the buckets for texts as long as the step's, or those of its loop."""
    shapes: set[tuple[torch.Size, ...]] = set()

    def noting(target: Target, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            given = tensors_in([*args, *kwargs.values()])
            shapes.add(tuple(tensor.shape for tensor in given if not tensor.is_nested))
            return function(*args, **kwargs)

        return call

    with Eager(prepared).active(noting) as run:
        clock_for(prepared).sample(run)
    prepared.guard.reset()
    if len(shapes) <= FEW_SHAPES:  # one pass would make a graph for each length seem the fastest
        shapes |= prepared.step.shapes_in_loop
        move = replace(move, replaces=(CUDA_GRAPHS.name, GRAPH_ALONE.name))
    if len(shapes) <= FEW_SHAPES:
        return replace(move, obstacles=(lambda *_: "The step's texts have few lengths.",))
    longest = max((size[1] for own in shapes for size in own if len(size) == 2), default=0)
    technique = replace(_PADDED, arguments=(f"longest={longest}",))
    return replace(move, apply=functools.partial(_with_graphs, technique))


BUCKETS = adding(
    _PADDED,
    apply=functools.partial(_with_graphs, _PADDED),
    for_step=_for_its_texts,
    is_listed=_is_listed,
    obstacles=(needs_gpu, needs_inference, needs_no_effects),
    gain=lambda shares: min(1.1 * shares.overhead, 1.0),  # more than graphs for every length
    evidence=overhead_text,
    tried=Tried.BOTH,
)
