"""The memory that work takes on a CPU, whose allocator keeps no peak, from torch's profiler."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch

from compile_magic.compiler.profiler import native_stderr_dropped


def most_allocated(work: Callable[[], object]) -> int:
    """The most bytes that tensors made during ``work`` hold at once."""
    if torch._C._autograd._profiler_enabled():
        raise RuntimeError("another profiler is running")
    profiler: Any = torch.autograd.profiler.profile(profile_memory=True, use_kineto=True)
    with native_stderr_dropped(), profiler:
        work()
    events = (event for event in profiler.kineto_results.events() if event.name() == "[memory]")
    in_order = sorted(events, key=lambda event: event.start_ns())
    return int(max(itertools.accumulate(event.nbytes() for event in in_order), default=0))
