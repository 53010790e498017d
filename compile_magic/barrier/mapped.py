"""A write to a memory-mapped file makes no call that a stand-in could meet.

So for the repeats, each such mapping of the step's is made copy-on-write, at the same address.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from compile_magic.state import threads
from compile_magic.state.reach import is_array

_MAPS = Path("/proc/self/maps")
_SHARED = re.compile(rb"^(\w+)-(\w+) rw.s (\w+) \S+ (\d+) +(/(?!dev/).*)$", re.MULTILINE)
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000


@dataclass(frozen=True)
class _Mapping:
    start: int
    end: int
    offset: int
    inode: int
    path: bytes

    def holds_any(self, addresses: Iterable[int]) -> bool:
        return any(self.start <= address < self.end for address in addresses)

    def map_again(self, descriptor: int, flags: int) -> None:
        call = ctypes.CDLL(None, use_errno=True).mmap
        call.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
        call.restype = ctypes.c_void_p
        size, access = self.end - self.start, mmap.PROT_READ | mmap.PROT_WRITE
        if (
            call(self.start, size, access, flags | _MAP_FIXED, descriptor, self.offset)
            != self.start
        ):
            raise OSError(ctypes.get_errno(), "could not map it again", os.fsdecode(self.path))


def _shared_mappings() -> list[_Mapping]:
    """The process's shared, writable mappings of ordinary files. Only Linux lists them."""
    found = _SHARED.findall(_MAPS.read_bytes()) if _MAPS.exists() else []
    return [
        _Mapping(int(start, 16), int(end, 16), int(offset, 16), int(inode), path)
        for start, end, offset, inode, path in found
    ]


def _addresses(objects: Iterable[Any]) -> Iterator[int]:
    for value in objects:
        if is_array(value):
            yield value.ctypes.data
        elif type(value) is torch.Tensor and value.is_cpu and value.layout == torch.strided:
            yield value.data_ptr()
        elif isinstance(value, mmap.mmap):
            with contextlib.suppress(TypeError, ValueError):  # read-only, or closed
                yield ctypes.addressof(ctypes.c_char.from_buffer(value))


@contextlib.contextmanager
def copy_on_write(objects: Iterable[Any]) -> Iterator[None]:
    """For a block, what is written to these objects reaches no file."""
    with contextlib.ExitStack() as stack:
        if mappings := _shared_mappings():
            sharing, objects = threads.sharing(), list(objects)  # the list keeps them mapped
            own = list(_addresses(objects))
            others = list(_addresses(filter(sharing.holds, objects)))
            mappings = [m for m in mappings if m.holds_any(own) and not m.holds_any(others)]
        for mapping in mappings:
            try:
                descriptor = os.open(mapping.path, os.O_RDWR)
            except OSError:  # it has been deleted
                continue
            stack.callback(os.close, descriptor)
            if os.fstat(descriptor).st_ino == mapping.inode:
                stack.callback(_share_again, mapping, descriptor)
                mapping.map_again(descriptor, mmap.MAP_PRIVATE | _MAP_NORESERVE)
        yield


def _share_again(mapping: _Mapping, descriptor: int) -> None:
    """Share a mapping again, unless a repeat closed it: its address may be in other use now."""
    own = rf"^0*{mapping.start:x}-0*{mapping.end:x} rw.p \w+ \S+ {mapping.inode} ".encode()
    if re.search(own, _MAPS.read_bytes(), re.MULTILINE):
        mapping.map_again(descriptor, mmap.MAP_SHARED)
