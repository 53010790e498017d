"""The work of a search, done where its step is: in a worker, or else in the notebook's process."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from compile_magic.accuracy.check import Extent
from compile_magic.backends.config import Config
from compile_magic.benchmark.experiment import Experiment, Live, LiveVariant, frozen
from compile_magic.benchmark.method import ranked
from compile_magic.errors import CompileMagicError, first_line
from compile_magic.explain.texts import Texts
from compile_magic.explain.tuning import rejection
from compile_magic.explain.variant import described
from compile_magic.measure import arguments
from compile_magic.measure.measurements import Measurements, Stop, VariantMeasurements
from compile_magic.measure.statistics import LEAST_GAP, Comparison, compare, noise_of
from compile_magic.measure.step_facts import abilities_of
from compile_magic.runtime import devices
from compile_magic.runtime.deadline import OutOfTime, deadline
from compile_magic.runtime.progress import RunStage, Update
from compile_magic.tune import replays, shares
from compile_magic.tune.attempts import TrialResult, TrialState
from compile_magic.tune.bounds import Bounds
from compile_magic.tune.budget import FinalBudget
from compile_magic.tune.shares import Shares

SHORT_TIMING_S = 0.5
_MOST_FOR_A_VERDICT_S = 2.0
"""A trial's own timing is reported if the budget ends before the last one does."""
_SHORT_STEP_S = 0.1
"""Under this, a sample may hold several steps, and so needs a good guess at their time."""
_LEAST_EMULATED_GAIN = 1.1
"""What eager must gain from a dtype, on a CPU that has no instructions for it."""
_MOST_DRIFT = 0.1
_NO_MEMORY = "out of memory"
"""Torch raises errors of several classes for it, and the compiler wraps them."""
_TRIALS_CHECK = Extent(most_steps=1, spare_s=1.0)


@dataclass(frozen=True)
class Found:
    """One answer of ``Trials``."""

    run: Measurements | None = None
    outcome: TrialResult | None = None
    shares: Shares | None = None
    recordings: Sequence[arguments.Recording] = ()
    """The arguments of the kernels in ``run``, for the lab."""


def against(baseline: Live[Any, Any], other: Live[Any, Any]) -> Comparison:
    """Both must come from the same timing."""
    if baseline.measured.samples is None or other.measured.samples is None:
        return Comparison(0.0, None, "inconclusive")
    return compare(baseline.measured.samples.times_s, other.measured.samples.times_s)


def _ran_out_of_memory(variant: VariantMeasurements, reason: str | None) -> bool:
    in_check = variant.check is not None and variant.check.ran_out_of_memory
    said = reason, variant.failure.message if variant.failure else None
    return in_check or any(_NO_MEMORY in text for text in filter(None, said))


