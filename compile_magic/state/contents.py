"""Copies of the numbers inside tensors, byte for byte, kept off the device when it is short."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

import torch

from compile_magic.compiler import tensors
from compile_magic.runtime.devices import CPU, free_bytes, is_short_of_memory, reserved_bytes

_Key = tuple[int, int, int]
_DEVICE_SHARE = 0.25  # of the free memory: the step and its compiled twin need the rest


class Contents:
    """Saved stretches of tensor memory. Views and tied weights share one copy."""

    def __init__(self) -> None:
        self._saved: dict[_Key, tuple[torch.Tensor, torch.Tensor]] = {}
        self._on_host = False

    def __bool__(self) -> bool:
        return bool(self._saved)

    def save(self, values: Iterable[torch.Tensor], *, on_host: bool = False) -> None:
        """Copy what these tensors hold now, unless it is saved already."""
        self._copy((w for value in values for w in tensors.byte_windows(value)), on_host)

    def _copy(self, windows: Iterable[torch.Tensor], on_host: bool) -> None:
        windows = itertools.filterfalse(tensors.is_freed, windows)
        new = {key: window for window in windows if (key := _key(window)) not in self._saved}
        homes = {}
        for device in {window.device for window in new.values()}:
            size = sum(window.numel() for window in new.values() if window.device == device)
            fits = size + self.device_bytes(device) <= (free_bytes(device) or 0) * _DEVICE_SHARE
            homes[device] = (
                device if fits and not (on_host or self._on_host or is_short_of_memory()) else CPU
            )
        with tensors.plain():
            for key, window in new.items():
                try:
                    self._saved[key] = window, window.to(homes[window.device], copy=True)
                except torch.OutOfMemoryError:  # the process has a limit, or shares the device
                    homes[window.device] = CPU
                    self._saved[key] = window, window.to(CPU, copy=True)

    def move_to_host(self) -> bool:
        """Give the device its memory back, for good. Says whether there was any to give."""
        on_device = [key for key, (_, copy) in self._saved.items() if copy.device != CPU]
        self._on_host = True
        with tensors.plain():
            for key in on_device:
                self._saved[key] = self._saved[key][0], self._saved[key][1].to(CPU)
        return bool(on_device)

    def crowd_a_device(self) -> bool:
        """Whether a device with copies has little room beyond what is reserved for the step."""
        for device in {copy.device for _, copy in self._saved.values()} - {CPU}:
            reserved, cached = reserved_bytes(device)
            if (free_bytes(device) or 0) - cached < reserved * _DEVICE_SHARE:
                return True
        return False

    def device_bytes(self, device: torch.device) -> int:
        return sum(copy.numel() for _, copy in self._saved.values() if copy.device == device)

    def _changed(self) -> Iterator[_Key]:
        with tensors.plain():
            for key, (window, copy) in self._saved.items():
                if not tensors.is_freed(window) and not _equal(window, copy):
                    yield key

    def changed(self) -> Contents:
        """The stretches that differ from their copies, sharing those copies."""
        subset = Contents()
        subset._saved = {key: self._saved[key] for key in self._changed()}
        return subset

    def joined(self, other: Contents) -> Contents:
        both = Contents()
        both._saved = {**self._saved, **other._saved}
        return both

    def within(self, values: Iterable[torch.Tensor]) -> Contents:
        """The stretches that lie in these tensors' storages."""
        storages = {_key(w)[0] for value in values for w in tensors.byte_windows(value)}
        subset = Contents()
        subset._saved = {key: pair for key, pair in self._saved.items() if key[0] in storages}
        return subset

    @property
    def storages(self) -> set[int]:
        return {key[0] for key in self._saved}

    def covers(self, value: torch.Tensor) -> bool:
        return any(_key(window) in self._saved for window in tensors.byte_windows(value))

    def renewed(self) -> Contents:
        """Copies of the same stretches as they are now."""
        renewed = Contents()
        renewed._copy((window for window, _ in self._saved.values()), on_host=False)
        return renewed

    def restore(self) -> None:
        with tensors.plain():
            # Where stretches overlap, the one that was saved first holds the oldest numbers.
            for window, copy in reversed(self._saved.values()):
                if not tensors.is_freed(window):
                    window.copy_(copy)


def _key(window: torch.Tensor) -> _Key:
    return tensors.storage_id(window), int(window.storage_offset()), window.numel()


def _equal(window: torch.Tensor, copy: torch.Tensor) -> bool:
    window = window.to(copy.device)
    if len(window) % 8 or window.storage_offset() % 8:
        return torch.equal(window, copy)
    return torch.equal(window.view(torch.int64), copy.view(torch.int64))  # several times as fast
