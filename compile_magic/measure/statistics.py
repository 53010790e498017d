"""From paired samples to a speed-up, its interval and a verdict. Pure functions."""

from __future__ import annotations

import math
import random
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from compile_magic.report.model import Verdict

LEAST_GAP = 1.02
"""A smaller difference is not called faster or slower, however sure it is."""
SAME_WITHIN = 1.05
"""An interval inside this band, with no gap shown, means no difference."""

SLOW_STEP_S = 1.0
_FEWEST_ROUNDS = 3
_LEAST_ROUNDS = ((SLOW_STEP_S, _FEWEST_ROUNDS), (0.3, 5), (0.0, 10))
"""The fewest rounds for a verdict, by the least time that a call takes."""
_WIDE_GAP, _WIDE_GAP_S = 2.0, 20e-3
_RESAMPLES = 400
_BOOTSTRAP_FROM = 12
_BOOTSTRAP_UP_TO = 400
# Timing looks at its samples several times before it stops, and each look is a chance to be
# fooled. So a verdict must also pass a test at 0.2%, not only the 95% interval.
_STRICT = 0.002


@dataclass(frozen=True)
class Comparison:
    """How much faster one thing is than a baseline."""

    speedup: float
    interval: tuple[float, float] | None
    verdict: Verdict

    @property
    def half_width(self) -> float:
        """The interval's half-width, as a fraction of the speed-up."""
        if self.interval is None:
            return math.inf
        return math.sqrt(self.interval[1] / self.interval[0]) - 1


def _t_tail(t: float, freedom: int) -> float:
    """The two-sided tail of Student's t, by its finite series."""
    angle = math.atan(abs(t) / math.sqrt(freedom))
    odd = freedom % 2
    term, total = math.cos(angle) if odd else 1.0, 0.0
    for k in range(odd, freedom - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (k + 1) / (k + 2)
    inside = math.sin(angle) * total
    return 1 - ((angle + inside) * 2 / math.pi if odd else inside)


def t_quantile(tail: float, freedom: int) -> float:
    """The t beyond which, on either side, lies ``tail`` of the distribution."""
    low, high = 0.0, 1e4
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if _t_tail(middle, freedom) > tail else (low, middle)
    return high


def _sign_tail(ratios: Sequence[float], faster: bool) -> float:
    against = sum((ratio <= 0) if faster else (ratio >= 0) for ratio in ratios)
    count = len(ratios)
    if count > 1000:
        return 2 * statistics.NormalDist(count / 2, math.sqrt(count) / 2).cdf(against + 0.5)
    return float(2 * sum(math.comb(count, k) for k in range(against + 1)) / 2**count)


def _bootstrap(baseline: Sequence[float], other: Sequence[float]) -> tuple[float, float]:
    """The 95% range of the log speed-up about its estimate, resampling whole rounds."""
    generator, rounds = random.Random(0), range(len(baseline))
    size = min(len(baseline), _BOOTSTRAP_UP_TO)
    centre = math.log(statistics.median(baseline) / statistics.median(other))
    offsets = []
    for _ in range(_RESAMPLES):
        picks = generator.choices(rounds, k=size)
        medians = [statistics.median([side[i] for i in picks]) for side in (baseline, other)]
        offsets.append(math.log(medians[0] / medians[1]) - centre)
    cuts = statistics.quantiles(offsets, n=40)
    shrink = math.sqrt(size / len(baseline))
    return min(cuts[0], 0) * shrink, max(cuts[-1], 0) * shrink


def _is_wide_gap(one_s: Sequence[float], other_s: Sequence[float]) -> bool:
    """Whether every sample of one side is longer than all of the other's, by more than a stall."""
    quick_s, slow_s = sorted((one_s, other_s), key=max)
    return min(slow_s) >= max(_WIDE_GAP * max(quick_s), max(quick_s) + _WIDE_GAP_S)


def least_rounds(baseline_s: Sequence[float], other_s: Sequence[float]) -> int:
    """The fewest rounds for a verdict. A busy machine can stall one side in a few short rounds."""
    if _is_wide_gap(baseline_s, other_s):
        return _FEWEST_ROUNDS
    call_s = max(statistics.median(baseline_s), statistics.median(other_s))
    return next(rounds for least_s, rounds in _LEAST_ROUNDS if call_s >= least_s)


def compare(baseline_s: Sequence[float], other_s: Sequence[float]) -> Comparison:
    """Compare by the ratio of medians. Sample ``i`` of each side comes from the same round."""
    speedup = statistics.median(baseline_s) / statistics.median(other_s)
    count = len(baseline_s)
    if count < 2:
        return Comparison(speedup, None, "inconclusive")
    ratios = [math.log(a / b) for a, b in zip(baseline_s, other_s, strict=True)]
    faster = speedup > 1
    sure = _sign_tail(ratios, faster) < _STRICT or _is_wide_gap(baseline_s, other_s)
    if count >= _BOOTSTRAP_FROM:
        below, above = _bootstrap(baseline_s, other_s)
    else:
        error = statistics.stdev(ratios) / math.sqrt(count)
        above = error * t_quantile(0.05, count - 1)
        below = -above
    if not sure and count < 30:  # too few rounds for signs alone to be sure
        mean = statistics.fmean(ratios) * (1 if faster else -1)
        sure = mean > statistics.stdev(ratios) / math.sqrt(count) * t_quantile(_STRICT, count - 1)
    low, high = speedup * math.exp(below), speedup * math.exp(above)
    verdict: Verdict = "inconclusive"
    if count < least_rounds(baseline_s, other_s):
        return Comparison(speedup, (low, high), verdict)
    if sure and low > 1 and speedup >= LEAST_GAP:
        verdict = "faster"
    elif sure and high < 1 and speedup <= 1 / LEAST_GAP:
        verdict = "slower"
    elif low >= 1 / SAME_WITHIN and high <= SAME_WITHIN:
        verdict = "no_difference"
    return Comparison(speedup, (low, high), verdict)


def noise_of(samples_s: Sequence[float]) -> float:
    """The half-width of the interval for their median, as a fraction of it."""
    return compare(samples_s, [1.0] * len(samples_s)).half_width if samples_s else math.inf


def spread(samples_s: Sequence[float]) -> float:
    """The interquartile range over the median."""
    if len(samples_s) < 4:
        return 0.0
    low, middle, high = statistics.quantiles(samples_s, n=4)
    return (high - low) / middle


def break_even_calls(compile_s: float, eager_s: float, compiled_s: float) -> int | None:
    """The calls after which the time saved exceeds the time spent compiling."""
    return math.ceil(compile_s / (eager_s - compiled_s)) if compiled_s < eager_s else None
