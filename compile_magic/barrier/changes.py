"""What the repeats believe that they have changed outside the process."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")
Moment = dict[Hashable, Any]


class Changes:
    """The repeats' changes, in parts by key. Parts are copied on write, so going back is free."""

    def __init__(self) -> None:
        self._parts: Moment = {}
        self._unshared: set[Hashable] = set()
        """The keys of the parts that no earlier moment holds."""

    def moment(self) -> Moment:
        """The present state, for ``go_to``. It is the same object until a part changes."""
        self._unshared = set()
        return self._parts

    def go_to(self, moment: Moment) -> None:
        self._parts, self._unshared = moment, set()

    def get(self, key: Hashable, default: T) -> T:
        """The part under a key, for reading only."""
        part: T = self._parts.get(key, default)
        return part

    def changing(self, key: Hashable, first: Callable[[], T]) -> T:
        """The part under a key, safe to change in place. ``first`` makes it if it is missing."""
        if key not in self._unshared:
            if not self._unshared:
                self._parts = dict(self._parts)
            self._parts[key] = copy.copy(self._parts[key]) if key in self._parts else first()
            self._unshared.add(key)
        part: T = self._parts[key]
        return part
