"""Where a step's time goes, as the fractions that the tuner chooses its next move by."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from compile_magic.compiler.observed import TracedOp
from compile_magic.explain.kernels import category_of
from compile_magic.report.model import Kernel, TrainingSplit, Variant


@dataclass(frozen=True, kw_only=True)
class Shares:
    """The defaults stand in where there is no profile, and rule no move out."""

    overhead: float = 0.3
    """Python, guards and launches."""
    matmul: float = 0.3
    convolution: float = 0.3
    fusible: float = 0.3
    """Pointwise ops and reductions, for which Inductor writes its own kernels."""
    attention: float = 0.0
    lost_attention: float = 0.0
    """Batched products and softmaxes, where eager ran fused attention and compiled code none."""
    eager_fuses_attention: bool = False
    optimizer: float = 0.0
    loss: float = 0.0
    """Eager ops between the targets and the optimizer, forward and backward."""
    product_shapes: int = 0
    """The distinct matrix products and convolutions, each of which autotuning would time."""
    input_shapes: int = 1
    """The sets of shapes that one step gives the target."""
    decodes: bool = False
    """Whether the step makes one token a call, so that its products have few rows."""

    @property
    def products(self) -> float:
        return min(self.matmul + self.convolution, 1.0)

    def without_overhead(self) -> Shares:
        """As they would be in a CUDA graph."""
        kernels = "matmul", "convolution", "fusible", "attention", "lost_attention", "loss"
        scaled: Any = {n: getattr(self, n) / max(1 - self.overhead, 0.01) for n in kernels}
        return replace(self, overhead=0.0, **scaled)


def _shares(times_s: Iterable[tuple[str, float]], step_s: float) -> Shares:
    by_category: dict[str, float] = {}
    for category, time_s in times_s:
        by_category[category] = by_category.get(category, 0) + time_s
    kernel_s = sum(by_category.values())
    whole_s = max(step_s, kernel_s)
    matmul_s, convolution_s, attention_s = (
        by_category.get(name, 0) for name in ("matmul", "convolution", "attention")
    )
    return Shares(
        overhead=1 - kernel_s / whole_s,
        matmul=matmul_s / whole_s,
        convolution=convolution_s / whole_s,
        attention=attention_s / whole_s,
        fusible=(kernel_s - matmul_s - convolution_s - attention_s) / whole_s,
    )


def _loss_s(ops: Sequence[TracedOp]) -> float:
    total_s, follows_target = 0.0, False
    for op in ops:
        if op.in_target or op.is_backward:
            follows_target = not op.is_backward
        total_s += op.span.time_s * (not op.in_target and (follows_target or op.is_backward))
    return total_s


def _optimizer(parts: TrainingSplit | None) -> float:
    if parts is None or not parts.optimizer_s:
        return 0.0
    return parts.optimizer_s / (parts.forward_s + parts.backward_s + parts.optimizer_s)


def of_eager(ops: Sequence[TracedOp], step_s: float, parts: TrainingSplit | None = None) -> Shares:
    shares = _shares(((category_of(op.name), op.span.time_s) for op in ops), step_s)
    loss = min(_loss_s(ops) / step_s, 1.0)
    return replace(
        shares, loss=loss, optimizer=_optimizer(parts), eager_fuses_attention=shares.attention > 0
    )


def _lost_attention(kernels: Sequence[Kernel], step_s: float) -> float:
    # For one row, Inductor is asked to write the attention op as reductions.
    written = (op for kernel in kernels if kernel.category == "reduction" for op in kernel.ops)
    if "attention" in (*(kernel.category for kernel in kernels), *map(category_of, written)):
        return 0.0
    parts = (k for k in kernels if any("bmm" in op or "softmax" in op for op in k.ops))
    return min(sum(kernel.time_s or 0 for kernel in parts) / step_s, 1.0)


def of_variant(variant: Variant, before: Shares, before_s: float) -> Shares:
    """``before`` are those of a step that took ``before_s``. They stay where nothing was timed."""
    times_s = [(k.category, k.time_s) for k in variant.kernels if k.time_s is not None]
    if not times_s or variant.median_s is None:
        return before
    known_s = sum(time_s for _, time_s in times_s)
    left_eager_s = max(((variant.split and variant.split.kernel_s) or 0) - known_s, 0)
    optimizer = _optimizer(variant.training)
    return replace(
        _shares([*times_s, ("other", left_eager_s)], variant.median_s),
        lost_attention=_lost_attention(variant.kernels, variant.median_s)
        * before.eager_fuses_attention,
        eager_fuses_attention=before.eager_fuses_attention,
        optimizer=optimizer,
        loss=min(before.loss * before_s / variant.median_s, 1 - optimizer),
        product_shapes=sum(k.category in ("matmul", "convolution") for k in variant.kernels),
        input_shapes=before.input_shapes,
        decodes=before.decodes,
    )
