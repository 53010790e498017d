"""The pieces that a static view is made of. One outline of them becomes both text and HTML."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

Tone = Literal["plain", "muted", "good", "warning", "error"]


@dataclass(frozen=True)
class Headline:
    """The answer, and the figures that go with it."""

    lead: str
    rest: Sequence[str]
    tone: Tone


@dataclass(frozen=True)
class Paragraph:
    """A sentence. Words between backticks are code."""

    text: str
    tone: Tone = "plain"
    label: str = ""


@dataclass(frozen=True)
class Code:
    """Source, or other text whose lines must stay as they are."""

    text: str
    language: str = "text"
    caption: str = ""


@dataclass(frozen=True)
class Column:
    """A table's column."""

    title: str
    kind: Literal["text", "code", "number"] = "text"


@dataclass(frozen=True)
class Table:
    """Rows of cells. A row may have details, which HTML folds under it."""

    columns: Sequence[Column]
    rows: Sequence[Sequence[str]]
    details: Sequence[Sequence[Block]] = ()
    open_row: int | None = None


@dataclass(frozen=True)
class Fold:
    """A section that HTML shows as one line until it is opened."""

    title: str
    hint: str
    blocks: Sequence[Block]
    is_open: bool = False


@dataclass(frozen=True)
class Series:
    """The samples of eager or of one variant."""

    label: str
    tone: Tone
    median_s: float | None = None
    samples_s: Sequence[float] = ()
    result: str = ""


@dataclass(frozen=True)
class Distributions:
    """Timings on one axis."""

    series: Sequence[Series]


@dataclass(frozen=True)
class Curves:
    """Speed-up against a variable. Each curve maps a value's index to low, middle and high."""

    variable: str
    values: Sequence[str]
    curves: dict[str, dict[int, tuple[float, float, float]]] = field(default_factory=dict)
    baseline: str = "eager"


Block = Headline | Paragraph | Code | Table | Fold | Distributions | Curves


def table(
    columns: Sequence[Column],
    rows: Sequence[Sequence[str]],
    details: Sequence[Sequence[Block]] = (),
    open_row: int | None = None,
) -> list[Block]:
    """Make a table without its empty columns, or nothing if it has no rows."""
    used = [index for index in range(len(columns)) if any(row[index] for row in rows)]
    kept = [[row[index] for index in used] for row in rows]
    return [Table([columns[index] for index in used], kept, details, open_row)] if used else []


def fold(title: str, hint: str, blocks: Sequence[Block], *, is_open: bool = False) -> list[Block]:
    """Make a section, or nothing if it is empty."""
    return [Fold(title, hint, blocks, is_open)] if blocks else []


def failure(part: str, error: Exception) -> Paragraph:
    """Stand in for a part that could not be shown, so that the rest still is."""
    return Paragraph(f"Could not show {part}: {type(error).__name__}: {error}"[:300], "error")
