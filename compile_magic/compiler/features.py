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


@contextlib.contextmanager
def optional(feature: str, unavailable: list[Unavailable]) -> Iterator[None]:
    """If the block fails, note that in ``unavailable`` and go on without the feature."""
    try:
        yield
    except CompileMagicError:
        raise
    except Exception as error:
        if (found := Unavailable(feature, first_line(error))) not in unavailable:
            unavailable.append(found)
