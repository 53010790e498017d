"""Say how near a tuned step is to what the hardware can do, so that one knows when to stop."""

from __future__ import annotations

from collections.abc import Iterator

from compile_magic.measure.measurements import Measurements
from compile_magic.report.model import Variant

_LEAST_SHARE, _MOST_SHARE = 0.005, 1.05
"""Over the most, the work was not done as it was counted: a cache held the weights, say."""


def _shares(step_s: float, run: Measurements) -> Iterator[tuple[float, str]]:
    """Each is a share of one of the device's limits, with its words."""
    ops, rewrites = run.eager.ops or (), run.variants[0].rewrites
    if any(technique.kind == "quantization" for technique in rewrites.techniques):
        return
    if run.arithmetic_ceiling is not None:
        kind, most_per_s = run.arithmetic_ceiling
        share = sum(op.operations for op in ops) / step_s / most_per_s
        yield share, f"its products use {{}} of the arithmetic that a large one in {kind} gets here"
    if most_per_s := run.environment.bandwidth_bytes_per_s or 0.0:
        read_bytes = sum(op.weight_bytes for op in ops) / (2 if rewrites.dtype else 1)
        yield read_bytes / step_s / most_per_s, "reading its weights uses {} of the memory's speed"


def limit_text(winner: Variant, run: Measurements) -> str:
    """A sentence on the GPU's busy share and the nearer limit. It is empty if neither is known."""
    if not winner.median_s:
        return ""
    parts = []
    if run.step.on_accelerator and winner.split and winner.split.kernel_s:
        busy = min(winner.split.kernel_s / winner.median_s, 1)
        parts.append(f"the GPU is busy for {busy:.0%} of the step")
    shares = (item for item in _shares(winner.median_s, run) if item[0] <= _MOST_SHARE)
    share, words = max(shares, default=(0.0, ""))
    if share >= _LEAST_SHARE:
        parts.append(words.format(f"about {min(share, 1):.0%}"))
    return f"As for the hardware, {', and '.join(parts)}." if parts else ""
