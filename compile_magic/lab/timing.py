"""Time two kernels, interleaved. Every launch starts from the model's bytes.

Left alone, a buffer that is changed in place would drift to infinity or out of an index's range,
and an output would already hold the answer.
"""

from __future__ import annotations

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from compile_magic.compiler.inductor.editable import Use
from compile_magic.lab.arena import Arena
from compile_magic.lab.inputs import POISON
from compile_magic.measure import timing
from compile_magic.runtime import devices
from compile_magic.settings.lab import TrySettings

_SAMPLE_S = 2e-3
_LEAST_FLUSH_BYTES = 2**28


@dataclass(frozen=True)
class _Kernel:
    launch: Callable[[], object]
    compiles: int = 0

    @contextlib.contextmanager
    def active(self) -> Iterator[Callable[[], object]]:
        yield self.launch


@dataclass(frozen=True, kw_only=True)
class _HostClock(timing.Clock):
    between_s: float = 0.0
    """What a launch costs outside its own time."""
    on_sample: Callable[[], None] = lambda: None

    def batch_for(self, call_s: float, in_a_row: int = 1) -> int:
        return max(1, math.ceil(_SAMPLE_S / (call_s + self.between_s)))

    def sample(self, run: Callable[[], Any], calls: int = 1) -> float:
        self.on_sample()
        return self._total_s(run, calls) / calls

    def _total_s(self, run: Callable[[], Any], calls: int) -> float:
        total_s = 0.0
        for _ in range(calls):
            self.reset()
            start = time.perf_counter()
            run()
            total_s += time.perf_counter() - start
        return total_s


@dataclass(frozen=True, kw_only=True)
class _DeviceClock(_HostClock):
    """Times by device events. The reset keeps the device busy while Python queues the launch."""

    device: torch.device

    def _total_s(self, run: Callable[[], Any], calls: int) -> float:
        event = functools.partial(torch.get_device_module(self.device).Event, enable_timing=True)
        pairs = [(event(), event()) for _ in range(calls)]
        for start, end in pairs:
            self.reset()
            start.record()
            run()
            end.record()
        self.synchronize()
        return float(sum(start.elapsed_time(end) for start, end in pairs)) / 1e3


def _resets(arena: Arena, device: torch.device, written: Sequence[str]) -> list[Callable[[], Any]]:
    resets: list[Callable[[], Any]] = []
    for slab in arena.slabs:
        if slab.buffer.use is Use.WRITES:
            resets.append(functools.partial(slab.inside.fill_, POISON))
        elif slab.buffer.use is Use.SCRATCH or slab.buffer.name in written:
            resets.append(functools.partial(slab.inside.copy_, slab.before[slab.start : slab.end]))
    if device.type != "cpu":  # empty the L2 cache, as the rest of a model's step does
        properties = torch.get_device_module(device).get_device_properties(device)
        size = max(2 * getattr(properties, "L2_cache_size", 0), _LEAST_FLUSH_BYTES)
        size = min(size, (devices.free_bytes(device) or 2 * size) // 2)
        resets.append(torch.empty(size // 4, dtype=torch.int32, device=device).zero_)
    return resets


def interleaved(
    launches: Sequence[Callable[[], object]],
    arena: Arena,
    device: torch.device,
    written: Sequence[str],
    settings: TrySettings,
    on_sample: Callable[[], None],
) -> list[timing.Samples]:
    """Time kernels on a filled and saved arena. ``written`` names the buffers that they change."""
    resets, synchronize = _resets(arena, device, written), devices.synchronizer([device])

    def reset() -> None:
        for one in resets:
            one()

    def reset_s() -> float:
        start = time.perf_counter()
        reset()
        synchronize()
        return time.perf_counter() - start

    parts: dict[str, Any] = {
        "reset": reset,
        "synchronize": synchronize,
        "on_sample": on_sample,
        "between_s": min(reset_s() for _ in range(3)),
    }
    clock = _HostClock(**parts) if device.type == "cpu" else _DeviceClock(device=device, **parts)
    kernels = [_Kernel(launch) for launch in launches]
    guesses_s = [timing.warm_up(kernel, clock, least=1).steady_s for kernel in kernels]
    return timing.interleave(
        kernels, guesses_s, clock, repeat=settings.repeat, budget_s=settings.time
    )
