"""Where a step's time goes, op by op and launch by launch. Measured after the timing."""

from __future__ import annotations

import collections
import contextlib
import functools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch

from compile_magic.backends.coded import Coded
from compile_magic.backends.config import Config
from compile_magic.backends.protocol import CompiledRunner, Runner
from compile_magic.backends.rewrites import FUSED, AppliesTo
from compile_magic.compiler import own_triton, profiler
from compile_magic.compiler.captured import Binary, Graph, OwnLaunch, Span
from compile_magic.compiler.eager_trace import OpTrace
from compile_magic.compiler.features import WHILE_RUNNING, optional
from compile_magic.compiler.inductor import binaries
from compile_magic.compiler.inductor.probe import Probe
from compile_magic.compiler.inductor.wrapper import parse
from compile_magic.compiler.observed import CompiledProfile, Launched, Trace, TracedOp
from compile_magic.compiler.profiler import Marks
from compile_magic.measure.clock import clock_for
from compile_magic.measure.long_loop import LoopStart
from compile_magic.measure.statistics import SLOW_STEP_S
from compile_magic.runtime import interrupts
from compile_magic.step.hooks import around_optimizers, closure_in
from compile_magic.step.prepare import PreparedStep
from compile_magic.step.targets import Target

T = TypeVar("T")
_MOST_INFLATION_S = 40e-6
_TRACED_STEPS = {5e-3: 5, 0.1: 2, math.inf: 1}  # by the time that a step stays under
_BUDGETS_S = {1: 1.0, 3: 0.15, 5: 0.0}  # by the passes done: the time past which they will do


def passes(runner: Runner, once: Callable[[], T]) -> list[T]:
    """Call ``once`` five times if it is quick, three if it is not, and once if it is slow."""
    done, start = [], time.perf_counter()
    while True:
        done.append(once())
        spent_s = runner.prepared.ranks.most(time.perf_counter() - start)
        if spent_s > _BUDGETS_S.get(len(done), math.inf):
            return done


def _typical(done: list[list[T]], span_of: Callable[[T], Span | None]) -> list[T]:
    """The last pass, with each span's median time: one stall then spoils no figure."""
    alike = [items for items in done if len(items) == len(done[-1])]
    for same in zip(*alike, strict=True):
        if spans := [span for item in same if (span := span_of(item))]:
            spans[-1].time_s = statistics.median_low(span.time_s for span in spans)
    return done[-1]


def _fit(spans: list[Span], step_s: float) -> None:
    """Scale spans down to the step's time: on a CPU, timing a tiny op alone makes it slower.

    A larger excess has another cause. It is left for the report to warn of.
    """
    total_s = sum(span.time_s for span in spans)
    if step_s < total_s < 1.1 * step_s + _MOST_INFLATION_S * len(spans):
        for span in spans:
            span.time_s *= step_s / total_s


@contextlib.contextmanager
def _at_timed_speed(
    runner: Runner, run: Callable[[], object], marks: Marks, step_s: float | None
) -> Iterator[None]:
    """Scale a marked pass on a CPU to the speed that the machine had while the step was timed.

    A shared or throttled processor changes speed from one second to the next, and the change would
    be read as time spent outside the kernels. A GPU's kernels keep their speed.
    """
    clock = clock_for(runner.prepared)
    if clock.queued or step_s is None or step_s >= SLOW_STEP_S:
        yield
        return
    clock.prime(run, step_s)
    plain_s = clock.sample(run, clock.batch_for(step_s))
    start = time.perf_counter()
    yield
    plain_s = min(plain_s, time.perf_counter() - start)  # marks only add time; a stall adds more
    for span in marks.spans:
        span.time_s *= step_s / plain_s


def _once(runner: Runner, work: Callable[[], object], *, traced: bool) -> Trace | None:
    clock = clock_for(runner.prepared)

    def finished() -> None:
        interrupts.allowed(work)
        clock.synchronize()

    clock.reset()
    clock.synchronize()
    if traced:
        return profiler.traced(finished, runner.prepared.device)
    finished()
    return None


