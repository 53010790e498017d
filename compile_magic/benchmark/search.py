"""The tuner's climb: from the best configuration so far, by the move that its profile favours."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace

from compile_magic.accuracy.check import Extent
from compile_magic.backends.config import Config
from compile_magic.benchmark import shares
from compile_magic.benchmark.bounds import Bounds
from compile_magic.benchmark.candidates import COSTLY, Candidate, Candidates
from compile_magic.benchmark.duels import SHORT_TIMING_S, against, duel, takes_over
from compile_magic.benchmark.experiment import Experiment, LiveVariant, frozen
from compile_magic.benchmark.ladder import Ladder
from compile_magic.benchmark.moves import DYNAMIC
from compile_magic.compiler.features import optional
from compile_magic.errors import CompileMagicError, first_line
from compile_magic.explain.texts import Texts
from compile_magic.explain.tuning import rejection
from compile_magic.explain.variant import described
from compile_magic.measure import profiles
from compile_magic.measure.compiles import same_code
from compile_magic.measure.measurements import Stop, VariantMeasurements
from compile_magic.measure.statistics import Comparison
from compile_magic.measure.step_facts import abilities_of
from compile_magic.runtime.deadline import OutOfTime, deadline
from compile_magic.runtime.progress import Doing, Update

_COMPILE_S_PER_OP = 0.08
_ROOM = {True: 5, False: 12}
"""By whether it is on an accelerator, the compiles that must fit for the default to go first.

