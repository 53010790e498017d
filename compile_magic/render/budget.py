"""Keeping a static view small enough to store in a notebook, and saying what it leaves out."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from compile_magic.render.blocks import Block, Code, Paragraph
from compile_magic.report import units

T = TypeVar("T")

# Terminal escapes, direction overrides, and lone surrogates, which no encoding can write.
_CONTROLS = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_COLOURS = re.compile(r"\x1b\[[\d;]*[mK]")  # as in a C++ compiler's errors
_SMALLEST_EXCERPT_CHARS = 400


def printable(text: str, limit: int | None = None) -> str:
    """Drop colours, spell out other control characters, and cut a text that is over the limit."""
    text = _COLOURS.sub("", text)
    if limit is not None and len(text) > limit:
        text = text[: limit - 1] + "…"
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


@dataclass
class Budget:
    """What one attempt at a view may show. ``code_chars`` is used up as code is taken."""

    rows: int
    kernels: int
    code_chars: int
    show_code: bool = True

    def first(self, items: Sequence[T], noun: str) -> tuple[Sequence[T], list[Block]]:
        """Return the items that fit a table, and a line on the others."""
        return items[: self.rows], left_out(len(items) - self.rows, noun)

    def has_code(self) -> bool:
        """Tell whether there is room for a useful piece of code."""
        return self.show_code and self.code_chars >= _SMALLEST_EXCERPT_CHARS

    def code(self, text: str, language: str, caption: str = "", most: int = 0) -> list[Block]:
        """Take whole lines of code while there is room, up to ``most`` characters if given."""
        room = max(min(most or self.code_chars, self.code_chars), _SMALLEST_EXCERPT_CHARS)
        blocks = excerpt(text, language, caption, room)
        self.code_chars -= min(len(text), room)
        return blocks


def excerpt(text: str, language: str, caption: str = "", room: int = 2000) -> list[Block]:
    """Return the first lines of a text, and a line on the others."""
    text = text.strip("\n")
    if len(text) <= room:
        return [Code(text, language, caption)]
    head, newline, _ = text[:room].rpartition("\n")
    shown = head if newline else text[:room] + "…"
    return [Code(shown, language, caption), *left_out(text.count("\n", len(head) + 1) + 1, "line")]


def left_out(number: int, noun: str, advice: str = "") -> list[Block]:
    """Say how many were left out, if any were."""
    text = f"{units.count(number, f'more {noun}')} left out here. {advice}".strip()
    return [Paragraph(text, "muted")] if number > 0 else []


def stored_bytes(text: str) -> int:
    """Return what a text adds to a notebook, where each line is an indented JSON string."""
    return len(json.dumps(text, ensure_ascii=False).encode()) + 10 * text.count("\n")


def fit(draw: Callable[[Budget], str], full: Budget, limit_bytes: int) -> str | None:
    """Draw with less and less until the view fits. Code shrinks before the tables do."""
    steps = [(1, 1), (1, 0.75), (1, 0.5), (0.7, 0.35), (0.5, 0.25), (0.25, 0.1), (0.1, 0), (0, 0)]
    for tables, code in steps:
        view = draw(
            Budget(
                rows=max(2, round(full.rows * tables)),
                kernels=max(2, round(full.kernels * tables)),
                code_chars=round(full.code_chars * code),
                show_code=full.show_code,
            )
        )
        if stored_bytes(view) <= limit_bytes:
            return view
    return None
