"""Short timings of a trial against the best before it."""

from __future__ import annotations

import math
from typing import Any

from compile_magic.benchmark.experiment import Experiment, Live, LiveVariant
from compile_magic.measure.statistics import LEAST_GAP, Comparison, compare

SHORT_TIMING_S = 0.5
_UNSURE_GAP = 1.2
"""What a trial must gain where a short timing is too noisy to show that it is faster."""


def against(baseline: Live[Any, Any], other: Live[Any, Any]) -> Comparison:
    """Both must come from the same timing."""
    if baseline.measured.samples is None or other.measured.samples is None:
        return Comparison(0.0, None, "inconclusive")
    return compare(baseline.measured.samples.times_s, other.measured.samples.times_s)


def duel(experiment: Experiment, best: LiveVariant | None, variant: LiveVariant) -> Comparison:
    """It is repeated for longer if it is unclear, unless one side is far ahead."""
    for budget_s in (SHORT_TIMING_S, 3 * SHORT_TIMING_S):
        experiment.time([*filter(None, [best]), variant], budget_s=budget_s)
        result = against(best or experiment.baseline, variant)
        low, high = result.interval or (0.0, math.inf)
        is_lopsided = low > _UNSURE_GAP or high < 1 / _UNSURE_GAP
        if best is None or result.verdict != "inconclusive" or is_lopsided:
            break
    return result


def takes_over(result: Comparison, is_preferred: bool) -> bool:
    """Of two that are level the plainer is kept: it compiles sooner, and has fewer catches."""
    if is_preferred:
        return result.speedup >= 1 / LEAST_GAP
    shown = result.interval is not None and result.interval[0] > 1
    return result.speedup >= (LEAST_GAP if shown else _UNSURE_GAP)
