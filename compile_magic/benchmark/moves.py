"""The changes that the tuner can make to a configuration: where each applies, and its promise.

Gains and costs are rough guesses. They only order the search: every figure shown is measured.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from compile_magic.backends import layout
from compile_magic.backends.config import Config
from compile_magic.benchmark.shares import Shares
from compile_magic.measure.step_facts import abilities_of
from compile_magic.report.units import count
from compile_magic.settings import Settings
from compile_magic.step import blocks
from compile_magic.step.prepare import PreparedStep

_WITH_GRAPHS = {None: "reduce-overhead", "max-autotune-no-cudagraphs": "max-autotune"}
_WITHOUT_GRAPHS = {mode: without for without, mode in _WITH_GRAPHS.items()}
_WITH_AUTOTUNING = {None: "max-autotune-no-cudagraphs", "reduce-overhead": "max-autotune"}
_AUTOTUNING_S_PER_SHAPE = 6.0
_USUAL_COMPILE_S = 10.0
Obstacle = Callable[[PreparedStep, Settings], str | None]


@dataclass(frozen=True, kw_only=True)
class Move:
    name: str
    apply: Callable[[Config], Config | None]
    """None if the configuration has it already, or has something that takes its place."""
    obstacle: Obstacle = lambda prepared, settings: None
    """Why it cannot be used on this step at all."""
    gain: Callable[[Shares], float]
    """The fraction of the step that it may save."""
    evidence: Callable[[Shares], str]
    cost: float = 1.0
    """In plain compiles."""
    more_s: Callable[[Shares], float] = lambda shares: 0.0
    """What it takes beyond those."""
    is_listed: Callable[[PreparedStep, Settings], bool] = lambda prepared, settings: True
    """False if it has nothing to do with this kind of step, or was not asked for."""
    saves_memory: bool = False
    is_in: Callable[[Config], bool] = lambda config: False
    """For one that a trial may have without its being made as a move of its own."""

    def worth(self, shares: Shares) -> float:
        """Its gain for the time that it takes."""
        return self.gain(shares) / (self.cost + self.more_s(shares) / _USUAL_COMPILE_S)


def rewriting(name: str, value: Any) -> Callable[[Config], Config | None]:
    return lambda c: None if getattr(c.rewrites, name) else c.rewritten(**{name: value})


def any_of(*obstacles: Obstacle) -> Obstacle:
    return lambda prepared, settings: next(
        filter(None, (obstacle(prepared, settings) for obstacle in obstacles)), None
    )


def unless_kept(prepared: PreparedStep, settings: Settings) -> str | None:
    return "--keep cannot bind it without changing your own model." if settings.keep else None


def _with_option(config: Config, option: str) -> Config | None:
    if option in config.all_options:  # also where the user turned it off
        return None
    return replace(config, options=dict(sorted({**config.options, option: True}.items())))


def _with_graphs(config: Config) -> Config | None:
    if config.mode not in _WITH_GRAPHS or config.options.get("cpp_wrapper") or config.blocks:
        return None
    return replace(config, mode=_WITH_GRAPHS[config.mode])


def _in_blocks(config: Config) -> Config | None:
    """Under CUDA graphs, a block's call would overwrite what the block before it gave."""
    mode = _WITHOUT_GRAPHS.get(config.mode or "", config.mode)
    return None if config.blocks else replace(config, blocks=True, mode=mode).rewritten(mask=False)


def _with_autotuning(config: Config) -> Config | None:
    if config.mode not in _WITH_AUTOTUNING:
        return None
    included = ("coordinate_descent_tuning", True)
    options = dict(item for item in config.options.items() if item != included)
    return replace(config, mode=_WITH_AUTOTUNING[config.mode], options=options)


def needs_gpu(prepared: PreparedStep, settings: Settings) -> str | None:
    return None if prepared.device.type == "cuda" else "It needs a CUDA GPU."


def _needs_fixed_weights(prepared: PreparedStep) -> str | None:
    if prepared.kind == "training":
        return "It is for inference only."
    models = prepared.models
    if any(prepared.guard.changes(t) for m in models for t in (*m.parameters(), *m.buffers())):
        return "The step changes the model's weights or buffers. Call .eval() first."
    return None


def needs_inference(prepared: PreparedStep, settings: Settings) -> str | None:
    if prepared.kind != "training" and prepared.eager_run.builds_autograd_graph:
        return "It needs gradients off: put the call in torch.no_grad()."
    return _needs_fixed_weights(prepared)


