"""The operations of a benchmark, on one step: compile, check, time and profile its variants."""

from __future__ import annotations

import contextlib
import functools
import math
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import torch

from compile_magic.accuracy.check import WHOLE_CHECK, Checker, Extent
from compile_magic.backends.as_typed import AsTyped
from compile_magic.backends.choose import runner_for
from compile_magic.backends.coded import Coded
from compile_magic.backends.config import RECORDING_CALLS, Config
from compile_magic.backends.eager import Eager
from compile_magic.backends.protocol import CompiledRunner, Runner
from compile_magic.benchmark.rehearsal import Rehearsal
from compile_magic.compiler.captured import Break, scalars
from compile_magic.compiler.dynamo import isolation
from compile_magic.compiler.dynamo.frames import import_compiler
from compile_magic.compiler.dynamo.switches import disabling_switch
from compile_magic.compiler.features import WHILE_RUNNING, Unavailable, optional
from compile_magic.compiler.phase import phase_at
from compile_magic.compiler.profiler import stays_attached
from compile_magic.errors import CompileMagicError, add_note, first_line
from compile_magic.explain.forecast import forecast
from compile_magic.explain.state import notes_on
from compile_magic.fast.tensors import power_of_two
from compile_magic.integrations import distributed
from compile_magic.measure import arguments, costs, profiles, timing
from compile_magic.measure.checked import Check, Judgement, Kind, Value
from compile_magic.measure.clock import clock_for
from compile_magic.measure.compiles import (
    CompileTooLong,
    Confirmed,
    confirmed,
    failure_of,
    later_breaks,
    recompile_in_use,
    same_code,
    steps_in_a_row,
    tracing_only,
)
from compile_magic.measure.environment import environment
from compile_magic.measure.long_loop import LoopStart, long_loop_in
from compile_magic.measure.measurements import (
    AsTypedMeasurements,
    Costs,
    EagerMeasurements,
    Measurements,
    Stop,
    VariantMeasurements,
)
from compile_magic.measure.statistics import SLOW_STEP_S
from compile_magic.measure.step_facts import facts_of, targets_of
from compile_magic.runtime import devices, interrupts
from compile_magic.runtime.deadline import deadline
from compile_magic.runtime.progress import Progress, RunStage, Update
from compile_magic.runtime.quiet import silence
from compile_magic.settings import Settings
from compile_magic.state import writers
from compile_magic.state.differences import Difference
from compile_magic.state.modes import Modes
from compile_magic.state.reach import Variables
from compile_magic.step.definition import Step
from compile_magic.step.precision import with_precision
from compile_magic.step.prepare import PreparedStep, prepare

_MOST_IN_A_ROW = 16
R = TypeVar("R", bound=Runner)
M = TypeVar("M", bound=Costs)


@dataclass(eq=False)
class Live(Generic[R, M]):
    """A runner, and what has been measured of it so far."""

    runner: R
    measured: M
    profiled_step_s: float | None = None
    """What the step took when its kernels were timed."""
    in_a_row: int = 1
    """How many steps that change their state it is warm for, with no reset between them."""

    def note(self, **measured: Any) -> None:
        self.measured = replace(self.measured, **measured)


LiveVariant = Live[CompiledRunner, VariantMeasurements]


@contextlib.contextmanager
def experiment_on(
    step: Step, settings: Settings, progress: Progress, added_backward: bool = False
) -> Iterator[Experiment]:
    """However the block ends, the user's state is as it was, or what differs is named.

    ``added_backward`` is for a step to which another process has added that.
    """
    differences: list[Difference] = []
    try:
        with contextlib.ExitStack() as stack:
            stack.enter_context(interrupts.deferred())
            stack.enter_context(Modes.current().applied())
            progress(Update(RunStage.PREPARING))
            import_compiler()
            stack.enter_context(silence())
            ranks = stack.enter_context(distributed.joined(settings.timeout))
            step = with_precision(step, settings.precision)
            held = stack.enter_context(contextlib.ExitStack())
            prepared = held.enter_context(
                prepare(step, differences, train=settings.train, ranks=ranks)
            )
            added_backward |= prepared.added_backward
            loop = long_loop_in(prepared)
            prepared = replace(prepared, long_loop=loop, added_backward=added_backward)
            if settings.cold:
                held.enter_context(isolation.empty_caches())

            def finish() -> list[Difference]:
                held.close()
                return differences

            experiment = Experiment(prepared, settings, progress, finish)
            held.callback(experiment.close)
            yield experiment
    except BaseException as error:
        for note in notes_on(differences):
            add_note(error, note.text)
        raise


