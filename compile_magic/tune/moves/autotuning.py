"""Moves that let Inductor time several kernels for each op."""

from __future__ import annotations

from dataclasses import replace

from compile_magic.backends.config import Config
from compile_magic.measure.step_facts import abilities_of
from compile_magic.report.units import count
from compile_magic.settings import Settings
from compile_magic.step.prepare import PreparedStep
from compile_magic.tune.moves.move import (
    Move,
    needs_gpu,
    needs_inference,
    products_text,
    with_option,
)

_WITH_AUTOTUNING = {None: "max-autotune-no-cudagraphs", "reduce-overhead": "max-autotune"}
_S_PER_SHAPE = 6.0


def _with_autotuning(config: Config) -> Config | None:
    if config.mode not in _WITH_AUTOTUNING:
        return None
    included = ("coordinate_descent_tuning", True)
    options = dict(item for item in config.options.items() if item != included)
    return replace(config, mode=_WITH_AUTOTUNING[config.mode], options=options)


def _obstacle(prepared: PreparedStep, settings: Settings) -> str | None:
    if not abilities_of(prepared.device).autotunes_products:
        return "Inductor does not autotune matrix products on a GPU with fewer than 68 SMs."
    if prepared.device.type == "cpu" and needs_inference(prepared, settings):
        return "On a CPU, Inductor autotunes only products with frozen weights."
    return None


COORDINATE_DESCENT = Move(
    name="coordinate descent",
    apply=lambda config: with_option(config, "coordinate_descent_tuning"),
    obstacles=(needs_gpu,),
    gain=lambda shares: 0.15 * shares.fusible,
    evidence=lambda shares: f"Generated kernels take {shares.fusible:.0%} of the step.",
    cost=2.5,
)
MAX_AUTOTUNE = Move(
    name="max-autotune",
    apply=_with_autotuning,
    obstacles=(_obstacle,),
    gain=lambda shares: 0.15 * shares.matmul + 0.05 * (shares.convolution + shares.fusible),
    evidence=lambda shares: (
        f"{products_text(shares)} They have {count(shares.product_shapes, 'shape')} to tune."
    ),
    cost=2.5,
    more_s=lambda shares: _S_PER_SHAPE * shares.product_shapes,
)
