"""For what cannot be put back, a sign that tells whether it has changed."""

from __future__ import annotations

import contextlib
import gc
import io
import operator
import queue
import sys
import types
import zlib
from collections.abc import Iterator, Sized
from typing import Any

from compile_magic.runtime.user_code import home_of
from compile_magic.state.iterators import is_consumable
from compile_magic.state.reach import OUTSIDE, are_atoms, is_array, is_in
from compile_magic.state.records import MOST_ARRAY_BYTES

_MOST_CELLS = 10**6
_MOST_SUMMED_BYTES = 2**31
_MOST_NESTING = 4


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
    """Builtin iterators and generators show their position through what they refer to."""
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


def sign_of(value: Any) -> Any:
    """None for an object that has none."""
    home = home_of(type(value))
    with contextlib.suppress(Exception):  # a library's object may refuse to be looked at
        if isinstance(value, io.IOBase):
            is_console = value in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
            return None if is_console else value.tell()
        if isinstance(value, queue.SimpleQueue):
            return value.qsize()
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
