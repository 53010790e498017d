"""Name a line as the user knows it, and keep its text for the report."""

from __future__ import annotations

import linecache
import os
import re
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from compile_magic.compiler.captured import Position
from compile_magic.report.model import Excerpt, Origin, SourceFile
from compile_magic.runtime.notebook import Notebook, NotebookCell
from compile_magic.runtime.user_code import is_users, library_root

_CONTEXT_LINES = 4
_MOST_COLUMNS = 400
_QUOTED_FILE = re.compile(r'File "([^"]+)", line (\d+)')
_CELL_FILE = re.compile(r"ipykernel_\d+[/\\]\d+\.py$")
_PACKAGE_FOLDER = re.compile(r"(?:[A-Za-z]:)?[/\\][^\s\"']*?(?:site|dist)-packages[/\\]")


def without_home(text: str) -> str:
    """``text`` with ``~`` for the home folder."""
    home = str(Path.home()).rstrip("/\\")
    return re.sub(rf"(?<![\w.]){re.escape(home)}(?=[/\\])", "~", text) if home else text


def _relative(filename: str) -> str:
    if root := library_root(filename):
        return os.path.relpath(filename, root).replace(os.sep, "/")
    roots = [sysconfig.get_path("stdlib"), *(os.path.abspath(entry) for entry in sys.path)]
    inside = [root for root in roots if filename.startswith(root.rstrip(os.sep) + os.sep)]
    if not inside:
        return os.path.basename(filename)
    return os.path.relpath(filename, max(inside, key=len)).replace(os.sep, "/")


@dataclass
class _File:
    label: str
    lines: list[str]
    cell: NotebookCell | None
    is_librarys: bool
    wanted: set[int]

    def excerpts(self) -> Iterator[Excerpt]:
        """Yield the wanted lines, with context only in a library: the user's may hold a key."""
        reach = _CONTEXT_LINES if self.is_librarys else 0
        spans: list[list[int]] = []
        for line in sorted(n for n in self.wanted if 1 <= n <= len(self.lines)):
            first, last = max(line - reach, 1), min(line + reach, len(self.lines))
            if spans and first <= spans[-1][1] + 1:
                spans[-1][1] = last
            else:
                spans.append([first, last])
        for first, last in spans:
            lines = (text[:_MOST_COLUMNS] for text in self.lines[first - 1 : last])
            yield Excerpt(first_line=first, text=without_home("\n".join(lines)))


class Places:
    """The lines that one report points to."""

    def __init__(self) -> None:
        self._files: dict[str, _File] = {}

    def _file(self, filename: str) -> _File:
        if filename not in self._files:
            cell = Notebook.find(filename) if Notebook.find else None
            label = name = f"In [{cell.execution_count}]" if cell else _relative(filename)
            taken = {file.label for file in self._files.values()}
            while label in taken:  # cells that keep no history share a number
                label = f"{name} ({len(taken) + 1})" if label == name else f"{label}'"
            lines = cell.lines if cell else [t.rstrip("\r\n") for t in linecache.getlines(filename)]
            self._files[filename] = _File(label, lines, cell, not is_users(filename), set())
        return self._files[filename]

    def name_of(self, position: Position) -> tuple[str, int]:
        """The file and the line as the user knows them. The line's text is not kept."""
        file = self._file(position[0])
        return file.label, position[1] + (file.cell.offset if file.cell else 0)

    def origin(self, position: Position, module: str | None = None) -> Origin:
        file, (_, line) = self._file(position[0]), self.name_of(position)
        file.wanted.add(line)
        code = file.lines[line - 1].strip()[:_MOST_COLUMNS] if 0 < line <= len(file.lines) else ""
        cell_id = file.cell.cell_id if file.cell else None
        return Origin(
            file=file.label, line=line, code=without_home(code), module=module, cell_id=cell_id
        )

    def fields(self, position: Position | None) -> dict[str, Any]:
        """The fields that give a graph break's or a recompile's place; none if it is not known."""
        if position is None:
            return {}
        at = self.origin(position)
        return {"file": at.file, "line": at.line, "code": at.code, "cell_id": at.cell_id}

    def cleaned(self, text: str) -> str:
        """Torch's own text, with cells by their names and no path of the user's machine."""
        if Notebook.find:
            text = _QUOTED_FILE.sub(self._renamed, text)
            text = re.sub(r"(<ipython-input-[\w-]+>|/[^\s\"']+\.py):(\d+)", self._renamed, text)
        return without_home(_PACKAGE_FOLDER.sub("", text))

    @staticmethod
    def _renamed(found: re.Match[str]) -> str:
        cell = Notebook.find(found[1]) if Notebook.find else None
        if cell is None:  # torch's cache keeps the text of the compile that filled it
            return "an earlier notebook's cell" if _CELL_FILE.search(found[1]) else found[0]
        return f"In [{cell.execution_count}], line {int(found[2]) + cell.offset}"

    def files(self) -> dict[str, SourceFile]:
        """Build ``Report.files``: excerpts of each file that the report points to, by its label."""
        return {
            file.label: SourceFile(
                excerpts=list(file.excerpts()),
                cell_id=file.cell.cell_id if file.cell else None,
                execution_count=file.cell.execution_count if file.cell else None,
                path=None if file.cell or not file.lines else without_home(os.path.abspath(name)),
            )
            for name, file in self._files.items()
            if file.wanted
        }
