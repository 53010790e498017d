"""``%time`` and ``%%time`` inside a cell, whose code has to run where the recorder sees it."""

from __future__ import annotations

import time
from collections.abc import Sequence

from compile_magic.report.units import seconds


class Stopwatch:
    """Prints the time that each span takes. A span is the lines under one magic."""

    def __init__(self, spans: Sequence[range]) -> None:
        self._spans = spans
        self._running: dict[range, tuple[float, float]] = {}

    def at(self, line: int) -> None:
        """Start and stop spans, as a statement on this line starts. 0 is the cell's end."""
        for span in reversed(self._spans):
            if line in span:
                self._running.setdefault(span, (time.process_time(), time.perf_counter()))
            else:
                self.stop(span)

    def stop(self, span: range) -> None:
        if (start := self._running.pop(span, None)) is not None:
            cpu_s, wall_s = time.process_time() - start[0], time.perf_counter() - start[1]
            print(f"CPU times: total: {seconds(cpu_s)}\nWall time: {seconds(wall_s)}")
