"""Look at eager, search, and sum the search up."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from compile_magic.backends.config import Config
from compile_magic.backends.eager import Eager
from compile_magic.benchmark import sending
from compile_magic.benchmark.experiment import Experiment
from compile_magic.compiler.features import WHILE_RUNNING, optional
from compile_magic.errors import SettingsError
from compile_magic.explain.tuning import rejection
from compile_magic.measure import costs, profiles, timing
from compile_magic.measure.clock import clock_for
from compile_magic.measure.exported import kind_of
from compile_magic.measure.measurements import Measurements
from compile_magic.measure.statistics import Comparison, compare
from compile_magic.measure.timing import Samples
from compile_magic.report.model import Trial, Tuning
from compile_magic.runtime import devices
from compile_magic.runtime.progress import RunStage, Update
from compile_magic.settings import Settings
from compile_magic.state.modes import Modes
from compile_magic.step.prepare import PreparedStep
from compile_magic.tune import earlier, moves, policy, shares
from compile_magic.tune.attempts import TrialResult, TrialState, cut_short
from compile_magic.tune.bounds import Bounds
from compile_magic.tune.budget import Budget
from compile_magic.tune.ladder import trials_of
from compile_magic.tune.moves.move import Move, Tried
from compile_magic.tune.policy import Situation
from compile_magic.tune.search import Search
from compile_magic.tune.seats import InThisProcess, InWorkers
from compile_magic.tune.trials import SHORT_TIMING_S
from compile_magic.workers.pool import cores
from compile_magic.workers.worker import CAN_PAUSE

_COMPILE_S_PER_OP = 0.08
_COMPILES_ON_A_GPU, _COMPILES_ON_A_CPU = 5, 12
"""How many compiles the budget must hold for the default mode to be tried first. Each is followed
by a check and a profile, and on a CPU the C++ builds can take several times as long."""
_MOST_WORKERS = 8
_BESIDE_AN_ACCELERATOR = {"OMP_WAIT_POLICY": "PASSIVE"}
"""For workers. Their idle threads would spin on the cores that the others compile on."""
_NEEDS_COMPILING = "It is tried with no compiler, and this export holds compiled code."


def _what_may_be_tried(settings: Settings) -> Tried:
    needs_compiling = settings.export and kind_of(settings.export) in ("package", "caches")
    return Tried.COMPILED if needs_compiling else Tried.BOTH


def _obstacles(prepared: PreparedStep, settings: Settings) -> dict[Move, str | None]:
    """Each move that concerns a step, with the reason why it cannot be made, if there is one."""
    listed = (move for move in moves.MOVES if move.is_listed(prepared, settings))
    fitted = (m if m.obstacle(prepared, settings) else m.for_step(m, prepared) for m in listed)
    obstacles = {move: move.obstacle(prepared, settings) for move in fitted}
    tried = _what_may_be_tried(settings)
    obstacles |= {m: _NEEDS_COMPILING for m in obstacles if not (obstacles[m] or m.tried & tried)}
    for move in [move for move, obstacle in obstacles.items() if obstacle is None]:
        replaced = (other for other in obstacles if other.name in move.replaces)
        obstacles |= dict.fromkeys(replaced, f"For this loop it is tried only with {move.name}.")
    return obstacles


def _precision_alone(experiment: Experiment, own: Modes) -> tuple[Samples, Samples, Comparison]:
    """Time eager under the cell's ``own`` modes against eager under ``--precision``."""
    prepared, clock = experiment.prepared, clock_for(experiment.prepared)
    switches = {k: v for k, v in own.values.items() if k.startswith(("autocast", "matmul"))}
    step = replace(prepared.step, modes=prepared.step.modes.changed(**switches))
    pair = [Eager(replace(prepared, step=step)), experiment.eager.runner]
    experiment.progress(Update(RunStage.TIMING))
    guesses_s = [timing.warm_up(eager, clock, least=1).steady_s for eager in pair]
    before, after = timing.interleave(pair, guesses_s, clock, budget_s=0.6)
    return before, after, compare(before.times_s, after.times_s)


