"""For what cannot be put back, a sign that tells whether it has changed."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import io
import operator
import sys
import threading
import types
import zlib
from collections.abc import Callable, Iterator, Sized
from typing import Any

from compile_magic.runtime.user_code import home_of
from compile_magic.state.iterators import is_consumable
from compile_magic.state.reach import (
    OUTSIDE,
    are_atoms,
    is_array,
    is_in,
    is_users_cache,
    unbounded_table,
)
from compile_magic.state.records import MOST_ARRAY_BYTES

_MOST_CELLS = 10**6
_MOST_SUMMED_BYTES = 2**31
_MOST_NESTING = 4
_C_VALUES: Any = (ctypes.Array, ctypes.Structure, ctypes.c_int.__base__)


class _Same:
    """Equal for one and the same object, which it keeps so that its id is not reused."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other._value is self._value


def _shallow(value: Any) -> Any:
    if are_atoms([value]):
        return repr(value)
    return len(value) if type(value) in (list, dict, set) else _Same(value)


def _of_iterator(iterator: Iterator[Any], depth: int = 0) -> list[Any]:
    """A sign of an iterator's position, which built-in ones show through what they refer to."""
    # Asking for these two makes them, which changes the referents.
    attributes, frame = getattr(iterator, "__dict__", {}), getattr(iterator, "gi_frame", None)
    parts: list[Any] = [*gc.get_referents(iterator), *attributes.values()]
    parts += [item for part in parts if type(part) is tuple for item in part[:_MOST_NESTING]]
    inner = (part for part in parts if is_consumable(part) and depth < _MOST_NESTING)
    own = operator.length_hint(iterator), frame and frame.f_lasti, repr(iterator)[:200]
    held = (_shallow(p) for p in parts if not isinstance(p, dict | types.FrameType))
    return [*own, *held, *(_of_iterator(part, depth + 1) for part in inner)]


def _of_table(table: Any) -> Any:
    hashed = sys.modules["pandas"].util.hash_pandas_object
    return table.shape, int(hashed(table).sum()) if table.size <= _MOST_CELLS else None


_BY_HOME: dict[str, Callable[[Any], Any]] = {
    "multiprocessing.sharedctypes": lambda shared: zlib.crc32(shared.get_obj()),
    "multiprocessing.shared_memory": lambda shared: zlib.crc32(shared.buf),
    "mmap": lambda memory: (memory.tell(), zlib.crc32(memory[:_MOST_CELLS])),
    "_hashlib": lambda digest: digest.digest(),
    "_blake2": lambda digest: digest.digest(),
    "decimal": repr,
    "numpy.random.bit_generator": lambda seeds: seeds.n_children_spawned,
    "numpy.random._generator": lambda source: source.bit_generator.seed_seq.n_children_spawned,
}
"""How to read the holders whose state is in C, by the module of their class."""


def sign_of(value: Any) -> Any:
    """A value that changes when the object does; None for an object that has no such sign."""
    home = home_of(type(value))
    with contextlib.suppress(Exception):  # a library's object may refuse to be looked at
        if isinstance(value, io.IOBase):
            is_console = value in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
            return None if is_console else value.tell()
        if is_users_cache(value) and unbounded_table(value) is None:
            return value.cache_info().misses
        if isinstance(value, _C_VALUES):
            return zlib.crc32(value)
        if isinstance(value, threading.Semaphore):
            return vars(value)["_value"]
        if (read := _BY_HOME.get(home)) is not None:
            return read(value)
        if is_array(value):
            is_large = (
                value.flags.writeable and MOST_ARRAY_BYTES < value.nbytes <= _MOST_SUMMED_BYTES
            )
            return zlib.crc32(value) if is_large and not hasattr(value, "filename") else None
        if is_consumable(value):
            return _of_iterator(value)
        if is_in(home, ("pandas",)):
            return _of_table(value) if isinstance(value, Sized) else None
        if is_in(home, OUTSIDE):
            return {name: _shallow(item) for name, item in vars(value).items()}
    return None
