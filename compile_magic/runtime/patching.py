"""Change an object for the length of a block."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

ABSENT: Any = object()
"""A value that stands for an entry which is not there."""


def set_item(table: dict[str, Any], name: str, value: Any) -> None:
    if value is ABSENT:
        table.pop(name, None)
    else:
        table[name] = value


@contextlib.contextmanager
def replaced_item(table: dict[str, Any], name: str, value: Any) -> Iterator[None]:
    before = table.get(name, ABSENT)
    set_item(table, name, value)
    try:
        yield
    finally:
        set_item(table, name, before)


def replaced(owner: Any, name: str, value: Any) -> AbstractContextManager[None]:
    """Give an object an attribute of its own for a block, past any ``__setattr__``."""
    return replaced_item(vars(owner), name, value)