def _with_first_look(
    situation: Situation, experiment: Experiment, room_s: float, workers: int
) -> Situation:
    """With eager's profile. ``room_s`` is what the budget holds for trials."""
    prepared, eager = experiment.prepared, experiment.eager
    experiment.progress(Update(RunStage.PROFILING))
    with optional("The profile that guides the search", prepared.unavailable, WHILE_RUNNING):
        step_s, decodes = eager.measured.guess_s, prepared.kind == "generation"
        ops = profiles.of_eager(eager.runner, step_s)
        if experiment.settings.profile:
            eager.note(ops=ops)
            eager.profiled_step_s = step_s
        experiment.measure_costs(eager, prepared.unavailable)
        found = replace(shares.of_eager(ops, step_s, eager.measured.training), decodes=decodes)
        distinct = {(op.name, op.position, op.module_id, op.is_backward) for op in ops}
        # One graph serves all the tokens of a text, and all the calls of a model in inference.
        counted = len(ops if prepared.kind == "training" else distinct)
        compile_s = 0 if decodes else counted * _COMPILE_S_PER_OP
        compiles = _COMPILES_ON_A_GPU if prepared.accelerators else _COMPILES_ON_A_CPU
        situation = replace(
            situation,
            shares=found,
            is_short_of_time=compiles * compile_s > workers * room_s,
            is_too_large=compile_s > room_s,
        )
    return situation


def _situation(
    experiment: Experiment, configs: Sequence[Config], possible: Sequence[Move], bounds: Bounds
) -> Situation:
    tried = _what_may_be_tried(experiment.settings)
    return Situation(
        default=replace(configs[0], mode=None),
        asked=tuple(config for config in configs if config.mode not in (None, "default")),
        moves=tuple(move for move in possible if Tried.COMPILED in move.tried),
        uncompiled_moves=tuple(m for m in possible if Tried.UNCOMPILED in m.tried & tried),
        eager_fits=bounds.memory(experiment.eager.measured) is None,
    )


