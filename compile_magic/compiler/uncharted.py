"""Watch steps that the user never ran: each index is checked, and each write is announced."""

from __future__ import annotations

from compile_magic.compiler.eager_trace import EagerRun


class UnchartedRun(EagerRun):
    def _note_callers(self) -> None:
        """Skip the look at the stack: the first run has already told what the step is."""
