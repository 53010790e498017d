"""``--tune``: climb from the best configuration so far, by the move that its profile favours."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from compile_magic.backends.config import Config
from compile_magic.backends.eager import Eager
from compile_magic.benchmark import shares
from compile_magic.benchmark.experiment import Experiment, Live, LiveVariant, experiment_on, frozen
from compile_magic.benchmark.method import Result, concluded, ranked
from compile_magic.benchmark.moves import BLOCKS, CUDA_GRAPHS, MOVES, Move
from compile_magic.compiler.features import optional
from compile_magic.errors import SettingsError
from compile_magic.explain.texts import Texts
from compile_magic.explain.tuning import rejection
from compile_magic.explain.variant import described
from compile_magic.measure import profiles, timing
from compile_magic.measure.clock import clock_for
from compile_magic.measure.statistics import LEAST_GAP, Comparison, compare
from compile_magic.measure.timing import Samples
from compile_magic.report.model import Trial, Tuning
from compile_magic.runtime.deadline import OutOfTime, deadline
from compile_magic.runtime.progress import Doing, Progress, Update
from compile_magic.settings import Settings
from compile_magic.state.modes import Modes
from compile_magic.step.definition import Step

SHORT_TIMING_S = 0.5
_LEAST_GAIN = 0.04
_SURE_GAIN = 0.15
"""A cheap move that promises this much goes ahead of the plain modes."""
_UNSURE_GAP = 1.2
"""What a candidate must gain where a short timing is too noisy to show that it is faster."""
_COMPILE_S_PER_OP = 0.08
_FINAL_ROUNDS = 20
_FINAL_S = 3.0


@dataclass(frozen=True)
class _Candidate:
    config: Config
    reason: str
    move: Move | None = None
    """None for a plain mode."""

    @property
    def cost(self) -> float:
        return self.move.cost if self.move else 1.0


def _against(baseline: Live[Any, Any], other: Live[Any, Any]) -> Comparison:
    """Both must come from the same timing."""
    if baseline.measured.samples is None or other.measured.samples is None:
        return Comparison(0.0, None, "inconclusive")
    return compare(baseline.measured.samples.times_s, other.measured.samples.times_s)


def _is_lopsided(duel: Comparison) -> bool:
    """Whether a duel needs no more rounds, although they are too few for a verdict."""
    low, high = duel.interval or (0.0, math.inf)
    return low > _UNSURE_GAP or high < 1 / _UNSURE_GAP


def _takes_over(duel: Comparison, is_plain: bool) -> bool:
    """Of two that are level the plainer is kept: it compiles sooner, and has fewer catches."""
    if is_plain:
        return duel.speedup >= 1 / LEAST_GAP
    shown = duel.interval is not None and duel.interval[0] > 1
    return duel.speedup >= (LEAST_GAP if shown else _UNSURE_GAP)


class Tuner:
    """One search. The plain modes stay compiled to the end, so that the winner must beat them."""

    def __init__(self, experiment: Experiment, configs: Sequence[Config], start_s: float) -> None:
        self._experiment, self._start_s = experiment, start_s
        self._prepared, self._settings = experiment.prepared, experiment.settings
        self._default = replace(configs[0], mode=None)
        self._trials: dict[str, Trial] = {}
        self._moves: list[Move] = []
        for move in MOVES:
            if obstacle := move.obstacle(self._prepared, self._settings):
                self._skip(move.name, obstacle)
            else:
                self._moves.append(move)
        graphs = CUDA_GRAPHS.apply(self._default) if CUDA_GRAPHS in self._moves else None
        asked = [config for config in configs if config.mode not in (None, "default")]
        self._plain = [self._default, *filter(None, [graphs]), *asked]
        self._shares = shares.Shares()
        self._best: LiveVariant | None = None
        self._references: list[LiveVariant] = []
        self._rejected: list[LiveVariant] = []
        self._wants_blocks: str | None = None
        self._compile_s: float | None = None
        self._profiling_s = 1.0
        self._interrupted = False

    def _skip(self, label: str, reason: str, spent_s: float | None = None) -> None:
        self._trials[label] = Trial(label=label, outcome="skipped", reason=reason, spent_s=spent_s)

    def _spent_s(self) -> float:
        return time.monotonic() - self._start_s

    def _final_timing_s(self) -> float:
        samples = self._experiment.eager.measured.samples
        round_s = (len(self._plain) + 2) * (samples.median_s if samples else 0)
        wanted_s = self._settings.time or max(_FINAL_S, _FINAL_ROUNDS * round_s)
        return min(wanted_s, self._settings.budget / 5)

    def _left_s(self) -> float:
        """What remains for compiling, once a short timing and the final one are set aside."""
        reserve_s = self._final_timing_s() + 4 * SHORT_TIMING_S + 3 * self._profiling_s
        return self._settings.budget - self._spent_s() - min(reserve_s, self._settings.budget / 2)

    def search(self) -> None:
        """Go on until no move is promising, the budget is spent, or the user interrupts."""
        unfinished = None
        try:
            self._profile_eager()
            while candidate := self._next():
                if candidate.move is not None:
                    self._moves.remove(candidate.move)
                self._try(candidate)
        except KeyboardInterrupt:
            self._interrupted, unfinished = True, "The search was interrupted."
        except OutOfTime:
            unfinished = "The budget was spent."
        self._prepared.guard.restore()
        for config in self._plain:
            if unfinished and config.label not in self._trials:
                self._skip(config.label, unfinished)
        for move in self._moves:
            if (made := move.apply(self._base)) is None:
                self._skip(move.name, f"It does not add to {self._base.label}.")
            elif made.label in self._trials:
                continue
            elif unfinished and move.gain(self._shares) >= _LEAST_GAIN:
                self._skip(move.name, unfinished)
            else:
                self._skip(move.name, f"Little to gain. {move.evidence(self._shares)}")

    def _profile_eager(self) -> None:
        experiment, eager = self._experiment, self._experiment.eager
        experiment.time([], budget_s=SHORT_TIMING_S / 2)
        experiment.progress(Update(Doing.PROFILING))
        with optional("The profile that guides the search", self._prepared.unavailable):
            step_s = eager.measured.guess_s
            ops = profiles.of_eager(eager.runner, step_s)
            self._shares = shares.of_eager(ops, step_s)
            if len(ops) * _COMPILE_S_PER_OP > self._left_s():
                self._wants_blocks = f"Compiling all {len(ops):,} ops may not fit the budget."

    @property
    def _base(self) -> Config:
        return self._best.runner.config if self._best else self._default

    def _next(self) -> _Candidate | None:
        if self._wants_blocks and BLOCKS in self._moves:
            return _Candidate(replace(self._default, blocks=True), self._wants_blocks, BLOCKS)
        promising, sure = [], []
        for move in sorted(self._moves, key=lambda m: -m.gain(self._shares) / m.cost):
            config, gain = move.apply(self._base), move.gain(self._shares)
            if config is not None and config.label not in self._trials and gain >= _LEAST_GAIN:
                promising.append(_Candidate(config, move.evidence(self._shares), move))
                sure += promising[-1:] * (move.cost <= 1 and gain >= _SURE_GAIN)
        plain = [
            _Candidate(config, "The winner must beat it.")
            for config in self._plain
            if config.label not in self._trials
        ]
        if self._best is None and self._rejected:  # what the compiler refuses, no option mends
            return next(iter(plain), None)
        return next(iter(sure or plain or promising), None)

    def _try(self, candidate: _Candidate) -> None:
        config, left_s, before_s = candidate.config, self._left_s(), self._spent_s()
        needed_s = candidate.cost * (self._compile_s or 0)
        if needed_s >= left_s:
            needs = f"It would take about {needed_s:.0f} s, and" if needed_s else "Only"
            self._skip(config.label, f"{needs} {max(left_s, 0):.0f} s of the budget remained.")
            return
        try:
            with deadline(left_s):
                variant = self._experiment.compile(config)
                self._experiment.check([variant], most_steps=1)
        except (OutOfTime, KeyboardInterrupt) as stop:
            cause = "The budget ran out" if isinstance(stop, OutOfTime) else "It was interrupted"
            self._skip(config.label, f"{cause} as it compiled.", self._spent_s() - before_s)
            raise
        if variant.measured.runs:  # the first compile also pays to start the compiler
            took_s = (self._spent_s() - before_s) / candidate.cost
            self._compile_s = min(took_s, self._compile_s or 0.6 * took_s)
        if (
            variant.measured.status in ("failed", "not_compiled", "partial")
            and config in self._plain
        ):
            self._wants_blocks = "The whole model does not compile in one piece."
        self._skip(config.label, "Its short timing was interrupted.")  # until it is judged
        try:
            self._judge(variant, candidate.reason)
        finally:
            trial = self._trials[config.label]
            self._trials[config.label] = replace(trial, spent_s=self._spent_s() - before_s)

    def _judge(self, variant: LiveVariant, reason: str) -> None:
        """Time it briefly against the best so far, and free whichever loses."""
        label, best = variant.runner.config.label, self._best
        if variant.measured.matches:
            self._best = best or variant  # an interrupt from here on still has something to show
            self._references += [variant] * (variant.runner.config in self._plain)
            for budget_s in (SHORT_TIMING_S, 3 * SHORT_TIMING_S):
                self._experiment.time([*filter(None, [best]), variant], budget_s=budget_s)
                duel = _against(best or self._experiment.baseline, variant)
                if best is None or duel.verdict != "inconclusive" or _is_lopsided(duel):
                    break
        if not variant.measured.matches:  # it may also have failed while it was timed
            self._trials[label] = Trial(
                label=label, outcome="rejected", reason=rejection(frozen(variant))
            )
            self._best = best
            self._rejected.append(variant)
            self._free(variant)
            return
        speedup = _against(self._experiment.baseline, variant).speedup
        self._trials[label] = Trial(label=label, outcome="slower", reason=reason, speedup=speedup)
        if (
            best is not None
            and best.measured.runs
            and not _takes_over(duel, variant.runner.config in self._plain)
        ):
            self._free(variant)
            return
        self._best = variant
        if best is not None:
            self._free(best)
        self._profile(variant)

    def _free(self, variant: LiveVariant) -> None:
        if not any(variant is kept for kept in (*self._references, *self._rejected[:1])):
            self._experiment.drop(variant)

    def _profile(self, variant: LiveVariant) -> None:
        before_s, experiment = self._spent_s(), self._experiment
        experiment.profile([variant])
        experiment.progress(Update(Doing.CHOOSING))
        run = experiment.measurements([variant])
        shown = described(run.variants[0], run, None, Texts()).variant
        self._shares = shares.of_variant(shown) or self._shares
        self._profiling_s = self._spent_s() - before_s

    def _finalists(self) -> list[LiveVariant]:
        """Timed afresh, the best first. The first is chosen before the timing that it reports."""
        found = [*filter(None, [self._best]), *self._references]
        variants = list(
            {id(variant): variant for variant in found if variant.measured.runs}.values()
        )
        variants = variants or self._rejected[:1]
        repeat, budget_s = self._settings.repeat, self._final_timing_s()
        self._experiment.time(variants, repeat=repeat, budget_s=budget_s)
        if variants and variants[0].measured.runs:
            overtaken = _against(variants[0], ranked(variants)[0]).speedup >= LEAST_GAP
            unsure = _against(self._experiment.baseline, variants[0]).verdict == "inconclusive"
            left_s = self._settings.budget - self._spent_s() - len(variants) * self._profiling_s
            if not overtaken and not (unsure and left_s > budget_s and not self._interrupted):
                return variants[:1] + ranked(variants[1:])
            budget_s = min(max(left_s, SHORT_TIMING_S), budget_s * (3 if unsure else 1))
        variants = ranked(variants)
        if (
            variants and variants[0].measured.runs
        ):  # that timing made a choice, so it is not reported
            self._experiment.time(variants, repeat=repeat, budget_s=budget_s)
        return variants[:1] + ranked(variants[1:])

    def _after_later_steps(self, finalists: list[LiveVariant]) -> list[LiveVariant]:
        matching = [variant for variant in finalists if variant.measured.matches]
        self._experiment.check(matching)
        for variant in matching:
            if not variant.measured.matches:
                label, reason = variant.measured.label, rejection(frozen(variant))
                self._trials[label] = replace(
                    self._trials[label], outcome="rejected", reason=reason, speedup=None
                )
        return sorted(finalists, key=lambda variant: not variant.measured.matches)

    def result(self, **more: Any) -> Result:
        variants = self._finalists()
        if unseen := [
            variant
            for variant in variants
            if variant.measured.runs and variant.measured.profile is None
        ]:
            self._experiment.profile(unseen)
        if self._prepared.changes_state:  # a trial is checked on the first step alone
            variants = self._after_later_steps(variants)
        if not variants:
            variants = [self._experiment.variant(self._default)]
            variants[0].note(out_of_time=True)
        lead, winner = variants[0], None
        if lead.measured.matches and _against(self._experiment.baseline, lead).verdict == "faster":
            winner = lead.runner.config.label
            self._trials[winner] = replace(self._trials[winner], outcome="winner")
        tuning = Tuning(
            winner=winner,
            trials=sorted(self._trials.values(), key=lambda trial: trial.spent_s is None),
            budget_s=self._settings.budget,
            spent_s=self._spent_s(),
            interrupted=self._interrupted,
        )
        return concluded(self._experiment, variants, tuning=tuning, **more)


def _precision_alone(experiment: Experiment, own: Modes) -> tuple[Samples, Samples, Comparison]:
    """Time eager under the cell's ``own`` modes against eager under ``--precision``."""
    prepared, clock = experiment.prepared, clock_for(experiment.prepared)
    switches = {k: v for k, v in own.values.items() if k.startswith(("autocast", "matmul"))}
    step = replace(prepared.step, modes=prepared.step.modes.changed(**switches))
    pair = [Eager(replace(prepared, step=step)), experiment.eager.runner]
    experiment.progress(Update(Doing.TIMING))
    guesses_s = [timing.warm_up(eager, clock, least=1).steady_s for eager in pair]
    before, after = timing.interleave(pair, guesses_s, clock, budget_s=0.6)
    return before, after, compare(before.times_s, after.times_s)


def tune(step: Step, settings: Settings, configs: Sequence[Config], progress: Progress) -> Result:
    """``configs`` give the options that all candidates share, and modes that must be tried."""
    start_s = time.monotonic()
    with experiment_on(step, settings, progress) as experiment:
        if experiment.prepared.ranks.size > 1:
            raise SettingsError(
                "--tune works in one process. Tune there, then compare the result under torchrun."
            )
        alone = _precision_alone(experiment, step.modes) if settings.precision else None
        tuner = Tuner(experiment, configs, start_s)
        tuner.search()
        return tuner.result(precision_alone=alone)