class Trials:
    """Each method that yields is one request, and those are its answers."""

    def __init__(
        self,
        experiment: Experiment,
        eager_peak_bytes: int | None,
        alone: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
        paused_s: Callable[[], float] = float,
    ) -> None:
        """``alone`` pauses the other workers, and ``paused_s`` tells how long this one was."""
        self._experiment, self._alone, self._paused_s = experiment, alone, paused_s
        self._bounds = Bounds(experiment, eager_peak_bytes)
        self._held: dict[str, LiveVariant] = {}

    def release_memory(self) -> None:
        """Call it before a compile or a wait. Another worker may need what the allocator keeps."""
        for device in self._experiment.prepared.accelerators:
            devices.release_unused(device)

    def _awake_s(self) -> float:
        """A clock that stands still while this worker is paused."""
        return time.monotonic() - self._paused_s()

    def _compiled(self, config: Config, limit_s: float) -> LiveVariant:
        self.release_memory()
        start_s = self._awake_s()
        variant = self._experiment.compile(config, timeout_s=limit_s)
        awake_s = self._awake_s() - start_s
        # A pause may fall in the compile or beside it, so it cannot simply be taken off.
        if (warm_up := variant.measured.warm_up) and 0 < awake_s < warm_up.extra_s:
            share = awake_s / warm_up.extra_s
            phases_s = variant.runner.capture.phases_s
            phases_s.update({phase: time_s * share for phase, time_s in phases_s.items()})
            variant.note(warm_up=replace(warm_up, extra_s=warm_up.extra_s * share))
        return variant

    def _time(self, variant: LiveVariant, to_beat: float | None = None) -> Comparison:
        """Briefly, and for longer if that leaves open whether it beats a speed-up."""
        with self._alone():
            if self._experiment.eager.measured.guess_s < _SHORT_STEP_S:
                self._experiment.time([variant], repeat=2)  # beside others, it seemed slower
            for budget_s in (SHORT_TIMING_S, 3 * SHORT_TIMING_S):
                self._experiment.time([variant], budget_s=budget_s, most_s=_MOST_FOR_A_VERDICT_S)
                result = against(self._experiment.baseline, variant)
                low, high = result.interval or (0.0, math.inf)
                if not (result.half_width > LEAST_GAP - 1 and low / 1.2 < (to_beat or low) < high):
                    break
        return result

    def _without_compiling(self, config: Config) -> TrialResult | None:
        """Eager shows a rewrite's error at once, and whether a CPU only emulates its dtype."""
        experiment, update = self._experiment, Update(RunStage.TRYING_EAGERLY, config.label)
        experiment.progress(update)
        found, prepared = self._bounds.uncompiled(config), experiment.prepared
        error = found.error if found and math.isfinite(found.error) else None
        if reason := self._bounds.beyond_max_error(found, share=1.0):
            return TrialResult(TrialState.REJECTED, reason, error=error)
        is_native = prepared.accelerators or abilities_of(prepared.device).bfloat16
        if is_native or not (dtype := config.rewrites.dtype) or len(config.rewrites.lossy) > 1:
            return None
        speedup = self._time(uncompiled := experiment.compile(config.uncompiled(), update)).speedup
        experiment.drop(uncompiled)
        if speedup >= _LEAST_EMULATED_GAIN:
            return None
        reason = f"This CPU emulates {dtype}: eager has {speedup:.2f}× its speed in it."
        return TrialResult(TrialState.SLOW_UNCOMPILED, reason, error=error)

    def _made(self, config: Config, limit_s: float) -> tuple[LiveVariant, str | None, float]:
        """Compile and check a configuration, and measure its memory.

        Returns it, the reason why the tuner must reject it if there is one, and its check's time.
        """
        end_s, experiment = time.monotonic() + limit_s, self._experiment
        self._held[config.label] = variant = self._compiled(config, limit_s)
        if (failure := variant.measured.failure) and failure.stop is Stop.TOO_LONG:
            raise OutOfTime
        with deadline(max(end_s - time.monotonic(), limit_s / 2)):
            start_s = self._awake_s()
            experiment.check([variant], _TRIALS_CHECK)
            check_s = self._awake_s() - start_s
            reason = self._bounds.error(variant) if variant.measured.can_win else None
        reason = replays.unserved(variant.runner) or reason
        if variant.measured.can_win and reason is None:
            self._bounds.measure_peak(variant)
        return variant, reason, check_s

    def _judged(self, config: Config, limit_s: float, to_beat: float | None) -> Found:
        variant, reason, check_s = self._made(config, limit_s)
        result = self._time(variant, to_beat) if variant.measured.can_win and not reason else None
        measured, is_timed = frozen(variant), variant.measured.can_win and not reason
        error = measured.deviation.error if measured.deviation else math.nan
        too_large = self._bounds.memory(measured) if is_timed else None
        outcome = TrialResult(
            TrialState.TIMED if is_timed else TrialState.REJECTED,
            (too_large or "") if is_timed else reason or rejection(measured),
            against_baseline=result if is_timed else None,
            median_s=measured.guess_s,
            median_noise=noise_of(measured.samples.times_s if measured.samples else ()),
            error=error if math.isfinite(error) else None,
            peak_memory_bytes=measured.peak_memory_bytes,
            fits=too_large is None,
            compile_s=measured.compile_s,
            check_s=check_s,
            is_whole=measured.status not in ("failed", "not_compiled", "partial"),
            ran_out_of_memory=_ran_out_of_memory(measured, reason),
            capture=measured.capture,
        )
        return Found(self._experiment.measurements([variant]), outcome)

    def attempt(
        self,
        config: Config,
        changes_answer: bool,
        limit_s: float,
        to_beat: float | None,
        keep: Collection[str],
    ) -> Iterator[Found]:
        """Try one configuration, after dropping those held that are not to ``keep``."""
        for label in self._held.keys() - set(keep):
            self._experiment.drop(self._held.pop(label))
        start_s = time.monotonic()
        try:
            with deadline(limit_s):
                outcome = self._without_compiling(config) if changes_answer else None
            left_s = limit_s - (time.monotonic() - start_s)
            found = Found(outcome=outcome) if outcome else self._judged(config, left_s, to_beat)
        except OutOfTime:
            found = Found(outcome=TrialResult(TrialState.STOPPED))
        except CompileMagicError:
            raise
        except Exception as error:  # such as running out of memory
            outcome = TrialResult(TrialState.REJECTED, first_line(error))
            found = Found(outcome=replace(outcome, ran_out_of_memory=_NO_MEMORY in str(error)))
        if found.run is None and config.label in self._held:
            self._experiment.drop(self._held.pop(config.label))
        self._experiment.prepared.guard.restore()
        yield found

    def compile_for_check(self, config: Config) -> Iterator[Found]:
        """For a trial in another worker, which meets and reports any error by itself."""
        with contextlib.suppress(Exception):
            self._experiment.compile_for_check(config)
        self._experiment.prepared.guard.restore()
        yield from ()

    def profile(self, label: str, before: Shares, before_s: float) -> Iterator[Found]:
        """Where the new best's time goes. ``before`` are the shares of a step of ``before_s``."""
        variant = self._held[label]
        with self._alone():
            self._experiment.profile([variant], with_eager=False)
        run = self._experiment.measurements([variant])
        shown = described(run.variants[0], run, None, Texts()).variant
        shapes = len(variant.measured.check.shapes) if variant.measured.check else 1
        found = replace(shares.of_variant(shown, before, before_s), input_shapes=shapes)
        yield Found(run, shares=found)

    def _in_order(self, variants: Sequence[LiveVariant]) -> list[LiveVariant]:
        """Those that fit by speed, and then the rest by their memory."""

        def bytes_if_too_many(variant: LiveVariant) -> float:
            measured = variant.measured
            return (measured.peak_memory_bytes or math.inf) if self._bounds.memory(measured) else 0

        return sorted(
            ranked(variants), key=lambda v: (not v.measured.can_win, bytes_if_too_many(v))
        )

    def _timed_afresh(self, variants: list[LiveVariant], budget: FinalBudget) -> list[LiveVariant]:
        """The best first. That one is chosen before the timing that it reports."""
        experiment, repeat = self._experiment, self._experiment.settings.repeat
        timing_s, spare_s = budget.timing_s, budget.spare_s

        def most_s() -> float:
            """With no verdict nothing wins, so that comes before the profiles."""
            return budget.until_check_s() - SHORT_TIMING_S

        def time_for(budget_s: float) -> None:
            experiment.time(variants, repeat=repeat, budget_s=budget_s, most_s=most_s())

        time_for(timing_s)
        first, fastest = variants[0], self._in_order(variants)[0]
        if not first.measured.runs or against(first, fastest).speedup >= LEAST_GAP:
            variants = self._in_order(variants)  # that timing made a choice, so it is not reported
            time_for(min(max(spare_s(), SHORT_TIMING_S), timing_s))
        is_unsure = against(experiment.baseline, variants[0]).verdict == "inconclusive"
        if is_unsure and variants[0].measured.runs and most_s() > timing_s:
            time_for(min(most_s(), 3 * timing_s))
        return variants[:1] + self._in_order(variants[1:])

    def _profile_as_timed(self, variants: Sequence[LiveVariant], *, with_eager: bool) -> None:
        """Profile those that have no profile, or on a CPU a stale one.

        A CPU's speed drifts, and an older profile would show that as time outside kernels.
        """
        experiment = self._experiment

        def is_stale(side: Live[Any, Any]) -> bool:
            then_s = None if experiment.prepared.accelerators else side.profiled_step_s
            return then_s is not None and abs(side.measured.guess_s / then_s - 1) > _MOST_DRIFT

        if is_stale(experiment.eager):
            experiment.eager.note(ops=None, trace=None)
        if running := [variant for variant in variants if variant.measured.runs]:
            due = [v for v in running if v.measured.profile is None or is_stale(v)]
            experiment.profile(due, with_eager=with_eager)

    def finish(
        self, finalists: Sequence[tuple[Config, float]], budget: FinalBudget
    ) -> Iterator[Found]:
        """Time the finalists afresh, profile them and check them further, answering after each.

        Each comes with what it would take to compile again. All but the first are left out where
        time is short.
        """
        experiment, spare_s = self._experiment, budget.spare_s
        for index, (config, again_s) in enumerate(finalists):
            needed_s = again_s + budget.timing_s + budget.profiling_s + budget.checks_s
            if config.label not in self._held and (not index or spare_s() > needed_s):
                with contextlib.suppress(OutOfTime):
                    self._made(config, spare_s() - budget.timing_s if index else math.inf)
        held = (self._held.get(config.label) for config, _ in finalists)
        first, *others = filter(None, held)
        variants = [first, *(variant for variant in others if variant.measured.can_win)]
        variants = self._timed_afresh(variants, budget)
        yield Found(experiment.measurements(variants))
        on_cpu = not experiment.prepared.accelerators
        if not budget.checks_s or budget.profiles_that_fit():  # the check matters more
            self._profile_as_timed(variants[:1], with_eager=on_cpu)
            yield Found(experiment.measurements(variants))
        if (count := budget.profiles_that_fit()) > 1 and (len(variants) > 1 or not on_cpu):
            self._profile_as_timed(variants[:count], with_eager=True)
            yield Found(experiment.measurements(variants))
        checked, needed_s = [], 0.0
        for variant in variants:  # as a trial, each was checked on its first step alone
            if experiment.prepared.changes_state and variant.measured.can_win:
                if needed_s and needed_s > budget.left_s():
                    continue
                start_s = time.monotonic()
                experiment.check([variant])
                needed_s = time.monotonic() - start_s if variant.measured.can_win else needed_s
            checked.append(variant)
            in_order = sorted(checked, key=lambda variant: not variant.measured.can_win)
            recordings = arguments.kept_for([own.runner.capture for own in checked])
            yield Found(experiment.measurements(in_order), recordings=recordings)
