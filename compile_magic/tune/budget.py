"""``--budget``: what is left of it, and what is set aside for the end of a search."""

from __future__ import annotations

import time
from dataclasses import dataclass

from compile_magic.benchmark.experiment import Experiment

_FINAL_ROUNDS, _FINAL_S, _FINALISTS = 20, 3.0, 4
_SHORT_FINAL_STEPS = 6
"""In eager steps: about what the fewest rounds for a verdict on a slow step take."""
_CHECK_STEPS = 30
"""About what the check of several steps takes beyond that of one, in eager steps."""
_MOST_CHECKING = 1 / 3
"""The largest share of a trial's time that its check takes with nothing to compile."""
_HANDING_OVER_S, _HANDING_OVER_SHARE = 2.0, 0.02
"""Kept twice: to end the trials, and to put the user's state back and word the report."""


@dataclass(frozen=True, kw_only=True)
class FinalBudget:
    """The time for the last timing, the profiles and the check. It can be sent to a worker."""

    start_s: float
    """By ``time.monotonic``."""
    whole_s: float
    timing_s: float
    checks_s: float
    profiling_s: float
    """What one profile takes."""
    profiles_s: float
    """What is kept for profiles."""

    def left_s(self) -> float:
        return self.start_s + self.whole_s - time.monotonic()

    def until_check_s(self) -> float:
        """What is left before the check must start."""
        return self.left_s() - self.checks_s

    def profiles_that_fit(self) -> int:
        return max(int(self.until_check_s() / self.profiling_s), 0)

    def spare_s(self) -> float:
        """What is left beyond the profiles and the check."""
        return self.until_check_s() - self.profiles_s


class Budget:
    """``start_s`` is by ``time.monotonic``."""

    def __init__(self, experiment: Experiment, start_s: float) -> None:
        self._experiment, self._start_s = experiment, start_s
        self.whole_s = experiment.settings.budget
        self._handing_over_s = min(_HANDING_OVER_S, _HANDING_OVER_SHARE * self.whole_s)
        self.profiling_s = 1.0
        """What the latest profile took."""
        self.best_s = self.best_check_s = 0.0
        """What the best compiled trial took, and its check."""

    def spent_s(self) -> float:
        return time.monotonic() - self._start_s

    def left_s(self) -> float:
        """For trials and the final timing together."""
        return self.whole_s - self._handing_over_s - self.spent_s()

    @property
    def checks_s(self) -> float:
        """For the winner's longer check, where the step changes state."""
        if not self._experiment.prepared.changes_state:
            return 0.0
        by_steps_s = _CHECK_STEPS * self._experiment.eager.measured.guess_s
        # A trial's check may have held a compile, which the longer one finds in the cache.
        return by_steps_s + min(self.best_check_s, _MOST_CHECKING * self.best_s)

    def _timing_s(self, share: float) -> float:
        round_s = _FINALISTS * self._experiment.eager.measured.guess_s
        wanted_s = self._experiment.settings.time or max(_FINAL_S, _FINAL_ROUNDS * round_s)
        return min(wanted_s, share * self.whole_s)

    def _short_timing_s(self) -> float:
        short_s = max(_FINAL_S, _SHORT_FINAL_STEPS * self._experiment.eager.measured.guess_s)
        return min(self._experiment.settings.time or short_s, self._timing_s(0.1))

    def _profiles_s(self) -> float:
        """The winner's. On a CPU also eager's again, since a CPU's speed drifts."""
        return self.profiling_s * (1 if self._experiment.prepared.accelerators else 2)

    def final(self) -> FinalBudget:
        """The last timing takes what is left, from a short one up to a fifth of the budget."""
        spare_s = self.left_s() - self._profiles_s() - self.checks_s
        return FinalBudget(
            start_s=time.monotonic(),
            whole_s=self.left_s(),
            timing_s=max(self._short_timing_s(), min(self._timing_s(0.2), spare_s)),
            checks_s=self.checks_s,
            profiling_s=self.profiling_s,
            profiles_s=self._profiles_s(),
        )

    def for_trials_s(self, *, with_profiles: bool = True, with_long_timing: bool = True) -> float:
        """Until a compiled trial has been timed, finishing one matters more than a profile."""
        results_s = self._handing_over_s + self.checks_s
        results_s += self._profiles_s() if self.best_s and with_profiles else 0.0
        timing_s = self._timing_s(0.1) if with_long_timing else self._short_timing_s()
        return self.left_s() - min(timing_s + results_s, self.whole_s / 2)