@contextlib.contextmanager
def _workers_for(experiment: Experiment) -> Iterator[InWorkers]:
    """For an accelerator they start at once. On a CPU that would disturb the first look."""
    by_cores = min(max(cores() // 2, min(cores(), 2)), _MOST_WORKERS if CAN_PAUSE else 1)
    count = min(by_cores, sending.room_for_workers(experiment))
    accelerators = experiment.prepared.accelerators
    with sending.pool_of(count, _BESIDE_AN_ACCELERATOR if accelerators else None) as pool:
        workers = InWorkers(experiment, pool, count)
        if accelerators:
            workers.fill()
        yield workers


def _searched(
    experiment: Experiment, situation: Situation, budget: Budget, workers: InWorkers, key: str
) -> tuple[Search, Measurements | None]:
    """In workers if the step can be sent there, and else in this process."""
    known = [] if experiment.settings.cold else earlier.recalled(key)
    try:
        if workers.count < 1:
            raise sending.CannotBeSent("it would not fit in memory twice")
        with (
            tempfile.TemporaryDirectory(prefix="compile-magic-step-") as folder,
            contextlib.closing(workers),
        ):
            workers.deliver(sending.pack(experiment, Path(folder)))
            (search := Search(experiment, situation, budget, workers, known)).climb()
            return search, (run := search.result()) and sending.as_if_here(run, experiment)
    except sending.CannotBeSent as error:
        experiment.why_unprotected = str(error)
    (search := Search(experiment, situation, budget, InThisProcess(experiment), known)).climb()
    return search, search.result()


def _summed_up(search: Search, run: Measurements, bounds: Bounds, budget: Budget) -> Tuning:
    for variant in (v for v in run.variants if v.runs and not v.can_win):  # by its longer check
        outcome = TrialResult(TrialState.REJECTED, rejection(variant))
        search.attempts = [
            replace(a, outcome=outcome) if a.config.label == variant.label and a.speedup else a
            for a in search.attempts
        ]
    lead = run.variants[0]
    fresh = {v.label: v.comparison.speedup for v in run.variants if v.can_win and v.comparison}
    is_faster = lead.comparison is not None and lead.comparison.verdict == "faster"
    # Where eager does not fit, even a slower step wins.
    won = lead.can_win and not bounds.memory(lead) and (is_faster or bool(bounds.memory(run.eager)))
    return Tuning(
        winner=lead.label if won else None,
        trials=trials_of(search.attempts, fresh, lead.label if lead.can_win else None, won=won),
        budget_s=budget.whole_s,
        spent_s=budget.spent_s(),
        interrupted=search.interrupted,
    )


def _with_limits(run: Measurements, prepared: PreparedStep, config: Config) -> Measurements:
    """With both of the device's ceilings. The memory's is missing if no profile fitted."""
    bandwidth = run.environment.bandwidth_bytes_per_s or devices.bandwidth_ceiling(
        prepared.device, run.environment.threads
    )
    return replace(
        run,
        environment=replace(run.environment, bandwidth_bytes_per_s=bandwidth),
        arithmetic_ceiling=costs.arithmetic_ceiling(prepared, config.rewrites),
    )


def tune(
    experiment: Experiment, configs: Sequence[Config], own_modes: Modes, start_s: float
) -> tuple[Measurements, Config]:
    """The finalists' measurements, and the first one's configuration.

    ``configs`` give the options that all candidates share, and the modes that must be tried.
    ``own_modes`` are the cell's, without ``--precision``.
    """
    prepared, settings, budget = (
        experiment.prepared,
        experiment.settings,
        Budget(experiment, start_s),
    )
    if prepared.ranks.size > 1:
        raise SettingsError(
            "--tune works in one process. Tune there, then compare the result under torchrun."
        )
    alone = _precision_alone(experiment, own_modes) if settings.precision else None
    bounds = Bounds(experiment)
    with _workers_for(experiment) as workers:
        experiment.time([], budget_s=SHORT_TIMING_S / 2)
        obstacles = _obstacles(prepared, settings)
        possible = [move for move, obstacle in obstacles.items() if obstacle is None]
        situation, before_s = _situation(experiment, configs, possible, bounds), budget.spent_s()
        room_s, count = budget.for_trials_s(), max(workers.count, 1)
        situation = _with_first_look(situation, experiment, room_s, count)
        budget.profiling_s = max(budget.profiling_s, budget.spent_s() - before_s)
        key = earlier.key_of(experiment, situation)
        search, run = _searched(experiment, situation, budget, workers, key)
    if run is None:
        variant = experiment.variant(situation.default)
        variant.note(**search.why_none())
        run = experiment.measurements([variant])
    tuning = _summed_up(search, run, bounds, budget)
    earlier.remember(key, search.attempts)
    otherwise = "The search was interrupted." if search.interrupted else "Nothing compiled right."
    if budget.for_trials_s() <= 0 and not search.interrupted:
        otherwise = "The budget was spent."
    untried = {move.name: obstacle for move, obstacle in obstacles.items() if obstacle}
    untried |= policy.left_untried(situation, search.attempts, otherwise)
    skipped = [Trial(label=label, outcome="skipped", reason=why) for label, why in untried.items()]
    tuning = replace(tuning, trials=[*tuning.trials, *skipped])
    if not search.interrupted and (stopped := cut_short(search.attempts)):
        run = replace(run, cut_short=stopped.config.label)
    by_label = {attempt.config.label: attempt.config for attempt in search.attempts}
    run = replace(run, tuning=tuning, max_memory_bytes=bounds.memory_bytes, precision_alone=alone)
    config = by_label.get(run.variants[0].label, situation.default)
    if tuning.winner and any(op.operations for op in run.eager.ops or ()):
        with optional("The device's limits", prepared.unavailable, WHILE_RUNNING):
            run = _with_limits(run, prepared, config)
    return run, config
