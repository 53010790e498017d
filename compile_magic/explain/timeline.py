"""When each kernel of one profiled step ran, eager or compiled."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from compile_magic.compiler.observed import CpuOp, DeviceKernel, Trace
from compile_magic.explain.work import Work, short_name
from compile_magic.measure.measurements import EagerMeasurements, VariantMeasurements
from compile_magic.report.model import Timeline

MOST_LAUNCHES = 2000


@dataclass(frozen=True)
class _Owner:
    """The op or kernel that a launch is shown as in the timeline."""

    name: str
    kernel_index: int = -1
    is_in_wrapper: bool = False


def _owners(names: Sequence[str], known: Iterable[tuple[str, _Owner]]) -> Iterator[_Owner | None]:
    """Match a trace with the marked pass: a name's n-th launch in one is its n-th in the other.

    Where that could be wrong, a launch has no owner.
    """
    queues: dict[str, collections.deque[_Owner]] = collections.defaultdict(collections.deque)
    for name, owner in known:
        queues[name].append(owner)
    sure = {
        name
        for name, times in collections.Counter(names).items()
        if len(queues[name]) == times and len({o.is_in_wrapper for o in queues[name]}) == 1
    }
    return (queues[name].popleft() if name in sure else None for name in names)


def _on_cpu(ops: Sequence[CpuOp], scale: float) -> list[CpuOp]:
    """Scale CPU ops' starts and lengths alike: the profiler slows ops and Python equally."""
    return [CpuOp(op.name, op.start_s * scale, op.time_s * scale) for op in ops[:MOST_LAUNCHES]]


def _on_gpu(kernels: Sequence[DeviceKernel], traced_s: float, step_s: float) -> list[DeviceKernel]:
    """Fit GPU kernels to ``step_s`` by scaling only the gaps: profiling slows only launches."""
    idle_s, reached_s = [0.0], min(kernels[0].start_s, 0.0)  # the two clocks may differ a little
    origin_s = reached_s
    for kernel in kernels:
        idle_s.append(idle_s[-1] + max(kernel.start_s - reached_s, 0.0))
        reached_s = max(reached_s, kernel.start_s + kernel.time_s)
    all_idle_s = idle_s[-1] + max(traced_s - reached_s, 0.0)
    excess_s = max(traced_s, reached_s) - origin_s - step_s
    cut = min(excess_s / all_idle_s, 1.0) if all_idle_s else 0.0
    return [
        replace(kernel, start_s=kernel.start_s - origin_s - cut * before_s)
        for kernel, before_s in zip(kernels, idle_s[1:], strict=True)
    ]


def _timeline(
    trace: Trace | None, step_s: float, known: Iterable[tuple[str, _Owner]]
) -> Timeline | None:
    """Build a trace's timeline, fitted to ``step_s``, the time of the step without a profiler."""
    if trace is None or not trace.step_s or not (trace.kernels or trace.cpu_ops):
        return None
    launches: Sequence[CpuOp | DeviceKernel] = (
        _on_gpu(trace.kernels, trace.step_s, step_s)
        if trace.kernels
        else _on_cpu(trace.cpu_ops, step_s / trace.step_s)
    )
    names = [launch.name for launch in trace.kernels or trace.cpu_ops]
    shown, owners = launches[:MOST_LAUNCHES], _owners(names, known)
    keys = [
        (owner.name, owner.kernel_index) if owner else (short_name(launch.name), -1)
        for launch, owner in zip(shown, owners, strict=False)
    ]
    indexes = {key: index for index, key in enumerate(dict.fromkeys(keys))}
    end_us = max(step_s, *(launch.start_s + launch.time_s for launch in launches)) * 1e6
    shown_us = (shown[-1].start_s + shown[-1].time_s) * 1e6
    digits = 0 if shown_us > 1e5 else 1 if shown_us > 100 else 2
    return Timeline(
        names=[name for name, _ in indexes],
        name_indexes=[indexes[key] for key in keys],
        starts_us=[round(launch.start_s * 1e6, digits) for launch in shown],
        durations_us=[round(launch.time_s * 1e6, digits) for launch in shown],
        end_us=math.ceil(end_us * 10**digits) / 10**digits,
        kernel_indexes=[index for _, index in indexes],
        left_out=len(names) - len(shown),
    )


def of_eager(eager: EagerMeasurements) -> Timeline | None:
    """The eager step's timeline, where a GPU kernel has the name of the op that launched it."""
    ops = eager.ops or ()
    known = ((name, _Owner(op.label)) for op in ops for name in op.span.device_kernels)
    found = _timeline(eager.trace, eager.guess_s, known) if eager.samples else None
    return found and replace(found, kernel_indexes=[])


def of_variant(
    measured: VariantMeasurements, work: Sequence[Work], kernel_indexes: Sequence[int]
) -> Timeline | None:
    trace = measured.profile.trace if measured.profile and measured.samples else None
    if trace is None or (not trace.kernels and any(item.time_s is None for item in work)):
        return None  # on a CPU, what the C++ wrapper launches would read as gaps
    known = (
        (name, _Owner(item.name, index, item.launched is not None))
        for item, index in zip(work, kernel_indexes, strict=True)
        for name in (item.device_kernels if trace.kernels else [item.name])
    )
    return _timeline(trace, measured.guess_s, known)
