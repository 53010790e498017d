"""What the repeats believe that they have changed outside the process."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")
Moment = dict[Hashable, Any]


class Changes:
    """Parts under keys. A part is copied before it is changed, so going back costs nothing."""

    def __init__(self) -> None:
        self._parts: Moment = {}
        self._unshared: set[Hashable] = set()
        """The keys of the parts that no earlier moment holds."""

    def moment(self) -> Moment:
        """The present. It is one and the same object until a part changes."""
        self._unshared = set()
        return self._parts

    def go_to(self, moment: Moment) -> None:
        self._parts, self._unshared = moment, set()

    def get(self, key: Hashable, default: T) -> T:
        """A part, to read."""
        part: T = self._parts.get(key, default)
        return part

    def changing(self, key: Hashable, first: Callable[[], T]) -> T:
        """A part, to change in place. ``first`` makes it if there is none yet."""
        if key not in self._unshared:
            if not self._unshared:
                self._parts = dict(self._parts)
            self._parts[key] = copy.copy(self._parts[key]) if key in self._parts else first()
            self._unshared.add(key)
        part: T = self._parts[key]
        return part
