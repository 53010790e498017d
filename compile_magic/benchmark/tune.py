"""``--tune``: search, then time the best afresh, so that choosing among many inflates nothing."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from compile_magic.backends.config import Config
from compile_magic.backends.eager import Eager
from compile_magic.benchmark.duels import SHORT_TIMING_S, against
from compile_magic.benchmark.experiment import Experiment, Live, LiveVariant, experiment_on, frozen
from compile_magic.benchmark.method import Result, concluded, ranked
from compile_magic.benchmark.search import Search
from compile_magic.errors import SettingsError
from compile_magic.explain.tuning import rejection
from compile_magic.measure import timing
from compile_magic.measure.clock import clock_for
from compile_magic.measure.statistics import LEAST_GAP, Comparison, compare
from compile_magic.measure.timing import Samples
from compile_magic.report.model import Tuning
from compile_magic.runtime.progress import Doing, Progress, Update
from compile_magic.settings import Settings
from compile_magic.state.modes import Modes
from compile_magic.step.definition import Step

_MOST_DRIFT = 0.1


def _finalists(experiment: Experiment, search: Search) -> list[LiveVariant]:
    """Timed afresh, the best first. The first is chosen before the timing that it reports."""

    def in_order(variants: Sequence[LiveVariant]) -> list[LiveVariant]:
        return sorted(ranked(variants), key=lambda v: bool(search.bounds.memory(v.measured)))

    settings, found = experiment.settings, [*filter(None, [search.best]), *search.references]
    variants = list({id(variant): variant for variant in found if variant.measured.runs}.values())
    variants = variants or search.rejected[:1]
    budget_s = search.final_timing_s() if variants else SHORT_TIMING_S
    experiment.time(variants, repeat=settings.repeat, budget_s=budget_s)
    if not any(variant.measured.runs for variant in variants):
        return variants
    first, fastest = variants[0], in_order(variants)[0]
    if not first.measured.runs or against(first, fastest).speedup >= LEAST_GAP:
        variants = in_order(variants)  # that timing made a choice, so it is not reported
        again_s = min(max(search.spare_s(), SHORT_TIMING_S), budget_s)
        experiment.time(variants, repeat=settings.repeat, budget_s=again_s)
    is_unsure = against(experiment.baseline, variants[0]).verdict == "inconclusive"
    if is_unsure and search.spare_s() > budget_s and not search.interrupted:
        longer_s = min(search.spare_s(), 3 * budget_s)
        experiment.time(variants, repeat=settings.repeat, budget_s=longer_s)
    return variants[:1] + in_order(variants[1:])


def _checked_further(
    experiment: Experiment, search: Search, finalists: list[LiveVariant]
) -> list[LiveVariant]:
    """A trial is checked on its first step alone. A runner-up with no time for more is left out."""
    checked, needed_s = [], 0.0
    for variant in finalists:
        if experiment.prepared.changes_state and variant.measured.can_win:
            before_s = search.spent_s()
            if needed_s and before_s + needed_s > experiment.settings.budget:
                continue
            experiment.check([variant])
            needed_s = search.spent_s() - before_s if variant.measured.can_win else needed_s
        checked.append(variant)
        if not variant.measured.can_win:
            reason = rejection(frozen(variant))
            search.ladder.note(
                variant.measured.label, outcome="rejected", reason=reason, speedup=None
            )
    return sorted(checked, key=lambda variant: not variant.measured.can_win)


def _profile_as_timed(experiment: Experiment, variants: Sequence[LiveVariant]) -> None:
    """A CPU's speed drifts, and an older profile would show that as time outside the kernels."""

    def is_stale(side: Live[Any, Any]) -> bool:
        then_s = None if experiment.prepared.accelerators else side.profiled_step_s
        return then_s is not None and abs(side.measured.guess_s / then_s - 1) > _MOST_DRIFT

    running = [variant for variant in variants if variant.measured.runs]
    if running and is_stale(experiment.eager):
        experiment.progress(Update(Doing.PROFILING))
        experiment.eager.note(ops=None, trace=None)
        experiment.profile_eager()
    if due := [v for v in running if v.measured.profile is None or is_stale(v)]:
        experiment.profile(due)


def _result(experiment: Experiment, search: Search, **more: Any) -> Result:
    variants, baseline, bounds = _finalists(experiment, search), experiment.baseline, search.bounds
    _profile_as_timed(experiment, variants)
    if not (variants := _checked_further(experiment, search, variants)):
        variants = [experiment.variant(search.candidates.default)]
        variants[0].note(out_of_time=True)
    lead = variants[0].measured
    fresh = {v.measured.label: against(baseline, v).speedup for v in variants if v.measured.can_win}
    # Where eager does not fit, even a slower step wins.
    is_gain = against(baseline, variants[0]).verdict == "faster"
    is_gain |= bounds.memory(experiment.eager.measured) is not None
    won = lead.can_win and is_gain and bounds.memory(lead) is None
    tuning = Tuning(
        winner=lead.label if won else None,
        trials=search.ladder.trials(fresh, lead.label if lead.can_win else None, won=won),
        budget_s=experiment.settings.budget,
        spent_s=search.spent_s(),
        interrupted=search.interrupted,
    )
    return concluded(
        experiment, variants, tuning=tuning, max_memory_bytes=bounds.memory_bytes, **more
    )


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
        search = Search(experiment, configs, start_s)
        search.climb()
        return _result(experiment, search, precision_alone=alone)