def _trace(runner: Runner, run: Callable[[], object], step_s: float) -> Trace:
    """Trace one step with no marks of ours, so that its gaps are its own."""
    clock, device = clock_for(runner.prepared), runner.prepared.device
    step_s = clock.ranks.most(step_s)

    def step() -> None:
        interrupts.allowed(run)
        clock.synchronize()

    def steps() -> None:
        torch.zeros(1, device=device)  # the first kernel waits for the profiler's buffers
        for _ in range(next(n for under_s, n in _TRACED_STEPS.items() if step_s < under_s)):
            clock.reset()
            clock.synchronize()
            profiler.as_step(step)

    return profiler.traced(steps, device)


def trace_of(eager: Runner, step_s: float) -> Trace | None:
    """When each op or GPU kernel of an eager step ran, where the profiler can see that."""
    if not profiler.can_trace(eager.prepared.device):
        return None
    start = LoopStart(eager)
    with profiler.detaching(eager.prepared.device), start.active() as run:
        return start.repeated_trace(_trace(eager, run, step_s * start.share))


def of_eager(eager: Runner, step_s: float) -> list[TracedOp]:
    """The ops of one eager step, each with its time, line and module."""
    start: Any = LoopStart(eager)
    ops: list[TracedOp] = start.repeated(_ops(start, step_s * start.share))
    return ops


def _ops(eager: Runner, step_s: float) -> list[TracedOp]:
    on_device = bool(eager.prepared.accelerators)
    depth = 0

    def counting_depth(target: Target, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function, updated=())
        def inside_target(*args: Any, **kwargs: Any) -> Any:
            nonlocal depth
            depth += 1
            try:
                return function(*args, **kwargs)
            finally:
                depth -= 1

        return inside_target

    def once() -> list[TracedOp]:
        marks = Marks(on_device=on_device)
        watcher = OpTrace(marks, lambda: depth > 0)
        with (
            eager.active(counting_depth) as run,
            _at_timed_speed(eager, run, marks, step_s),
            own_triton.watching(
                watcher.add, own_triton.by_marks(marks), eager.prepared.unavailable
            ),
        ):
            trace = _once(eager, lambda: watcher.run(run), traced=on_device)
        if trace is not None:
            marks.fill(trace)
            return [op for op in watcher.ops if op.span.device_kernels]
        watching_s = statistics.median(watcher.idle_s) if len(watcher.idle_s) > 4 else 0.0
        for op in watcher.ops:
            op.span.time_s = max(op.span.time_s - watching_s, op.span.time_s / 4)
        return watcher.ops

    with profiler.detaching(eager.prepared.device):
        ops = _typical(passes(eager, once), lambda op: op.span)
    if not on_device:
        _fit([op.span for op in ops], step_s)
    return ops


