"""What differs between a CPU and an accelerator."""

from __future__ import annotations

import contextlib
import functools
import platform
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch

CPU = torch.device("cpu")


def synchronizer(devices: Iterable[torch.device]) -> Callable[[], None]:
    """A function that waits until these devices have done all queued work."""
    accelerators = [device for device in devices if device.type not in ("cpu", "meta")]

    def synchronize() -> None:
        for device in accelerators:
            torch.accelerator.synchronize(device)

    return synchronize


def device_name(device: torch.device) -> str:
    if name := getattr(torch.get_device_module(device), "get_device_name", None):
        return str(name(device))
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


_SHORT: list[None] = []


@contextlib.contextmanager
def short_of_memory() -> Iterator[None]:
    """For a block, copies go to the host whatever a device reports: a process may have a limit."""
    _SHORT.append(None)
    try:
        yield
    finally:
        _SHORT.pop()


def is_short_of_memory() -> bool:
    return bool(_SHORT)


def free_bytes(device: torch.device) -> int | None:
    """Memory that a new tensor could take, or None where the device does not say."""
    info = getattr(torch.get_device_module(device), "mem_get_info", None)
    if info is None:
        return None
    cached = torch.accelerator.memory_reserved(device) - torch.accelerator.memory_allocated(device)
    free, total = info(device)
    if device.type == "cuda":  # the process may have been given only a share
        share = torch.cuda.get_per_process_memory_fraction(device.index)
        free = min(free, max(share * total - torch.accelerator.memory_reserved(device), 0))
    return int(free) + cached


def peak_bytes(device: torch.device, work: Callable[[], object]) -> int | None:
    """The most memory allocated while ``work`` runs, or None where it is not tracked."""
    if free_bytes(device) is None:
        return None
    torch.accelerator.reset_peak_memory_stats(device)
    work()
    return torch.accelerator.max_memory_allocated(device)


@functools.cache
def bandwidth_ceiling(device: torch.device, threads: int) -> float:
    """Bytes read and written per second by a pass over a buffer too large for the caches.

    It is changed in place, so that the probe adds little to a small model's peak memory.
    """
    size = min(2**26 if device.type == "cpu" else 2**27, (free_bytes(device) or 2**30) // 8)
    buffer = torch.ones(size // 4, dtype=torch.float32, device=device)
    synchronize = synchronizer([device])
    passes = 1 if device.type == "cpu" else 20
    best_s = float("inf")
    for _ in range(3):
        synchronize()
        start = time.perf_counter()
        for _ in range(passes):
            buffer.neg_()
        synchronize()
        best_s = min(best_s, (time.perf_counter() - start) / passes)
    return 2 * size / best_s
