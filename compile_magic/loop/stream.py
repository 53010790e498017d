"""Replay a loop's requests in their order, eager and compiled, to see how long each one waits."""

from __future__ import annotations

import ast
import contextlib
import functools
import itertools
import math
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from compile_magic.backends.config import Config
from compile_magic.backends.protocol import Runner
from compile_magic.benchmark import sending
from compile_magic.benchmark.experiment import Experiment, experiment_on
from compile_magic.cell.plain_run import PlainRun
from compile_magic.compiler.dynamo.frames import import_compiler
from compile_magic.errors import StepError
from compile_magic.loop.step import statements_of, step_of
from compile_magic.loop.watched import Watched
from compile_magic.report.model import Latencies, Stream
from compile_magic.runtime import interrupts
from compile_magic.runtime.devices import synchronizer
from compile_magic.runtime.progress import Progress, RunStage, Update
from compile_magic.settings import Settings
from compile_magic.step.definition import Call
from compile_magic.workers.channel import Channel
from compile_magic.workers.worker import Lost, run_alone

_LEAST_REQUESTS, _ROUNDS = 5, 3
_REQUESTS = "__requests__"


class _Requests(list[tuple[Any, ...]]):
    """Tells when each request starts, and when the last has ended."""

    tick: Callable[[], None] | None = None

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        tick = _Requests.tick or (lambda: None)
        for request in super().__iter__():
            tick()
            yield request
        tick()


def _latencies(runner: Runner, experiment: Experiment) -> Latencies:
    """Of one run through the requests. The first is left out: it is the restart."""
    synchronize, marks_s = synchronizer(experiment.prepared.accelerators), list[float]()

    def tick() -> None:
        synchronize()
        marks_s.append(time.perf_counter())

    with runner.active() as run:
        experiment.prepared.guard.reset()
        _Requests.tick = tick
        try:
            interrupts.allowed(run)
        finally:
            _Requests.tick = None
    times_s = sorted(end_s - start_s for start_s, end_s in itertools.pairwise(marks_s[1:]))
    return Latencies(
        median_s=statistics.median(times_s),
        p99_s=times_s[math.ceil(0.99 * len(times_s)) - 1],
        worst_s=times_s[-1],
    )


def _restart(parcel: sending.Parcel, channel: Channel) -> float | None:
    """A job: the time that the compiler adds in a new process, whose disk caches are warm."""
    start_s = time.perf_counter()
    import_compiler()
    importing_s = time.perf_counter() - start_s
    with (
        contextlib.suppress(sending.CannotBeSent),
        sending.unpacked(parcel) as (experiment, config),
    ):
        if (compile_s := experiment.compile(config).measured.compile_s) is not None:
            return importing_s + compile_s
    return None


def _restart_s(experiment: Experiment, config: Config) -> float | None:
    with (
        tempfile.TemporaryDirectory(prefix="compile-magic-") as name,
        contextlib.suppress(sending.CannotBeSent, Lost),
    ):
        job = functools.partial(_restart, sending.pack(experiment, Path(name), config))
        restart_s: float | None = run_alone(job, {})
        return restart_s
    return None


def _compared(experiment: Experiment, config: Config, count: int, *, varies: bool) -> Stream:
    _latencies(experiment.eager.runner, experiment)
    stream = Stream(requests=count - 1, eager=_latencies(experiment.eager.runner, experiment))
    with contextlib.closing(experiment.variant(config).runner) as runner:
        try:
            runner.build()
            compiled = _latencies(runner, experiment)
        except Exception:  # a later request can make the compiler raise anything
            experiment.prepared.guard.restore()
            return replace(stream, status="failed")
    variant = experiment.compile(config)
    if variant.measured.runs and varies:
        experiment.time([variant], repeat=_ROUNDS)
    experiment.check([variant])
    if not variant.measured.is_correct:
        return replace(stream, status=variant.measured.status)
    if gain := variant.measured.against(experiment.baseline.measured).comparison:
        stream = replace(stream, speedup=gain.speedup)
    experiment.drop(variant)
    restart_s = _restart_s(experiment, config)
    return replace(stream, status=variant.measured.status, compiled=compiled, restart_s=restart_s)


def stream_of(
    watch: Watched,
    program: PlainRun,
    only: Call | None,
    config: Config,
    settings: Settings,
    progress: Progress,
) -> Stream | None:
    """None if there were too few requests, or they cannot be repeated in a row."""
    kept, requests = watch.kept, watch.requests
    if kept is None or len(requests) < _LEAST_REQUESTS or kept.fetched or kept.taken:
        return None
    first = requests[0]
    names = [name for name in first if any(r.get(name) is not first[name] for r in requests)]
    body = statements_of(kept)
    loop: Any = ast.parse(f"for [{', '.join(names)}] in {_REQUESTS}: pass").body[0]
    for part in ast.walk(loop):
        ast.copy_location(part, body[0])
    loop.body, loop.end_lineno = body, body[-1].end_lineno
    items = _Requests(tuple(request.get(name) for name in names) for request in requests)
    progress(Update(RunStage.REPLAYING))
    with (
        contextlib.suppress(StepError),
        step_of(kept, program, only, body=[loop], more={_REQUESTS: items}) as step,
        experiment_on(step, replace(settings, profile=False, cold=False), progress) as experiment,
    ):
        return _compared(experiment, config, len(items), varies=len(watch.shapes) > 1)
    return None