class Experiment:
    """One eager baseline, and the variants that are measured against it."""

    def __init__(
        self,
        prepared: PreparedStep,
        settings: Settings,
        progress: Progress,
        finish: Callable[[], list[Difference]],
    ) -> None:
        self.prepared, self.settings, self.progress = prepared, settings, progress
        self.finish = finish
        """Puts the user's state back for good, and gives what still differs."""
        self.eager = Live(Eager(prepared), EagerMeasurements())
        self._checker = Checker(prepared, settings, progress)
        self._bandwidth_bytes_per_s: float | None = None
        self._clock, self._ranks = clock_for(prepared), prepared.ranks
        self._steps_in_a_row = functools.cache(functools.partial(steps_in_a_row, prepared))
        self._compiled = contextlib.ExitStack()
        scopes = [value.scope for value in prepared.guard.objects if isinstance(value, Variables)]
        self._compiled.enter_context(isolation.leaving_no_trace(scopes, prepared.unavailable))
        self._beyond_repair: list[str] = []
        self.why_unprotected: str | None = None
        """Why a search had to run in this process."""
        self.as_typed: Live[AsTyped, AsTypedMeasurements] | None = None
        if (own := prepared.own_compiled) and not disabling_switch(prepared.unavailable):
            self.as_typed = Live(
                AsTyped(prepared, own), AsTypedMeasurements(is_baseline=not own.is_the_target)
            )
            self._compiled.callback(self.as_typed.runner.close)

    def close(self) -> None:
        """Drop all compiled code."""
        self._compiled.close()

    def warm_up(self, runner: Runner, least: int = 1) -> timing.WarmUp:
        return timing.warm_up(runner, self._clock, least=least, calls=self.settings.warmup)

    def _warm_eager(self) -> None:
        """It comes first, so that the user hears early how long a slow step's run will take."""
        if self.eager.measured.warm_up is not None:
            return
        loop = self.prepared.long_loop
        step_s = loop.eager_s if loop else self._ranks.most(self.prepared.watched_s)
        is_known = (loop is not None or step_s >= SLOW_STEP_S) and self.settings.warmup is None
        self.eager.note(
            warm_up=timing.WarmUp(step_s, 0.0) if is_known else self.warm_up(self.eager.runner)
        )
        if text := forecast(
            self.eager.measured.guess_s, self.settings, self.prepared.changes_state
        ):
            self.progress(Update(RunStage.FORECASTING, text))

    def variant(self, config: Config) -> LiveVariant:
        """One that is not compiled yet."""
        runner = runner_for(self.prepared, config)
        measured = VariantMeasurements(
            targets=targets_of(runner.prepared) if config.rewrites else None,
            label=config.label,
            backend=config.backend_name,
            mode=config.mode,
            dynamic=config.dynamic,
            is_another=config.other is not None,
            options=scalars(config.options),
            wants_cuda_graphs=config.wants_cuda_graphs,
            rewrites=config.rewrites,
            edits=tuple(edit.name for edit in config.edits),
            has_static_cache=bool(config.rewrites.decoding) or self.prepared.has_static_cache,
            status="not_compiled",
        )
        return Live(runner, measured)

    def compile(
        self, config: Config, update: Update | None = None, *, timeout_s: float = math.inf
    ) -> LiveVariant:
        """Compile, warm up, and confirm that compiled code runs."""
        variant = self.variant(config)
        switches = self._ranks.gather(disabling_switch(self.prepared.unavailable))
        if disabled := next(filter(None, switches), None):
            variant.note(disabled=disabled)
            return variant
        self._warm_eager()
        thread = threading.get_ident()
        update = update or Update(RunStage.COMPILING, config.label)
        self.progress(replace(update, phase=lambda: phase_at(sys._current_frames().get(thread))))
        self._compiled.callback(variant.runner.close)
        with self._failures_end(variant):
            # A slow step's own calls are no part of the compile.
            own_limit_s = self.settings.compile_timeout + 5 * self.eager.measured.guess_s
            with deadline(min(own_limit_s, timeout_s), CompileTooLong):
                variant.runner.build()
                with (rehearsal := Rehearsal(variant.runner, self.eager.measured.guess_s)).active():
                    warm_up, (status, graphs, failure) = self._warm_and_confirm(variant.runner)
            warm_up = replace(warm_up, extra_s=max(warm_up.extra_s - rehearsal.spent_s, 0.0))
            variant.note(warm_up=warm_up, status=status, graphs_run=graphs, failure=failure)
            variant.note(capture=variant.runner.capture.snapshot())
            variant.note(own_compile=same_code(self.prepared.step.own_compiles, graphs))
            self._notice_stray_writes(variant)
        return variant

    def _warm_and_confirm(self, runner: CompiledRunner) -> tuple[timing.WarmUp, Confirmed]:
        """A long loop is warm after its first turns, unless a later one compiles."""
        start: Any = LoopStart(runner)
        first = self.warm_up(start, runner.config.warm_up_calls)
        warm_up = replace(first, steady_s=first.steady_s / start.share)
        compiles, start_s = runner.compiles, time.perf_counter()
        found = confirmed(runner)
        if start.share == 1 or runner.compiles == compiles:
            return warm_up, found
        spent_s = time.perf_counter() - start_s
        later = self.warm_up(runner, runner.config.warm_up_calls)
        extra_s = first.extra_s + max(spent_s - later.steady_s, 0.0) + later.extra_s
        return replace(later, extra_s=extra_s), confirmed(runner)

    def _notice_stray_writes(self, variant: LiveVariant) -> None:
        """What it changes and eager does not must be reset too, or if it cannot be, named."""
        guard, names = self.prepared.guard, self.prepared.names
        guard.learn_more()
        guard.restore()
        lost = [names.get(id(tensor), "a tensor") for tensor in guard.beyond_repair()]
        new = [name for name in lost if name not in self._beyond_repair]
        self._beyond_repair += new
        if self._ranks.any(bool(new)) and variant.measured.runs:
            values = [Value(name=name, kind=Kind.STATE, result=Judgement.CLOBBERED) for name in new]
            variant.note(
                status="mismatch", check=Check(values=values, fails_on_another_rank=not new)
            )

    def _warm_as_typed(self, typed: Live[AsTyped, AsTypedMeasurements]) -> None:
        """With the user's own compiled code if its guards hold, or else a compile of the same."""
        while True:
            try:
                least = RECORDING_CALLS if typed.runner.is_isolated else 1
                typed.note(warm_up=self.warm_up(typed.runner, least))
                typed.note(recompiled=typed.runner.is_isolated)
                return
            except CompileMagicError:
                raise
            except Exception as error:
                self._ranks.leave_unless_all_fail(error)
                if typed.runner.is_isolated:
                    typed.note(error=first_line(error))
                    return
                typed.runner.isolate()
            finally:
                self.prepared.guard.learn_more()
                self.prepared.guard.restore()

    @property
    def _is_slow(self) -> bool:
        return self.eager.measured.guess_s >= SLOW_STEP_S

    @property
    def baseline(self) -> Live[Any, Any]:
        typed = self.as_typed
        return (
            typed if typed and typed.measured.is_baseline and typed.measured.warm_up else self.eager
        )

    def check(self, variants: Sequence[LiveVariant], extent: Extent = WHOLE_CHECK) -> None:
        """Later steps may recompile, so this comes after all that measures the timed code."""
        self.progress(Update(RunStage.CHECKING))
        if self._is_slow and not self.prepared.changes_state:  # a second step would be the same
            extent = replace(extent, most_steps=1)
        if self.prepared.shares_state:  # what later steps would write is not known
            extent = replace(extent, most_steps=min(extent.most_steps, writers.RUNS))
        for variant in variants:
            if variant.measured.is_correct:
                with variant.runner.capture.unchanged():
                    check = self._checker.of_variant(
                        variant.runner, variant.measured.graphs_run, extent
                    )
                variant.note(
                    check=check,
                    status="mismatch" if check.passed is False else variant.measured.status,
                )
        typed = self.as_typed
        if typed and typed.measured.samples and typed.measured.check is None:
            typed.note(check=self._checker.of_as_typed(typed.runner))

    def compile_for_check(self, config: Config) -> None:
        """Make the second compile that the check of a random step needs, and keep none of it."""
        self._checker.compile_ahead(runner_for(self.prepared, config))

    @contextlib.contextmanager
    def _failures_end(self, variant: LiveVariant) -> Iterator[None]:
        try:
            yield
        except CompileMagicError:
            raise
        except (Exception, CompileTooLong) as error:
            self._ranks.leave_unless_all_fail(error)
            self._fail(variant, error)

    def _fail(self, variant: LiveVariant, error: BaseException) -> None:
        failure = failure_of(error)
        variant.note(status="failed", samples=None, failure=failure)
        if failure.stop is Stop.GRAPH_BREAK:
            first = next(((at.filename, at.number) for at in self.prepared.step.lines), None)
            variant.runner.capture.breaks[:] = [Break(failure.message, first)]
        self.drop(variant)
        config = variant.runner.config
        if failure.stop is Stop.GRAPH_BREAK and config.fullgraph and self._ranks.size == 1:
            variant.runner.capture.breaks += later_breaks(
                runner_for(self.prepared, tracing_only(config))
            )

    def drop(self, variant: LiveVariant) -> None:
        """Free its compiled code, and undo whatever a failed call left half done."""
        variant.runner.close()
        self.prepared.guard.restore()

    def _warm_in_a_row(self, variants: Sequence[LiveVariant]) -> None:
        """In a loop a graph runs while Python prepares the next. One step hides that.

        A later step finds gradients where the first found none, and so has a graph of its own.
        """
        for variant in variants:
            runner, measured = variant.runner, variant.measured
            if not (measured.runs and runner.config.rewrites.graph):
                continue
            wanted = min(self._clock.batch_for(measured.guess_s, _MOST_IN_A_ROW), _MOST_IN_A_ROW)
            count = self._steps_in_a_row(power_of_two(wanted, 2)) if wanted > 1 else 1
            if count > variant.in_a_row:
                variant.in_a_row = count
                with self._failures_end(variant), runner.active() as run:
                    for _ in range(runner.config.warm_up_calls):
                        self._clock.sample(run, variant.in_a_row)
        self.eager.in_a_row = max((variant.in_a_row for variant in variants), default=1)

    def time(
        self,
        variants: Sequence[LiveVariant],
        *,
        repeat: int | None = None,
        budget_s: float | None = None,
        most_s: float = 0.0,
    ) -> None:
        """Interleave eager with each variant that runs, replacing earlier samples."""
        self.progress(Update(RunStage.TIMING))
        self._warm_eager()
        if (typed := self.as_typed) and not (typed.measured.warm_up or typed.measured.error):
            self._warm_as_typed(typed)
        references: list[Live[Any, Any]] = [self.eager]
        if self.as_typed is not None and self.as_typed.measured.warm_up is not None:
            references.insert(0 if self.baseline is self.as_typed else 1, self.as_typed)
        self._warm_in_a_row(variants)
        while True:
            running = [variant for variant in variants if variant.measured.runs]
            timed: list[Live[Any, Any]] = [*references, *running]
            try:
                samples = timing.interleave(
                    [side.runner for side in timed],
                    [side.measured.guess_s for side in timed],
                    self._clock,
                    references=len(references),
                    repeat=repeat,
                    budget_s=budget_s,
                    most_s=most_s,
                    in_a_row=[side.in_a_row for side in timed],
                )
                break
            except timing.SampleFailed as failure:
                cause = failure.__cause__ or failure
                if failure.index < len(references) or isinstance(cause, CompileMagicError):
                    raise cause from None
                self._ranks.leave_unless_all_fail(cause)
                self._fail(running[failure.index - len(references)], cause)
        for side, own in zip(timed, samples, strict=True):
            slowest, ranks = timing.across_ranks(own, self._ranks, str(self.prepared.device))
            side.note(samples=slowest, ranks=ranks)

    def profile(self, variants: Sequence[LiveVariant], *, with_eager: bool = True) -> None:
        """Measure all but the headline. It comes after the timing, which it must not disturb."""
        prepared, eager = self.prepared, self.eager
        running = [variant for variant in variants if variant.measured.runs]
        self.progress(Update(RunStage.PROFILING))
        self.measure_costs(eager, prepared.unavailable)
        for variant in running:
            self.measure_costs(
                variant, variant.runner.capture.unavailable, variant.runner.pooled_bytes
            )
        if self.settings.profile and (running or not variants):
            if with_eager:
                self.profile_eager()
            with optional("The device's memory bandwidth", prepared.unavailable, WHILE_RUNNING):
                threads = torch.get_num_threads()
                self._bandwidth_bytes_per_s = devices.bandwidth_ceiling(prepared.device, threads)
        for variant in running:
            step_s = variant.measured.guess_s if self.settings.profile else None
            start: Any = LoopStart(variant.runner)
            with arguments.recording(start):
                profile, built = profiles.of_variant(
                    variant.runner, step_s, variant.measured.graphs_run
                )
            variant.note(profile=profile, binaries=built)
            variant.profiled_step_s = step_s
            config = variant.runner.config
            # On an accelerator the trace shows what runs outside the graphs, but not its lines.
            is_traced = prepared.accelerators and not config.rewrites.changes_optimizer
            if step_s and config.rewrites.reach_outside and not is_traced:
                variant.note(uncompiled_ops=())
                with optional(
                    "The ops outside the graphs", variant.runner.capture.unavailable, WHILE_RUNNING
                ):
                    variant.note(uncompiled_ops=profiles.of_uncompiled(prepared, config))
            is_short = not (self._is_slow or prepared.long_loop)  # a loop shows it by itself
            if prepared.changes_state and self._ranks.size == 1 and is_short:
                variant.note(in_use=recompile_in_use(variant.runner))

    def profile_eager(self) -> None:
        """Its ops and its timeline, unless it has them."""
        eager, unavailable = self.eager, self.prepared.unavailable
        step_s = eager.measured.guess_s
        if not eager.measured.ops:
            with optional("Eager's time for each op", unavailable, WHILE_RUNNING):
                eager.note(ops=profiles.of_eager(eager.runner, step_s))
                eager.profiled_step_s = step_s
        if eager.measured.trace is None:
            with optional("Eager's timeline", unavailable, WHILE_RUNNING):
                eager.note(trace=profiles.trace_of(eager.runner, step_s))

    def measure_peak(
        self,
        side: Live[Any, Any],
        unavailable: list[Unavailable],
        pooled_bytes: Callable[[], int] = int,
    ) -> None:
        """Once, since later variants add to what the process holds."""
        is_wanted = self.prepared.accelerators or self.settings.tune
        if is_wanted and side.measured.peak_memory_bytes is None:
            with optional("Peak memory", unavailable, WHILE_RUNNING):
                side.note(peak_memory_bytes=costs.peak_memory_bytes(side.runner, pooled_bytes))

    def measure_costs(
        self,
        side: Live[Any, Any],
        unavailable: list[Unavailable],
        pooled_bytes: Callable[[], int] = int,
    ) -> None:
        self.measure_peak(side, unavailable, pooled_bytes)
        is_one_graph = isinstance(side.runner, Coded) and side.runner.config.rewrites.graph
        if self.prepared.kind == "training" and side.measured.training is None and not is_one_graph:
            with optional("The split of the training step", unavailable, WHILE_RUNNING):
                side.note(training=costs.training_split(side.runner))
        elif self.prepared.kind == "generation" and side.measured.tokens is None:
            with optional("Tokens a second", unavailable, WHILE_RUNNING):
                side.note(tokens=costs.tokens(side.runner))

    def measurements(self, variants: Sequence[LiveVariant]) -> Measurements:
        """As they stand now. The first variant is the headline's."""
        prepared, settings = self.prepared, self.settings
        return Measurements(
            environment=environment(
                prepared.device,
                prepared.step.modes.values["threads"],
                world_size=self._ranks.size,
                bandwidth_bytes_per_s=self._bandwidth_bytes_per_s,
            ),
            step=facts_of(prepared),
            eager=self.eager.measured,
            variants=tuple(frozen(variant).against(self.baseline.measured) for variant in variants),
            as_typed=self.as_typed.measured if self.as_typed else None,
            name=settings.name,
            stages=settings.stage,
            precision=settings.precision,
            max_error=settings.max_error,
            profiled=settings.profile,
            random_check=settings.random_check,
            tracer_stays_attached=settings.profile and stays_attached(prepared.device),
            unavailable=tuple(prepared.unavailable),
        )


def frozen(variant: LiveVariant) -> VariantMeasurements:
    """With all that its runner has recorded so far."""
    runner = variant.runner
    return replace(variant.measured, code=runner.code, capture=runner.capture.snapshot())
