"""Time marked stretches of a step: by the clock on a CPU, by torch's profiler on a GPU."""

from __future__ import annotations

import bisect
import contextlib
import functools
import os
import re
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch

from compile_magic.compiler.captured import Span
from compile_magic.compiler.observed import CpuOp, DeviceKernel, Trace
from compile_magic.compiler.tensors import NO_DATA_OPS

_MARK = "compile_magic#"
_STEP = "compile_magic step"
_LAUNCH = "compile_magic launches "
_OP = re.compile(r"(\w+)::(\w+)")


class Marks:
    """Collects a Span for each stretch from ``begin`` to ``end``, less the stretches inside it."""

    def __init__(self, *, on_device: bool = False) -> None:
        self.spans: list[Span] = []
        self._on_device = on_device
        self._open: list[tuple[Span, Any, float]] = []

    @property
    def is_open(self) -> bool:
        return bool(self._open)

    def begin(self) -> None:
        span, record = Span(), None
        if self._on_device:
            record = torch._C._profiler._RecordFunctionFast(f"{_MARK}{len(self.spans)}")
            record.__enter__()
        self.spans.append(span)
        self._open.append((span, record, time.perf_counter()))

    def end(self) -> Span:
        now = time.perf_counter()
        span, record, start = self._open.pop()
        if record is not None:
            record.__exit__(None, None, None)
            return span
        span.time_s += now - start
        if self._open:
            self._open[-1][0].time_s -= now - start
        return span

    def fill(self, trace: Trace) -> None:
        """Give each mark the device kernels that were launched inside it."""
        for kernel in trace.kernels:
            if kernel.mark is not None:
                self.spans[kernel.mark].time_s += kernel.time_s
                self.spans[kernel.mark].device_kernels.append(kernel.name)


@contextlib.contextmanager
def native_stderr_dropped() -> Iterator[None]:
    """For a block, drop native stderr: a notebook would show each profiler start and stop."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # a process may have no standard error
            saved = os.dup(2)
            stack.callback(os.close, saved)
            stack.callback(os.dup2, saved, 2)
            with open(os.devnull, "w") as sink:
                os.dup2(sink.fileno(), 2)
        yield


def as_step(work: Callable[[], object]) -> None:
    """Run one step, which must wait for the device. A trace keeps only its quickest step."""
    # Compiled code that sees this flag takes a slower path, to describe itself to the profiler.
    unseen = patch.object(torch.autograd.profiler, "_is_profiler_enabled", False)
    with unseen, torch._C._profiler._RecordFunctionFast(_STEP):
        work()


def as_launch(name: str) -> contextlib.AbstractContextManager[None]:
    """Make a block one op of a trace. That costs what the profiler spends on any op."""
    return torch._C._profiler._RecordFunctionFast(_LAUNCH + name)


def can_trace(device: torch.device) -> bool:
    """Whether torch's profiler sees this device's kernels. It sees none on Apple's MPS."""
    return hasattr(torch.profiler.ProfilerActivity, device.type.upper())


def traced(work: Callable[[], object], device: torch.device) -> Trace:
    """Run ``work``, which must wait for the device, under torch's profiler."""
    if torch._C._autograd._profiler_enabled():
        raise RuntimeError("another profiler is running")
    if not can_trace(device):
        raise LookupError(f"torch's profiler sees no kernels on {device.type}")
    activities = [torch.profiler.ProfilerActivity.CPU]
    if device.type != "cpu":
        activities.append(getattr(torch.profiler.ProfilerActivity, device.type.upper()))
    with native_stderr_dropped(), torch.profiler.profile(activities=activities) as profile:
        work()
    return read_events(profile.profiler.kineto_results.events(), on_cpu=device.type == "cpu")


def stays_attached(device: torch.device) -> bool:
    """Whether CUDA's tracer cannot be detached: before CUDA 12.6, that crashes CUDA graphs."""
    if device.type != "cuda" or torch.version.cuda is None:
        return False
    version = tuple(map(int, torch.version.cuda.split(".")[:2]))
    return version < (12, 6) or os.environ.get("TEARDOWN_CUPTI") == "0"


@contextlib.contextmanager
def detaching(device: torch.device) -> Iterator[None]:
    """Detach CUDA's tracer after a block of profiles.

    Torch leaves it attached, and every later launch in the process then costs about 40% more. That
    would slow the user's code, and flatter the compiled side of the next run.
    """
    try:
        yield
    finally:
        attached = device.type == "cuda" and not torch._C._autograd._profiler_enabled()
        if attached and not stays_attached(device):
            with patch.dict(os.environ, TEARDOWN_CUPTI="1"):
                traced(lambda: torch.cuda.synchronize(device), device)
                for _ in range(5):  # a thread does it, on the next call into CUDA
                    time.sleep(0.01)
                    torch.cuda.synchronize(device)


