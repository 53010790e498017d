"""Moves that spare Python and kernel launches."""

from __future__ import annotations

from dataclasses import replace

from compile_magic.backends.config import Config
from compile_magic.tune.moves.move import Move, needs_gpu, overhead_text, with_option

_WITH_GRAPHS = {None: "reduce-overhead", "max-autotune-no-cudagraphs": "max-autotune"}


def without_graphs(mode: str | None) -> str | None:
    return next((plain for plain, own in _WITH_GRAPHS.items() if own == mode), mode)


def _with_graphs(config: Config) -> Config | None:
    is_excluded = config.options.get("cpp_wrapper") or config.blocks or config.rewrites.is_graphed
    if config.mode not in _WITH_GRAPHS or is_excluded:
        return None
    return replace(config, mode=_WITH_GRAPHS[config.mode])


CUDA_GRAPHS = Move(
    name="CUDA graphs",
    apply=_with_graphs,
    is_in=lambda config: config.wants_cuda_graphs,
    obstacles=(needs_gpu,),
    gain=lambda shares: shares.overhead,
    evidence=overhead_text,
    is_customary=True,
)
CPP_WRAPPER = Move(
    name="the C++ wrapper",
    apply=lambda c: None if c.wants_cuda_graphs else with_option(c, "cpp_wrapper"),
    gain=lambda shares: 0.5 * shares.overhead,
    evidence=overhead_text,
    cost=2.0,
)
