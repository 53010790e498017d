"""Moves to a CUDA graph that needs no compiler: of a whole training step, or of each target."""

from __future__ import annotations

from dataclasses import replace

from compile_magic.backends.config import Config
from compile_magic.backends.rewrites import GRAPHED, AppliesTo
from compile_magic.backends.rewritten import graph_obstacle, in_a_graph
from compile_magic.settings import Settings
from compile_magic.step.prepare import PreparedStep
from compile_magic.tune.moves.launches import without_graphs
from compile_magic.tune.moves.move import (
    Move,
    Tried,
    adding,
    needs_gpu,
    needs_inference,
    needs_own_loop,
    overhead_text,
    unless_kept,
)

FEW_SHAPES = 4
"""So many can each have a graph as they are."""


def _in_one_graph(config: Config) -> Config | None:
    """It takes the place of Inductor's graphs, and fuses the optimizer by itself."""
    plain = replace(config, mode=without_graphs(config.mode))
    if plain.wants_cuda_graphs or config.options.get("cpp_wrapper"):
        return None
    return plain.rewritten(graph=True, techniques=config.rewrites.without(AppliesTo.OPTIMIZER))


def needs_no_effects(prepared: PreparedStep, settings: Settings) -> str | None:
    """A repeat leaves them out, and so would be a graph where the user's own step is not."""
    if prepared.safety.barrier.left_out:
        return "A function that the step calls prints, logs or saves, and a graph would not."
    return None


def _obstacle(prepared: PreparedStep, settings: Settings) -> str | None:
    has_lines = in_a_graph(prepared) is not None
    if not has_lines and (found := graph_obstacle(prepared)):
        place = f"{found.line.filename}:{found.line.number}"
        if found.changes_state:
            return f"Each step would need a new graph, since {place} changes what that reads."
        return f"The step cannot be one graph, since {place} needs the host in the middle of it."
    if not has_lines or prepared.added_backward:
        return "No lines in a row go from the model to the backward pass with nothing on the host."
    if len(prepared.step.shapes_in_loop) > FEW_SHAPES:
        return "The loop's batches have many shapes, and each needs a graph. Pad them to a few."
    return "The step is a long loop. Time one pass of it." if prepared.long_loop else None


WHOLE_GRAPH = Move(
    name="one CUDA graph",
    apply=_in_one_graph,
    is_listed=lambda prepared, settings: prepared.kind == "training",
    obstacles=(needs_gpu, unless_kept, needs_own_loop, needs_no_effects, _obstacle),
    gain=lambda shares: shares.overhead,
    evidence=overhead_text,
    cost=0.5,  # the compiled code comes from the cache
    tried=Tried.BOTH,
)
GRAPH_ALONE = adding(
    GRAPHED,
    name="CUDA graphs around the model",
    # A model that is compiled whole has Inductor's graphs.
    apply=lambda c: None if c.is_compiled and not c.blocks else c.with_technique(GRAPHED),
    is_listed=lambda prepared, settings: prepared.kind == "inference",
    obstacles=(needs_gpu, needs_inference, needs_no_effects),
    gain=lambda shares: shares.overhead,
    evidence=overhead_text,
    tried=Tried.UNCOMPILED,
)
