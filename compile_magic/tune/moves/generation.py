"""The tuner's moves for transformers' ``generate``: a loop of our own, or a static cache alone."""

from __future__ import annotations

from dataclasses import replace

from compile_magic.backends.config import Config
from compile_magic.backends.rewrites import Decoding
from compile_magic.fast.decodable import unfit_for_a_loop
from compile_magic.fast.generation import takes_static_cache
from compile_magic.integrations import transformers
from compile_magic.settings import Settings
from compile_magic.step.prepare import PreparedStep
from compile_magic.tune.moves.move import (
    WORTH_A_TRY,
    Move,
    Tried,
    matmul_text,
    needs_gpu,
    overhead_text,
    unless_kept,
    with_option,
)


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


def _loop_obstacle(prepared: PreparedStep, settings: Settings) -> str | None:
    reason = unfit_for_a_loop(prepared.eager_run.whole.generator)
    return reason and f"It is not served, since {reason}."


def _with_decoding(config: Config, decoding: Decoding) -> Config | None:
    """Freezing would freeze the cache. A loop has its own graphs, and compiles no prompt."""
    is_loop = decoding is not Decoding.STATIC_CACHE
    is_excluded = config.freezes or (is_loop and (config.blocks or config.wants_cuda_graphs))
    return None if is_excluded or config.rewrites.decoding else config.rewritten(decoding=decoding)


def _needs_one_row(prepared: PreparedStep, settings: Settings) -> str | None:
    return None if prepared.eager_run.multiplies_one_row else "It is for one text at a time."


def _with_one_row(config: Config) -> Config | None:
    """With a cache that grows, launches take the time, and not the products."""
    rewrites = config.rewrites
    return config.rewritten(one_row=True) if rewrites.decoding and not rewrites.one_row else None


def _decode_loop(decoding: Decoding, *, on_gpu: bool) -> Move:
    return Move(
        name="decode loop",
        apply=lambda config: _with_decoding(config, decoding),
        is_listed=lambda prepared, settings: (
            prepared.kind == "generation" and (prepared.device.type == "cuda") == on_gpu
        ),
        obstacles=(unless_kept, _needs_generator, _loop_obstacle),
        gain=lambda shares: 0.95,
        evidence=overhead_text,
        # With no graphs, it pays only by the compile that it allows.
        tried=Tried.UNCOMPILED if on_gpu else Tried.COMPILED,
        is_customary=True,
    )


DECODE_LOOP = _decode_loop(Decoding.LOOP, on_gpu=False)
GRAPHED_DECODE_LOOP = _decode_loop(Decoding.GRAPHED_LOOP, on_gpu=True)
STATIC_CACHE = Move(
    name="static cache",
    apply=lambda config: _with_decoding(config, Decoding.STATIC_CACHE),
    is_listed=lambda prepared, settings: prepared.kind == "generation",
    obstacles=(unless_kept, _needs_generator, _cache_obstacle),
    gain=lambda shares: 0.9,
    evidence=lambda shares: "With it, one graph of fixed shapes serves every token.",
    is_customary=True,
)
ONE_ROW = Move(
    name="one-row kernels",
    apply=_with_one_row,
    is_listed=lambda prepared, settings: prepared.kind == "generation",
    obstacles=(needs_gpu, _needs_one_row),
    gain=lambda shares: max(0.3 * shares.matmul, WORTH_A_TRY),
    evidence=matmul_text,
    is_customary=True,
)
BLOCK_SIZES = replace(
    ONE_ROW,
    name="block sizes tuned",
    apply=lambda c: with_option(c, "max_autotune_pointwise") if c.rewrites.one_row else None,
    gain=lambda shares: WORTH_A_TRY,
    evidence=lambda shares: "Inductor times a few block sizes for each kernel of one row.",
    cost=1.2,
    is_customary=False,
)
GENERATION_MOVES = DECODE_LOOP, GRAPHED_DECODE_LOOP, STATIC_CACHE, ONE_ROW, BLOCK_SIZES
