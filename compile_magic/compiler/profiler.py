"""Time marked stretches of a step: by the clock on a CPU, by torch's profiler on a GPU."""

from __future__ import annotations

import bisect
import contextlib
import os
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch

from compile_magic.compiler.observed import DeviceKernel, Span, Trace

_MARK = "compile_magic#"


class Marks:
    """Collects a Span for each stretch from ``begin`` to ``end``."""

    def __init__(self, *, on_device: bool = False) -> None:
        self.spans: list[Span] = []
        self._on_device = on_device
        self._open: Any = None
        self._start = 0.0

    def begin(self) -> None:
        if self._on_device:
            self._open = torch._C._profiler._RecordFunctionFast(f"{_MARK}{len(self.spans)}")
            self._open.__enter__()
        self._start = time.perf_counter()

    def end(self) -> Span:
        elapsed_s = time.perf_counter() - self._start
        if self._on_device:
            self._open.__exit__(None, None, None)
        self.spans.append(Span(0.0 if self._on_device else elapsed_s))
        return self.spans[-1]

    def fill(self, trace: Trace) -> None:
        """Give each mark the device kernels that were launched inside it."""
        for kernel in trace.kernels:
            if kernel.mark is not None:
                self.spans[kernel.mark].time_s += kernel.time_s
                self.spans[kernel.mark].device_kernels.append(kernel.name)


@contextlib.contextmanager
def _native_stderr_dropped() -> Iterator[None]:
    """The profiler's C++ library logs each start and stop, and a notebook would show that."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # a process may have no standard error
            saved = os.dup(2)
            stack.callback(os.close, saved)
            stack.callback(os.dup2, saved, 2)
            with open(os.devnull, "w") as sink:
                os.dup2(sink.fileno(), 2)
        yield


def traced(work: Callable[[], object], device: torch.device) -> Trace:
    """Run ``work``, which must wait for the device, under torch's profiler."""
    if torch._C._autograd._profiler_enabled():
        raise RuntimeError("another profiler is running")
    activities = [torch.profiler.ProfilerActivity.CPU]
    if device.type != "cpu":
        activities.append(getattr(torch.profiler.ProfilerActivity, device.type.upper()))
    with _native_stderr_dropped(), torch.profiler.profile(activities=activities) as profile:
        work()
    return read_events(profile.profiler.kineto_results.events())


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


def read_events(events: list[Any]) -> Trace:
    """Tie each device kernel among the profiler's events to the mark that launched it."""
    marks, on_device = [], []
    op_starts: dict[int, int] = {}
    launches: dict[int, tuple[int, str]] = {}
    guards_ns = 0
    for event in events:
        name = event.name()
        if event.device_type() != torch._C._autograd.DeviceType.CPU:
            if not event.is_user_annotation():
                on_device.append(event)
        elif name.startswith(("cuda", "cuLaunch", "cuMem", "cuGraph", "hip")):
            launches[event.correlation_id()] = event.start_ns(), name
        else:
            if not event.linked_correlation_id():
                op_starts.setdefault(event.correlation_id(), event.start_ns())
            if name.startswith(_MARK):
                marks.append((event.start_ns(), event.end_ns(), int(name[len(_MARK) :])))
            elif name == "TorchDynamo Cache Lookup":
                guards_ns += event.duration_ns()
    marks.sort()
    kernels = []
    for event in sorted(on_device, key=lambda event: event.start_ns()):
        launched_ns, api = launches.get(event.correlation_id(), (0, ""))
        at_ns = launched_ns
        with contextlib.suppress(KeyError):  # the launching op's time is on the marks' own clock
            at_ns = op_starts[event.linked_correlation_id() or -1]
        index = bisect.bisect_right(marks, at_ns, key=lambda mark: mark[0]) - 1
        mark = marks[index][2] if index >= 0 and at_ns <= marks[index][1] else None
        kernels.append(DeviceKernel(event.name(), event.duration_ns() / 1e9, mark, "Graph" in api))
    return Trace(kernels, guards_ns / 1e9)