Each is followed by a check and a profile. On a CPU the C++ builds can take several times as long.
"""
_FINAL_ROUNDS = 20
_FINAL_S = 3.0
_CHECK_STEPS = 30
"""About what the check of several steps in a row takes, in eager steps. Dropout doubles it."""
_LEAST_EMULATED_GAIN = 1.1
"""What eager must gain from a dtype, on a CPU that has no instructions for it."""
_SAME_MEMORY = 0.02
_TRIALS_CHECK = Extent(most_steps=1, spare_s=1.0)


class Search:
    """The plain modes stay compiled to the end, so that the winner must beat them."""

    def __init__(self, experiment: Experiment, configs: Sequence[Config], start_s: float) -> None:
        self._experiment, self._start_s = experiment, start_s
        self._prepared, self._settings = experiment.prepared, experiment.settings
        self.ladder, self.bounds = Ladder(), Bounds(experiment)
        self.candidates = Candidates(self._prepared, self._settings, configs, self.ladder)
        self.best: LiveVariant | None = None
        self.references: list[LiveVariant] = []
        self.rejected: list[LiveVariant] = []
        self.profiling_s = 1.0
        self.interrupted = False
        self._compile_s: float | None = None
        self._costly_s = 0.0
        """What the best's costly move took, if it has one. A move made from it pays that again."""
        self._profiled_step_s = 0.0

    def spent_s(self) -> float:
        return time.monotonic() - self._start_s

    def _kept_for_timing_s(self, share: float) -> float:
        round_s = (len(self.candidates.plain) + 2) * self._experiment.eager.measured.guess_s
        wanted_s = self._settings.time or max(_FINAL_S, _FINAL_ROUNDS * round_s)
        return min(wanted_s, share * self._settings.budget)

    def _kept_for_results_s(self) -> float:
        """For the last profiles, and the winner's longer check where the step changes state."""
        checks = self._prepared.changes_state * (1 + self._prepared.is_random)
        step_s = self._experiment.eager.measured.guess_s
        return 2 * self.profiling_s + checks * _CHECK_STEPS * step_s

    def spare_s(self) -> float:
        """What the final timings may take."""
        return self._settings.budget - self.spent_s() - self._kept_for_results_s()

    def final_timing_s(self) -> float:
        """A tenth of the budget is set aside for it. It takes up to a fifth, if that is left."""
        return max(self._kept_for_timing_s(0.1), min(self._kept_for_timing_s(0.2), self.spare_s()))

    def _left_s(self) -> float:
        """What remains for compiling, once a short timing and the final one are set aside."""
        reserve_s = self._kept_for_timing_s(0.1) + 4 * SHORT_TIMING_S + self._kept_for_results_s()
        return self._settings.budget - self.spent_s() - min(reserve_s, self._settings.budget / 2)

    def _next(self) -> Candidate | None:
        best = self.best
        return self.candidates.after(
            best.runner.config if best else None,
            is_refused=best is None and bool(self.rejected),
            needs_room=self.bounds.memory((best or self._experiment.eager).measured) is not None,
        )

    def climb(self) -> None:
        """Go on until no move is promising, the budget is spent, or the user interrupts."""
        try:
            self._profile_eager()
            while candidate := self._next():
                self._try(candidate)
        except KeyboardInterrupt:
            self.interrupted = True
        self._prepared.guard.restore()
        base = self.best.runner.config if self.best else None
        self.candidates.skip_the_rest(base, interrupted=self.interrupted)

    def _profile_eager(self) -> None:
        experiment, eager, candidates = self._experiment, self._experiment.eager, self.candidates
        experiment.time([], budget_s=SHORT_TIMING_S / 2)
        experiment.progress(Update(Doing.PROFILING))
        with optional("The profile that guides the search", self._prepared.unavailable):
            self._profiled_step_s = eager.measured.guess_s
            ops = profiles.of_eager(eager.runner, self._profiled_step_s)
            if self._settings.profile:
                eager.note(ops=ops)
                eager.profiled_step_s = self._profiled_step_s
            decodes = self._prepared.kind == "generation"
            experiment.measure_costs(eager, self._prepared.unavailable)
            found = shares.of_eager(ops, self._profiled_step_s, eager.measured.training)
            candidates.shares = replace(found, decodes=decodes)
            # One graph serves all the tokens.
            compile_s = len(ops) * _COMPILE_S_PER_OP * (not decodes)
            room = _ROOM[bool(self._prepared.accelerators)]
            candidates.is_short_of_time = room * compile_s > self._left_s()
            if compile_s > self._left_s():
                candidates.wants_blocks = f"Compiling all {len(ops):,} ops may not fit the budget."

    def _needed_s(self, candidate: Candidate) -> float:
        own_s = candidate.cost * (self._compile_s or 0) + candidate.more_s
        if candidate.move is None:
            return own_s
        return max(own_s, min(candidate.cost, 1) * self._costly_s)

    def _try(self, candidate: Candidate) -> None:
        label, left_s, before_s = candidate.config.label, self._left_s(), self.spent_s()
        needed_s = self._needed_s(candidate)
        if needed_s >= left_s:
            needs = f"It would take about {needed_s:.0f} s, and" if needed_s else "Only"
            said = f"{needs} {max(left_s, 0):.0f} s of the budget remained."
            self.ladder.skip(label, f"{candidate.reason} {said}")
            return
        # One that hangs leaves time for the others. The first has none to go by.
        share = 0.5 if self._compile_s else 0.85 if self.candidates.has_fallback else 1.0
        limit_s = min(max(share * left_s, 2.5 * needed_s), left_s)
        self.ladder.start(label, candidate.name, candidate.parent)
        self.ladder.note(label, reason="It was interrupted as it compiled.")
        try:
            if variant := self._made(candidate, limit_s):
                took_s = max(self.spent_s() - before_s - candidate.more_s, 0) / candidate.cost
                if candidate.cost >= 1:  # the first compile also pays to start the compiler
                    self._compile_s = min(took_s, self._compile_s or 0.6 * took_s)
                self.ladder.note(label, reason="Its short timing was interrupted.")
                made_s = self.spent_s() - before_s
                self._judge(variant, candidate)
                if self.best is variant and candidate.move is None:  # it builds on no trial
                    self._costly_s = 0.0
                elif self.best is variant and candidate.cost >= COSTLY:
                    self._costly_s = made_s
        finally:
            self.ladder.note(label, spent_s=self.spent_s() - before_s)

    def _made(self, candidate: Candidate, limit_s: float) -> LiveVariant | None:
        """Compiled, checked and within the bound on its error; or else None, and it is noted."""
        config, experiment, variant = candidate.config, self._experiment, None
        start_s, reason = time.monotonic(), None
        end_s = start_s + limit_s
        try:
            with deadline(limit_s):
                if candidate.changes_answer and not self._is_worth_compiling(config):
                    return None
            variant = experiment.compile(config, timeout_s=end_s - time.monotonic())
            if (failure := variant.measured.failure) and failure.stop is Stop.TOO_LONG:
                raise OutOfTime
            with deadline(max(end_s - time.monotonic(), min(limit_s, self._left_s()))):
                experiment.check([variant], _TRIALS_CHECK)
                reason = self.bounds.error(variant) if variant.measured.can_win else None
        except OutOfTime:
            took_s = time.monotonic() - start_s
            self.ladder.note(config.label, reason=f"It was stopped, unfinished, at {took_s:.0f} s.")
            if config in self.candidates.plain:
                self.candidates.wants_blocks = "The whole model takes too long to compile."
        except CompileMagicError:
            raise
        except Exception as error:  # such as running out of memory
            self.ladder.note(config.label, outcome="rejected", reason=first_line(error))
        else:
            self._charge_first_compile(variant)
            self.ladder.note_costs(variant.measured)
            is_whole = variant.measured.status not in ("failed", "not_compiled", "partial")
            if not is_whole and config in self.candidates.plain:
                self.candidates.wants_blocks = "The whole model does not compile in one piece."
            if variant.measured.can_win and reason is None:
                return variant
            self._reject(variant, reason)
            return None
        if variant is not None:
            experiment.drop(variant)
        self._prepared.guard.restore()
        return None

    def _charge_first_compile(self, variant: LiveVariant) -> None:
        """A move that leaves the graphs as they are finds them in the cache."""
        best, measured = self.best, variant.measured
        if best is None or measured.own_compile or not variant.runner.capture.cache_hits:
            return
        if first := same_code(best.runner.capture, measured.graphs_run, wholly=True):
            variant.note(own_compile=best.measured.own_compile or first)

    def _is_worth_compiling(self, config: Config) -> bool:
        """Eager shows a rewrite's error at once, and whether a CPU only emulates its dtype."""
        experiment, label = self._experiment, config.label
        experiment.progress(Update(Doing.TRYING_EAGERLY, label))
        found = self.bounds.uncompiled(config)
        self.ladder.note_costs(VariantMeasurements(label=label, deviation=found))
        if reason := self.bounds.beyond_max_error(found, share=1.0):
            self.ladder.note(label, outcome="rejected", reason=reason)
            return False
        rewrites = config.rewrites
        is_native = self._prepared.accelerators or abilities_of(self._prepared.device).bfloat16
        if is_native or rewrites.quantization or not rewrites.dtype:
            return True
        alone = experiment.compile(config.uncompiled(), Update(Doing.TRYING_EAGERLY, label))
        speedup = duel(experiment, None, alone).speedup
        experiment.drop(alone)
        if speedup < _LEAST_EMULATED_GAIN:
            reason = (
                f"This CPU emulates {rewrites.dtype}: eager has {speedup:.2f}× its speed in it."
            )
            self.ladder.note(label, outcome="slower", reason=reason)
        return speedup >= _LEAST_EMULATED_GAIN

    def _reject(self, variant: LiveVariant, beyond_bound: str | None = None) -> None:
        reason = beyond_bound or rejection(frozen(variant))
        self.ladder.note(variant.measured.label, outcome="rejected", reason=reason)
        if not variant.runner.config.rewrites:  # the compiler's own fault, which the report shows
            self.rejected.append(variant)
        self._free(variant)

    def _is_better(
        self, variant: LiveVariant, best: LiveVariant, result: Comparison, is_preferred: bool
    ) -> bool:
        """Until one fits, less memory comes before speed."""
        fits, best_fits = (self.bounds.memory(side.measured) is None for side in (variant, best))
        if fits != best_fits:
            return fits
        peak, other = (side.measured.peak_memory_bytes or 1 for side in (variant, best))
        if not fits and abs(peak / other - 1) > _SAME_MEMORY:
            return peak < other
        return takes_over(result, is_preferred)

    def _judge(self, variant: LiveVariant, candidate: Candidate) -> None:
        """Time it briefly against the best so far, and free whichever loses."""
        experiment, label, best = self._experiment, variant.measured.label, self.best
        runner = variant.runner
        # Dynamic shapes spare later compiles, so their code is offered even where it loses.
        is_preferred = runner.config in self.candidates.plain or candidate.move is DYNAMIC
        self.best = best or variant  # an interrupt from here on still has something to show
        self.references += [variant] * is_preferred
        experiment.weigh(variant, runner.capture.unavailable, runner.pooled_bytes)
        self.ladder.note_costs(variant.measured)
        result = duel(experiment, best, variant)
        if not variant.measured.can_win:  # it failed while it was timed
            self.best = best
            self._reject(variant)
            return
        too_large = self.bounds.memory(variant.measured)
        self.ladder.note(
            label,
            outcome="rejected" if too_large else "slower",
            reason=too_large or candidate.reason,
            speedup=against(experiment.baseline, variant).speedup,
        )
        if best is not None and best.measured.runs:
            self.ladder.note_duel(label, best.measured.label, result.speedup)
            if not self._is_better(variant, best, result, is_preferred):
                self._free(variant)
                return
        self.best = variant
        if best is not None:
            self._free(best)
        self._profile(variant)

    def _free(self, variant: LiveVariant) -> None:
        if not any(variant is kept for kept in (*self.references, *self.rejected[:1])):
            self._experiment.drop(variant)

    def _profile(self, variant: LiveVariant) -> None:
        before_s, experiment, candidates = self.spent_s(), self._experiment, self.candidates
        experiment.profile([variant])
        experiment.progress(Update(Doing.CHOOSING))
        run = experiment.measurements([variant])
        shown = described(run.variants[0], run, None, Texts()).variant
        found = shares.of_variant(shown, candidates.shares, self._profiled_step_s)
        self._profiled_step_s = variant.measured.guess_s
        shapes = len(variant.measured.check.shapes) if variant.measured.check else 1
        candidates.shares = replace(found, input_shapes=shapes)
        self.profiling_s = self.spent_s() - before_s