def of_uncompiled(typed: PreparedStep, config: Config) -> list[TracedOp]:
    """The ops of a step with a configuration's rewrites, less those of a compiled optimizer."""

    def left_out(step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return closure() if (closure := closure_in(args, kwargs)) else None

    if is_compiled := config.rewrites.compiles_optimizer:
        config = config.rewritten(techniques=config.rewrites.without(AppliesTo.OPTIMIZER))
    if config.rewrites.graph and all(id(own) in typed.names for own in typed.optimizers):
        config = config.with_technique(FUSED) or config
    with (
        around_optimizers(typed.optimizers if is_compiled else (), left_out),
        contextlib.closing(Coded(typed, config.uncompiled())) as runner,
    ):
        runner.build()
        with runner.active() as run:
            step_s = clock_for(typed).sample(run)
        return of_eager(runner, step_s)


def _guards_s(runner: Runner, run: Callable[[], object], trace: Trace, step_s: float) -> float:
    """The time in guards. A short step is called many times, as its first profiled call is slow."""
    clock = clock_for(runner.prepared)
    if not clock.may_batch or clock.ranks.most(step_s) > 2e-3:
        return trace.guards_s
    many = _once(runner, functools.partial(clock.sample, run, 30), traced=True)
    return many.guards_s / 30 if many else 0.0


def _launches(runner: CompiledRunner, probe: Probe, step_s: float | None) -> CompiledProfile:
    """The launches of one compiled step, in order. Given the step's time, also what each took."""
    timed = step_s is not None
    on_device = timed and bool(runner.prepared.accelerators)

    def once() -> list[Launched | OwnLaunch]:
        marks, own = Marks(on_device=on_device), list[OwnLaunch]()
        with (
            runner.unreplayed(),
            runner.active() as run,
            _at_timed_speed(runner, run, marks, step_s),
            probe.marking(marks),
            own_triton.watching(own.append, own_triton.by_marks(marks), runner.capture.unavailable),
        ):
            trace = _once(runner, run, traced=on_device)
        if trace is not None:
            marks.fill(trace)
        return [*probe.launched, *own]

    if step_s is None:
        return _of_launches(once())

    def traced(step_s: float) -> Trace:
        with runner.active() as run:
            trace = _trace(runner, run, step_s)
            return replace(trace, guards_s=_guards_s(runner, run, trace, step_s))

    with profiler.detaching(runner.prepared.device):
        trace = traced(step_s) if on_device else None
        launched = _typical(passes(runner, once), lambda item: item.span)
    if trace is None:
        with probe.naming():
            trace = traced(step_s)
        _fit([item.span for item in launched if item.span], step_s)
    known = collections.Counter(n for x in launched if x.span for n in x.span.device_kernels)
    others = []
    for kernel in trace.kernels:
        known[_same_name(kernel.name, known)] -= 1
        if known[_same_name(kernel.name, known)] < 0:
            others.append(kernel)
    return replace(
        _of_launches(launched),
        is_timed=True,
        trace=trace,
        others=others,
        copied_bytes=probe.copied_bytes,
    )


def _of_launches(launched: list[Launched | OwnLaunch]) -> CompiledProfile:
    own = [item for item in launched if isinstance(item, OwnLaunch)]
    return CompiledProfile([x for x in launched if isinstance(x, Launched)], own_launches=own)


def _of_whole_step(
    runner: CompiledRunner, probe: Probe, step_s: float | None, graphs: Sequence[Graph]
) -> CompiledProfile:
    """Profile a step. A long loop's start stands for it only if that runs each of its graphs."""
    start: Any = LoopStart(runner)
    if start.share < 1:
        with start.active() as run:
            seen = runner.graphs_run(lambda: clock_for(runner.prepared).sample(run))
        start = LoopStart(runner, whole=len(seen) < len(graphs))
    profile = _launches(start, probe, step_s and step_s * start.share)
    return replace(
        profile,
        launched=start.repeated(profile.launched),
        own_launches=start.repeated(profile.own_launches),
        others=start.repeated(profile.others),
        trace=profile.trace and start.repeated_trace(profile.trace),
        copied_bytes=round(profile.copied_bytes / start.share),
    )


def of_variant(
    runner: CompiledRunner, step_s: float | None, graphs: Sequence[Graph] = ()
) -> tuple[CompiledProfile | None, dict[tuple[str, str], Binary]]:
    """One step's launches, timed if the step's time is given, and the built kernels behind them."""
    probe, unavailable, profile = Probe(runner.capture), runner.capture.unavailable, None
    if step_s is not None:
        with optional("Each kernel's time", unavailable, WHILE_RUNNING):
            profile = _of_whole_step(runner, probe, step_s, graphs)
    if profile is None:
        with optional("The kernels that ran", unavailable, WHILE_RUNNING):
            profile = _of_whole_step(runner, probe, None, graphs)
    built = {}
    for launched in profile.launched if profile else ():
        key = launched.wrapper.path, launched.launch.name
        if (kernel := probe.kernels.get(key)) is not None and key not in built:
            with optional("Kernels' launch configurations", unavailable, WHILE_RUNNING):
                definition = parse(launched.wrapper.code).definitions[key[1]]
                built[key] = binaries.describe(definition, kernel)
    return profile, built


def _same_name(name: str, known: collections.Counter[str]) -> str:
    """A kernel's name among ``known``. In a CUDA graph, a memset or a copy goes by another."""
    kind = name[:6].lower()
    if name in known or kind not in ("memset", "memcpy"):
        return name
    return next((other for other in known if other[:6].lower() == kind), name)
