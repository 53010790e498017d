"""The tuner's moves for transformers' ``generate``: a static cache, and what builds on one."""

from __future__ import annotations

from dataclasses import replace

from compile_magic.backends.config import Config
from compile_magic.fast.generation import MASK_HOOK, takes_static_cache
from compile_magic.integrations import transformers
from compile_magic.settings import Settings
from compile_magic.step.prepare import PreparedStep
from compile_magic.tune.moves.move import Move, overhead_text, unless_kept, with_rewrite


def _lacks_static_cache(prepared: PreparedStep, settings: Settings) -> bool:
    return prepared.kind == "generation" and not prepared.has_static_cache


def _needs_generator(prepared: PreparedStep, settings: Settings) -> str | None:
    model = prepared.eager_run.whole.generator
    is_target = any(t.callee is model and t.call is None for t in prepared.targets)
    if is_target and transformers.can_generate(model):
        return None
    return "It needs a model of transformers whose forward is what is compiled."


def _cache_obstacle(prepared: PreparedStep, settings: Settings) -> str | None:
    if prepared.has_static_cache:
        return "The step has one already."
    if not takes_static_cache(prepared.eager_run.whole.generator):
        return "transformers marks this model as unfit for one."
    return None


def _mask_obstacle(prepared: PreparedStep, settings: Settings) -> str | None:
    model = prepared.eager_run.whole.generator
    if hasattr(model, MASK_HOOK) or transformers.has_older_mask_method(model):
        return "The model prepares its mask in a way of its own."
    if not transformers.has_plain_causal_mask(model):
        return "It needs a decoder of text alone, with SDPA or eager attention and no window."
    return None


def _stop_obstacle(prepared: PreparedStep, settings: Settings) -> str | None:
    if transformers.defers_stop_if_compiled(prepared.device):
        return None
    return "It needs a CUDA GPU, and a release of transformers that does it there, such as 5.27."


def _after_our_cache(move: Move) -> Move:
    def apply(config: Config) -> Config | None:
        return move.apply(config) if config.rewrites.static_cache else None

    return replace(move, apply=apply, is_listed=_lacks_static_cache)


_ON_A_TYPED_CACHE = (
    Move(
        name="mask compiled",
        is_in=lambda config: config.rewrites.mask,
        apply=lambda c: None if c.blocks else with_rewrite(c, "mask"),
        is_listed=lambda prepared, settings: prepared.has_static_cache,
        obstacles=(unless_kept, _needs_generator, _mask_obstacle),
        gain=lambda shares: 0.25 * shares.overhead,
        evidence=overhead_text,
    ),
    Move(
        name="deferred stop",
        is_in=lambda config: config.rewrites.deferred_stop,
        apply=lambda config: with_rewrite(config, "deferred_stop"),
        is_listed=lambda prepared, settings: prepared.has_static_cache,
        obstacles=(unless_kept, _needs_generator, _stop_obstacle),
        gain=lambda shares: 0.5 * min(shares.overhead, 1 - shares.overhead),  # the two overlap
        evidence=overhead_text,
        cost=0.5,
    ),
)
ON_OUR_CACHE = tuple(map(_after_our_cache, _ON_A_TYPED_CACHE))
STATIC_CACHE = Move(
    name="static cache",
    is_in=lambda config: config.rewrites.static_cache,
    apply=lambda c: None if c.freezes else with_rewrite(c, "static_cache"),
    is_listed=lambda prepared, settings: prepared.kind == "generation",
    obstacles=(unless_kept, _needs_generator, _cache_obstacle),
    gain=lambda shares: 0.9,
    evidence=lambda shares: "With it, one graph of fixed shapes serves every token.",
)
GENERATION_MOVES = (STATIC_CACHE, *ON_OUR_CACHE, *_ON_A_TYPED_CACHE)
