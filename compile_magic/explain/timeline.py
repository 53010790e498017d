"""One account of a step's launches, from which its timeline, split and kernel times all come.

Times are taken in a marked pass, and order and gaps in a trace of a plain one.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from compile_magic.compiler.observed import CpuOp, DeviceKernel, Trace
from compile_magic.explain.work import Work, short_name
from compile_magic.report.model import Timeline, TimeSplit

MOST_LAUNCHES = 2000
_LOOK_AHEAD = 6


@dataclass(frozen=True)
class Bar:
    """A launch on the timeline."""

    name: str
    start_s: float
    time_s: float
    work_index: int | None = None


@dataclass(frozen=True)
class Launches:
    work: Sequence[Work]
    """Its times add up to those of ``bars``, if there are any."""
    bars: Sequence[Bar] = ()


def _owners(kernels: Sequence[DeviceKernel], work: Sequence[Work]) -> list[int | None]:
    """A name's n-th launch in the trace is its n-th in the marked pass, where that is sure."""
    queues: dict[str, collections.deque[int]] = collections.defaultdict(collections.deque)
    for index, item in enumerate(work):
        for name in item.device_kernels:
            queues[name].append(index)
    sure = {
        name
        for name, times in collections.Counter(kernel.name for kernel in kernels).items()
        if len(queues[name]) == times and len({bool(work[i].launched) for i in queues[name]}) == 1
    }
    return [queues[kernel.name].popleft() if kernel.name in sure else None for kernel in kernels]


def _fitted(kernels: Sequence[DeviceKernel], traced_s: float, step_s: float) -> list[float]:
    """GPU kernels' starts in ``step_s``. Only gaps are scaled, as profiling slows no kernel."""
    idle_s, reached_s = [0.0], min(kernels[0].start_s, 0.0)  # the two clocks may differ a little
    origin_s = reached_s
    for kernel in kernels:
        idle_s.append(idle_s[-1] + max(kernel.start_s - reached_s, 0.0))
        reached_s = max(reached_s, kernel.start_s + kernel.time_s)
    all_idle_s = idle_s[-1] + max(traced_s - reached_s, 0.0)
    excess_s = max(traced_s, reached_s) - origin_s - step_s
    cut = min(excess_s / all_idle_s, 1.0) if all_idle_s else 0.0
    return [k.start_s - origin_s - cut * s for k, s in zip(kernels, idle_s[1:], strict=True)]


def _on_gpu(trace: Trace, work: Sequence[Work], step_s: float) -> Launches:
    """The trace has every launch, so the work takes its times from there."""
    kernels, owners = trace.kernels, _owners(trace.kernels, work)
    traced: dict[int, list[float]] = collections.defaultdict(list)
    for kernel, owner in zip(kernels, owners, strict=True):
        if owner is not None:
            traced[owner].append(kernel.time_s)
    known_s = [sum(traced[index]) for index in range(len(work))]
    unplaced_s = [
        0.0
        if 0 < len(traced[i]) == len(item.device_kernels)
        else max((item.time_s or 0) - own_s, 0)
        for i, (item, own_s) in enumerate(zip(work, known_s, strict=True))
    ]
    marked_s, left_s = sum(unplaced_s), sum(kernel.time_s for kernel in kernels) - sum(known_s)
    # The C++ wrapper's library calls have no marks, and their time is no other kernel's.
    scale = left_s / marked_s if marked_s and all(w.time_s is not None for w in work) else 1.0
    timed = [
        replace(item, time_s=own_s + scale * rest_s) if own_s or item.time_s else item
        for item, own_s, rest_s in zip(work, known_s, unplaced_s, strict=True)
    ]
    starts_s = _fitted(kernels, trace.step_s or step_s, step_s)
    bars = [
        Bar(short_name(k.name) if at is None else work[at].name, start_s, k.time_s, at)
        for k, at, start_s in zip(kernels, owners, starts_s, strict=True)
    ]
    return Launches(timed, bars)


