"""What the world answered in the cell's own run, so that a repeat can be told the same."""

from __future__ import annotations

import os
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from compile_magic.state.nested import tensors_in

_MOST_ANSWERS, _MOST_BYTES = 1000, 2**28


@dataclass
class OwnRun:
    answers: dict[Hashable, list[Any]] = field(default_factory=dict)
    """In order, by what gave them: a port, a command's line, a queue or a native function."""
    files_read: set[str] = field(default_factory=set)
    files_used_up: dict[str, bytes] = field(default_factory=dict)
    """By path, the content of each file that it read, and then deleted or moved."""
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

    def before_removal(self, path: str) -> None:
        if path in self.files_read and path not in self.files_used_up and os.path.isfile(path):
            if self.has_room(os.path.getsize(path)):
                with open(path, "rb") as stream:
                    self.files_used_up[path] = stream.read()