def _freezing_obstacle(prepared: PreparedStep, settings: Settings) -> str | None:
    """An index into a frozen cache goes out of range, which on a GPU ends the CUDA context."""
    if prepared.has_static_cache:
        return "It would freeze the static cache too."
    return needs_inference(prepared, settings)


def _layout_obstacle(prepared: PreparedStep, settings: Settings) -> str | None:
    if not layout.convertible(prepared):
        return "The model has no convolution weights to convert."
    return _needs_fixed_weights(prepared) or unless_kept(prepared, settings)


def _blocks_obstacle(prepared: PreparedStep, settings: Settings) -> str | None:
    if not blocks.stacks_of(prepared):
        return "The model is not made of repeated blocks of one shape."
    return unless_kept(prepared, settings)


def _autotuning_obstacle(prepared: PreparedStep, settings: Settings) -> str | None:
    if not abilities_of(prepared.device).autotunes_products:
        return "Inductor does not autotune matrix products on a GPU with fewer than 68 SMs."
    if prepared.device.type == "cpu" and needs_inference(prepared, settings):
        return "On a CPU, Inductor autotunes only products with frozen weights."
    return None


def overhead_text(shares: Shares) -> str:
    return f"Python and launches take {shares.overhead:.0%} of the step."


def _generated(shares: Shares) -> str:
    said = f"Generated kernels take {shares.fusible:.0%} of the step."
    products = f" For one sequence it also generates the products, which take {shares.matmul:.0%}."
    return said + products * shares.decodes


def products_text(shares: Shares) -> str:
    return f"Matrix products and convolutions take {shares.products:.0%} of the step."


CUDA_GRAPHS = Move(
    name="CUDA graphs",
    apply=_with_graphs,
    is_in=lambda config: config.wants_cuda_graphs,
    obstacle=needs_gpu,
    gain=lambda shares: shares.overhead,
    evidence=overhead_text,
)
BLOCKS = Move(
    name="blocks only",
    apply=_in_blocks,
    obstacle=_blocks_obstacle,
    gain=lambda shares: 0.8 * shares.lost_attention,  # else it comes last, or as a way out
    evidence=lambda shares: (
        "Attention lost its fused kernel, perhaps to a mask that is made outside the blocks."
        if shares.lost_attention
        else "It shortens the compile."
    ),
    cost=0.4,
)
DYNAMIC = Move(
    name="dynamic shapes",
    apply=lambda config: replace(config, dynamic=True) if config.dynamic is None else None,
    is_listed=lambda prepared, settings: prepared.kind != "generation",
    gain=lambda shares: 0.1 * (shares.input_shapes > 1),
    evidence=lambda shares: f"The step's inputs come in {count(shares.input_shapes, 'shape')}.",
)
MOVES = (
    CUDA_GRAPHS,
    Move(
        name="freezing",
        apply=lambda c: None if c.rewrites.static_cache else _with_option(c, "freezing"),
        obstacle=_freezing_obstacle,
        gain=lambda shares: 0.3 * shares.products + 0.15 * (shares.products > 0),
        evidence=products_text,
    ),
    Move(
        name="channels-last",
        # Freezing lays the weights out by itself.
        apply=lambda c: None if c.channels_last or c.freezes else replace(c, channels_last=True),
        obstacle=_layout_obstacle,
        gain=lambda shares: 0.14 * shares.convolution,
        evidence=lambda shares: f"Convolutions take {shares.convolution:.0%} of the step.",
    ),
    Move(
        name="the C++ wrapper",
        apply=lambda c: None if c.wants_cuda_graphs else _with_option(c, "cpp_wrapper"),
        gain=lambda shares: 0.5 * shares.overhead,
        evidence=overhead_text,
        cost=2.0,
    ),
    Move(
        name="coordinate descent",
        apply=lambda config: _with_option(config, "coordinate_descent_tuning"),
        obstacle=needs_gpu,
        gain=lambda shares: 0.15 * shares.fusible + 0.25 * shares.matmul * shares.decodes,
        evidence=_generated,
        cost=2.5,
    ),
    Move(
        name="max-autotune",
        apply=_with_autotuning,
        obstacle=_autotuning_obstacle,
        gain=lambda shares: 0.15 * shares.matmul + 0.05 * (shares.convolution + shares.fusible),
        evidence=lambda shares: (
            f"{products_text(shares)} They have {count(shares.product_shapes, 'shape')} to tune."
        ),
        cost=2.5,
        more_s=lambda shares: _AUTOTUNING_S_PER_SHAPE * shares.product_shapes,
    ),
    BLOCKS,
)