def _anchors(ops: Sequence[CpuOp], work: Sequence[Work]) -> list[int]:
    """For each piece of work, the traced op that is it, or else the nearest one.

    The trace has ``linear`` where the marked pass has ``addmm``, so not every name is in both.
    """
    launched = {item.name for item in work if item.launched or item.own}
    queues: dict[str | None, collections.deque[int]] = collections.defaultdict(collections.deque)
    for index, op in enumerate(ops):
        queues[op.name if op.name in launched else None].append(index)
    anchors, last = [], {True: 0, False: 0}
    for index, item in enumerate(work):
        is_launch = bool(item.launched or item.own)
        queue = queues[item.name if is_launch and item.name in queues else None]
        near = [ops[at].name for at in itertools.islice(queue, _LOOK_AHEAD)]
        taken = near.index(item.name) + 1 if item.name in near else 0
        if near and not (taken or is_launch):  # the next traced op, unless that is a later one's
            taken = all(later.name != near[0] for later in work[index : index + _LOOK_AHEAD])
        for _ in range(taken):
            last[is_launch] = queue.popleft()
        anchors.append(last[is_launch])
    return anchors


def _on_cpu(trace: Trace, work: Sequence[Work], step_s: float) -> Launches:
    """The work keeps its own times, and the rest of the step is shared out as the trace's gaps."""
    ops, anchors = trace.cpu_ops, _anchors(trace.cpu_ops, work)
    ends_s = [0.0, *(op.start_s + op.time_s for op in ops)]
    gaps_s = [max(op.start_s - end_s, 0.0) for op, end_s in zip(ops, ends_s, strict=False)]
    all_gaps_s = sum(gaps_s) + max((trace.step_s or 0) - ends_s[-1], 0.0)
    rest_s = max(step_s - sum(item.time_s or 0 for item in work), 0.0)
    bars, reached_s, passed = [], 0.0, 0
    for index in sorted(range(len(work)), key=anchors.__getitem__):
        reached_s += sum(gaps_s[passed : anchors[index] + 1]) * rest_s / (all_gaps_s or math.inf)
        bars.append(Bar(work[index].name, reached_s, work[index].time_s or 0.0, index))
        reached_s, passed = reached_s + bars[-1].time_s, anchors[index] + 1
    return Launches(work, bars)


def launches_of(trace: Trace | None, work: Sequence[Work], step_s: float) -> Launches:
    """``step_s`` is the time of the step without a profiler."""
    if trace is not None and trace.kernels:
        return _on_gpu(trace, work, step_s)
    # On a CPU, what the C++ wrapper launches would read as gaps.
    if trace is None or not trace.cpu_ops or any(item.time_s is None for item in work):
        return Launches(work)
    return _on_cpu(trace, work, step_s)


def split_of(launches: Launches, step_s: float, guards_s: float = 0) -> TimeSplit:
    times_s = [item.time_s or 0.0 for item in launches.bars or launches.work]
    other_s = max(step_s - sum(times_s), 0.0)
    guards = guards_s if 0 < guards_s < other_s else None  # more is the profiler's own cost
    return TimeSplit(kernel_s=sum(times_s), other_s=other_s, guards_s=guards, launches=len(times_s))


def timeline_of(
    bars: Sequence[Bar], step_s: float, kernel_indexes: Sequence[int] = ()
) -> Timeline | None:
    """``kernel_indexes`` gives each piece of work its kernel, if the work is listed as kernels."""
    if not bars:
        return None
    shown = bars[:MOST_LAUNCHES]
    keys = [
        (
            bar.name,
            kernel_indexes[bar.work_index] if bar.work_index is not None and kernel_indexes else -1,
        )
        for bar in shown
    ]
    indexes = {key: index for index, key in enumerate(dict.fromkeys(keys))}
    end_us = max(step_s, *(bar.start_s + bar.time_s for bar in bars)) * 1e6
    digits = 1 if shown[-1].start_s > 1e-2 else 2
    return Timeline(
        names=[name for name, _ in indexes],
        name_indexes=[indexes[key] for key in keys],
        starts_us=[round(bar.start_s * 1e6, digits) for bar in shown],
        durations_us=[round(bar.time_s * 1e6, 2) for bar in shown],
        end_us=math.ceil(end_us * 10**digits) / 10**digits,
        kernel_indexes=[index for _, index in indexes] if kernel_indexes else [],
        left_out=len(bars) - len(shown),
    )
