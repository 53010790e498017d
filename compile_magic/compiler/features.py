"""When a private torch API moves, lose only the feature that needs it, and say so."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from compile_magic.errors import CompileMagicError, first_line


@dataclass(frozen=True)
class Unavailable:
    """A feature that a run went without."""

    feature: str
    error: str


_MOVED = AttributeError, ImportError, LookupError, TypeError
"""The errors from using an API that has been renamed, moved, or given other parameters."""
WHILE_RUNNING = RuntimeError, OSError
"""What a block that runs the step may meet: no memory, no disk, or another profiler."""


@contextlib.contextmanager
def optional(
    feature: str, unavailable: list[Unavailable], also: tuple[type[Exception], ...] = ()
) -> Iterator[None]:
    """If an API in the block has moved, note that in ``unavailable`` and go on without the feature.

    ``also`` are other errors that lose only the feature.
    """
    expected: tuple[type[Exception], ...] = (*_MOVED, *also)
    try:
        yield
    except CompileMagicError:
        raise
    except expected as error:
        if (found := Unavailable(feature, first_line(error))) not in unavailable:
            unavailable.append(found)
