"""How a report learns which notebook cell stands behind one of Python's file names."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class NotebookCell:
    """A cell as its editor shows it."""

    execution_count: int
    lines: list[str]
    cell_id: str | None = None
    offset: int = 0
    """How many blank lines the cell starts with, which Python never saw."""


class Notebook:
    """Holds ``find``, which gives the cell behind a file name while the extension is loaded."""

    find: Callable[[str], NotebookCell | None] | None = None
