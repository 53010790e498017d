"""What differs between a CPU and an accelerator."""

from __future__ import annotations

import contextlib
import functools
import platform
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

CPU = torch.device("cpu")


def synchronizer(devices: Iterable[torch.device]) -> Callable[[], None]:
    """A function that waits until these devices have done all queued work."""
    accelerators = [device for device in devices if device.type not in ("cpu", "meta")]

    def synchronize() -> None:
        for device in accelerators:
            torch.accelerator.synchronize(device)

    return synchronize


def has_float64(device: torch.device) -> bool:
    return device.type != "mps"


def as_float64(tensor: torch.Tensor, device: torch.device | None = None) -> torch.Tensor:
    """A tensor as float64 on ``device`` or its own, or on the host if need be. Maybe no copy."""
    device = device or tensor.device
    return tensor.to(device if has_float64(device) else CPU).to(torch.float64)


def device_name(device: torch.device) -> str:
    if device.type == "mps":
        return str(getattr(torch.backends.mps, "get_name", lambda: "Apple GPU")())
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


def _allocator(device: torch.device) -> Any:
    """The device module with memory figures, or None. ``torch.accelerator`` gets them in 2.9."""
    module = torch.get_device_module(device)
    return module if hasattr(module, "mem_get_info") else None


def reserved_bytes(device: torch.device) -> tuple[int, int]:
    """What the allocator holds, and the part of it that no tensor uses; zeros if it is not told."""
    if (allocator := _allocator(device)) is None:
        return 0, 0
    reserved = allocator.memory_reserved(device)
    return reserved, reserved - allocator.memory_allocated(device)


def release_unused(device: torch.device) -> None:
    """Give other processes the memory that the allocator holds and no tensor uses."""
    if (allocator := _allocator(device)) is not None:
        allocator.empty_cache()


def free_bytes(device: torch.device) -> int | None:
    """Memory that a new tensor could take, or None where the device does not say."""
    if (allocator := _allocator(device)) is None:
        return None
    (reserved, cached), (free, total) = reserved_bytes(device), allocator.mem_get_info(device)
    if device.type == "cuda":  # the process may have been given only a share
        share = torch.cuda.get_per_process_memory_fraction(device.index)
        free = min(free, max(share * total - reserved, 0))
    return int(free) + cached


def peak_bytes(device: torch.device, work: Callable[[], object]) -> int | None:
    """The most memory allocated while ``work`` runs, or None where it is not tracked."""
    if (allocator := _allocator(device)) is None:
        return None
    allocator.reset_peak_memory_stats(device)
    work()
    return int(allocator.max_memory_allocated(device))


def idle_pool_bytes(device: torch.device, pools: Collection[tuple[int, ...]]) -> int:
    """The memory that some pools of CUDA graphs keep with no tensor in it."""
    return sum(
        segment["total_size"] - segment["allocated_size"]
        for segment in (torch.cuda.memory_snapshot() if pools else ())
        if tuple(segment["segment_pool_id"]) in pools and segment["device"] == device.index
    )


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


def _square_products(square: torch.Tensor) -> list[Callable[[], object]]:
    """On a CPU a convolution goes through another library, which can be twice as fast."""
    side = len(square)
    image, weight = square.view(1, side, 1, side).permute(0, 3, 1, 2), square.view(side, side, 1, 1)
    others = [functools.partial(torch.conv2d, image, weight)] if square.is_cpu else []
    return [functools.partial(torch.mm, square, square), *others]


def arithmetic_ceiling(device: torch.device, dtype: torch.dtype) -> float:
    """Floating-point operations per second in the best of some ever larger square products."""
    synchronize, best_per_s = synchronizer([device]), 0.0
    passes = 1 if device.type == "cpu" else 8
    for side in (256, 512, 1024, 2048, 4096):
        if 8 * side**2 * dtype.itemsize > (free_bytes(device) or 2**40):
            break
        square, times_s = torch.full((side, side), 1 / side, dtype=dtype, device=device), []
        for product in 3 * _square_products(square):
            synchronize()
            start = time.perf_counter()
            for _ in range(passes):
                product()
            synchronize()
            times_s.append(time.perf_counter() - start)
        best_per_s = max(best_per_s, 2 * side**3 * passes / min(times_s))
        if min(times_s) > 0.002:
            break
    return best_per_s