@functools.cache
def _is_idle(space: str, name: str) -> bool:
    """Whether an op by itself touches no data. ``reshape`` and ``to`` may call one that does."""
    if name.startswith(NO_DATA_OPS) or name in ("item", "result_type"):
        return True
    schemas = torch._C._jit_get_schemas_for_operator(f"{space}::{name}")
    aliases = (result.alias_info for schema in schemas for result in schema.returns)
    return any(alias is not None and not alias.is_write for alias in aliases)


def _cpu_ops(events: list[tuple[int, int, str]], origin_ns: int) -> list[CpuOp]:
    """The outermost ops and launches, of those that touch data or call one that does."""
    ops, outer, until_ns = [], None, 0
    for start_ns, end_ns, name in sorted(events, key=lambda event: (event[0], -event[1])):
        op = _OP.fullmatch(name)
        if not (op or name.startswith(_LAUNCH)):
            continue
        if start_ns >= until_ns:
            shown, until_ns = name.removeprefix(_LAUNCH).replace("::", "."), end_ns
            outer = CpuOp(shown, (start_ns - origin_ns) / 1e9, (end_ns - start_ns) / 1e9)
        if outer is not None and not (op and _is_idle(op[1], op[2])):
            ops.append(outer)
            outer = None
    return ops


def _quickest_step(events: list[Any]) -> tuple[int, int] | None:
    """The start and end of the quickest step: the first one is slow, and any may stall."""
    steps = [(event.start_ns(), event.end_ns()) for event in events if event.name() == _STEP]
    return min(steps, key=lambda step: step[1] - step[0], default=None)


def _enclosing(marks: list[tuple[int, int, int]]) -> list[int]:
    """For each mark, the index of the one around it, or -1."""
    outer: list[int] = []
    for index, (start_ns, _, _) in enumerate(marks):
        around = index - 1
        while around >= 0 and marks[around][1] < start_ns:
            around = outer[around]
        outer.append(around)
    return outer


def read_events(events: list[Any], *, on_cpu: bool = False) -> Trace:
    """Tie each device kernel among the profiler's events to the mark that launched it."""
    marks, on_device, on_host = [], [], []
    op_starts: dict[int, int] = {}
    launches: dict[int, tuple[int, str]] = {}
    guards_ns, step = 0, _quickest_step(events)
    first_ns, last_ns = step or (min((event.start_ns() for event in events), default=0), 2**63)
    for event in events:
        name, start_ns = event.name(), event.start_ns()
        if event.device_type() != torch._C._autograd.DeviceType.CPU:
            if not event.is_user_annotation():
                on_device.append(event)
        elif name.startswith(("cuda", "cuLaunch", "cuMem", "cuGraph", "hip")):
            launches[event.correlation_id()] = start_ns, name
        else:
            if not on_cpu and not event.linked_correlation_id():
                op_starts.setdefault(event.correlation_id(), start_ns)
            if not first_ns <= start_ns <= last_ns:
                continue
            if name.startswith(_MARK):
                marks.append((start_ns, event.end_ns(), int(name[len(_MARK) :])))
            elif name == "TorchDynamo Cache Lookup":
                guards_ns += event.duration_ns()
            elif on_cpu and step:
                on_host.append((start_ns, event.end_ns(), name))
    marks.sort()
    kernels, outer = [], _enclosing(marks)
    for event in sorted(on_device, key=lambda event: event.start_ns()):
        launched_ns, api = launches.get(event.correlation_id(), (0, ""))
        at_ns = launched_ns
        with contextlib.suppress(KeyError):  # the launching op's time is on the marks' own clock
            at_ns = op_starts[event.linked_correlation_id() or -1]
        if not first_ns <= (at_ns or event.start_ns()) <= last_ns:
            continue
        index = bisect.bisect_right(marks, at_ns, key=lambda mark: mark[0]) - 1
        while index >= 0 and at_ns > marks[index][1]:
            index = outer[index]
        mark = marks[index][2] if index >= 0 else None
        times_s = event.duration_ns() / 1e9, (event.start_ns() - first_ns) / 1e9
        kernels.append(DeviceKernel(event.name(), times_s[0], mark, "Graph" in api, times_s[1]))
    step_s = (last_ns - first_ns) / 1e9 if step else None
    return Trace(kernels, guards_ns / 1e9, _cpu_ops(on_host, first_ns), step_s)
