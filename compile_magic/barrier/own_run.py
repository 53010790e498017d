"""What the world answered in the cell's own run, so that a repeat can be told the same."""

from __future__ import annotations

import contextlib
import os
import stat
import time
from collections.abc import Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from compile_magic.state.nested import tensors_in

_MOST_ANSWERS, _MOST_BYTES = 1000, 2**28


@dataclass
class OwnRun:
    answers: dict[Hashable, list[Any]] = field(default_factory=dict)
    """Each source's answers, in order. A source is a port, command, queue or native function."""
    start_s: float = field(default_factory=time.time)
    files_used_up: dict[str, bytes] = field(default_factory=dict)
    """The content of each older file that the run deleted or moved, by path."""
    native_writers: set[Hashable] = field(default_factory=set)
    kept_bytes: int = 0

    def has_room(self, size: int) -> bool:
        """Count that many more bytes as kept, if they fit."""
        fits = self.kept_bytes + size <= _MOST_BYTES
        self.kept_bytes += size if fits else 0
        return fits

    def add(self, source: Hashable, answer: Any) -> None:
        answers = self.answers.setdefault(source, [])
        if len(answers) < _MOST_ANSWERS:
            if self.has_room(sum(t.numel() * t.element_size() for t in tensors_in(answer))):
                answers.append(answer)

    def before_removal(self, path: Any = None, *_: Any, **options: Any) -> None:
        """Keep a file that was there before the run: it may be an input."""
        if not isinstance(path, str | os.PathLike) or any(options.values()):
            return
        with contextlib.suppress(OSError):
            status, path = os.lstat(path), os.path.abspath(path)
            is_old = stat.S_ISREG(status.st_mode) and status.st_mtime < self.start_s
            if is_old and path not in self.files_used_up and self.has_room(status.st_size):
                self.files_used_up[path] = Path(path).read_bytes()
