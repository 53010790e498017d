"""Know each cell as its editor shows it: number, id and lines."""

from __future__ import annotations

import linecache
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from compile_magic.magics.old_ipython import cell_number
from compile_magic.magics.timed import untimed
from compile_magic.runtime.notebook import NotebookCell

_MOST_CELLS = 5000


@dataclass(frozen=True)
class Source:
    """The code under a magic, as Python, on the lines where the editor shows it."""

    text: str
    filename: str
    timed: Sequence[range] = ()
    """The lines that were under ``%time`` or ``%%time``."""


@dataclass(frozen=True)
class _Typed:
    count: int
    text: str
    cell_id: str | None


def _blank_lines(text: str) -> int:
    return text[: len(text) - len(text.lstrip())].count("\n")


class Cells:
    """A record of each cell as typed. Call ``started`` and ``finished`` around each cell's run."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._running: list[_Typed] = []
        self._by_count: dict[int, _Typed] = {}
        self._under_magics: dict[str, _Typed] = {}

    def _count(self, stores_history: bool) -> int:
        """The new cell's number. IPython 9 has advanced ``execution_count`` by now; 8 has not."""
        stored = len(self._shell.history_manager.input_hist_raw)
        return int(
            min(self._shell.execution_count, stored)
            if stores_history
            else self._shell.execution_count
        )

    def started(self, info: Any) -> None:
        count = self._count(info.store_history)
        self._running.append(_Typed(count, info.raw_cell, getattr(info, "cell_id", None)))
        self._by_count[count] = self._running[-1]
        both: list[dict[Any, _Typed]] = [self._by_count, self._under_magics]
        for kept in both:
            if len(kept) > _MOST_CELLS:
                del kept[next(iter(kept))]

    def finished(self) -> None:
        self._running[-1:] = []

    def _current(self) -> _Typed:
        if self._running:
            return self._running[-1]
        typed = self._shell.history_manager.input_hist_raw  # the cell that loaded the extension
        return _Typed(max(len(typed) - 1, 1), typed[-1], None)

    @property
    def ends_with_magic(self) -> bool:
        """Whether a magic's result will be the running cell's value."""
        text = self._current().text.strip()
        return text.startswith("%%") or text.rpartition("\n")[2].startswith("%")

    def starts_with(self, words: tuple[str, ...]) -> bool:
        """Whether the running cell starts with one of these words, and no other code runs it."""
        return len(self._running) == 1 and self._current().text.lstrip().startswith(words)

    def source(self, code: str, *, is_cell: bool, untime: bool = False) -> Source:
        """Turn the code under a magic into Python, and register it for tracebacks."""
        typed = self._current()
        start = typed.text.rfind(code.strip()) if code.strip() else -1
        if start < 0:  # the magic was called from Python, or from a function of an earlier cell
            head = "%%compile_bench\n" if is_cell else ""
            typed = _Typed(typed.count, head + code, None)
            start = len(typed.text) - len(code.lstrip())
        above = typed.text[:start].split("\n")[:-1]
        padding = "".join(f"#{line}\n" if line.startswith("%%") else "\n" for line in above)
        text = padding + self._shell.transform_cell(code)
        text, timed = untimed(text, self._shell.transform_cell) if untime else (text, [])
        filename = self._shell.compile.cache(text, typed.count, raw_code=text)
        self._under_magics[filename] = typed
        return Source(text, filename, timed)

    def _latest_first(self, stored: Sequence[str]) -> Iterator[tuple[int, str]]:
        yield from ((count, typed.text) for count, typed in reversed(self._by_count.items()))
        yield from reversed(list(enumerate(stored)))

    def find(self, filename: str) -> NotebookCell | None:
        """The cell behind one of Python's file names, if it is a cell."""
        if typed := self._under_magics.get(filename):
            return NotebookCell(typed.count, typed.text.rstrip().split("\n"), typed.cell_id)
        stored = self._shell.history_manager.input_hist_raw
        count = cell_number(self._shell.compile, filename, self._latest_first(stored))
        if count is None:
            return None
        seen = "".join(linecache.getlines(filename)).rstrip().split("\n")
        typed = self._by_count.get(count) or _Typed(count, "".join(stored[count : count + 1]), None)
        lines, offset = typed.text.rstrip().split("\n"), _blank_lines(typed.text)
        if typed.text.lstrip().startswith("%%") and seen[0].startswith("get_ipython()"):
            return NotebookCell(count, lines, typed.cell_id, offset)
        same = len(lines) - offset == len(seen) and all(
            ours.strip() == theirs.strip() or "get_ipython()" in theirs
            for ours, theirs in zip(lines[offset:], seen, strict=True)
        )
        return (
            NotebookCell(count, lines, typed.cell_id, offset) if same else NotebookCell(count, seen)
        )
