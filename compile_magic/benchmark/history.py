"""The runs of this process, for ``%show_kernels``. Importing this imports no torch."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from compile_magic.compiler.captured import Capture
from compile_magic.errors import ReportError
from compile_magic.report.headline import parts_of

if TYPE_CHECKING:
    from compile_magic.explain.run import Run

MOST_RUNS = 50
_HOW_TO_START = (
    "Nothing has been compiled since `%load_ext compile_magic`. Run a `%%compile_bench` cell, or "
    "call a function that you gave to torch.compile, and then `%show_kernels`."
)


@dataclass
class _Slot:
    """A benchmark, or what the user's own ``torch.compile`` made in one cell."""

    content: Run | Capture
    number: int | None = None

    @property
    def is_empty(self) -> bool:
        return isinstance(self.content, Capture) and self.content.is_empty

    @property
    def name(self) -> str | None:
        return None if isinstance(self.content, Capture) else self.content.report.name

    def as_run(self) -> Run:
        if not isinstance(self.content, Capture):
            return self.content
        from compile_magic.explain.own_compile import explain_own
        from compile_magic.measure.own_compile import read_own_compile

        run = explain_own(read_own_compile(self.content))
        return replace(run, report=replace(run.report, number=self.number))

    def __str__(self) -> str:
        if isinstance(self.content, Capture):
            only_launched = self.content.own_launches and not self.content.graphs
            return f"{self.number}: your own {'kernels' if only_launched else 'torch.compile'}"
        label = f" ({self.name})" if self.name else ""
        return f"{self.number}{label}: {parts_of(self.content.report.summary)[0]}"


class History:
    """The latest ``MOST_RUNS`` runs, numbered from 1."""

    def __init__(self) -> None:
        self._runs: list[_Slot] = []
        self._kept: list[Capture] = []
        self._count = 0
        self._open: Capture | None = None

    def own_capture(self) -> Capture:
        """Where the user's own compiles go, until ``close_capture``."""
        if self._open is None:
            self._open = Capture()
            self._runs = [*self._numbered(), _Slot(self._open)]
        return self._open

    def close_capture(self) -> None:
        self._open = None

    def own_captures(self) -> list[Capture]:
        own = [run.content for run in self._runs if isinstance(run.content, Capture)]
        return [*own, *self._kept]

    def add_kept(self, capture: Capture) -> None:
        """Remember what ``--keep`` compiled, which is no run but may be called in one."""
        self._kept = [*self._kept, capture][-MOST_RUNS:]

    def _numbered(self) -> list[_Slot]:
        runs = [run for run in self._runs if not run.is_empty][-MOST_RUNS:]
        for run in runs:
            if run.number is None:
                run.number = self._count = self._count + 1
        return runs

    def add_own(self, capture: Capture) -> None:
        self.close_capture()
        self._runs = [*self._numbered(), _Slot(capture)]

    def add(self, run: Run) -> Run:
        """Keep a benchmark, and return it with its number."""
        self.close_capture()
        self._runs = self._numbered()
        self._count += 1
        run = replace(run, report=replace(run.report, number=self._count))
        self._runs.append(_Slot(run, self._count))
        return run

    def names(self) -> list[str]:
        """What can be typed for a run."""
        runs = self._numbered()
        return [run.name for run in runs if run.name] + [str(run.number) for run in runs]

    def find(self, wanted: Any = None) -> Run:
        """The latest run, or the one with this label or number, or a Report, or a saved file."""
        from compile_magic.explain.run import Run
        from compile_magic.report.files import load
        from compile_magic.report.model import Report

        runs = self._numbered()[::-1]
        if isinstance(wanted, Report):
            held = (run.content for run in runs if isinstance(run.content, Run))
            return next((o for o in held if o.report.id == wanted.id), Run(wanted))
        if wanted is None and runs:
            return runs[0].as_run()
        text = os.fspath(wanted) if isinstance(wanted, os.PathLike) else str(wanted)
        named = [run for run in runs if run.name == text]
        for run in named or [run for run in runs if str(run.number) == text]:
            return run.as_run()
        if text.lower().endswith((".json", ".html")) or os.path.isfile(os.path.expanduser(text)):
            return Run(load(text))
        lead = "" if wanted is None else f"No run {text!r}. "
        listed = "".join(f"\n  {run}" for run in runs[::-1])
        advice = f"Give a label, a number, a Report or a .json file. The runs:{listed}"
        raise ReportError(lead + (advice if runs else _HOW_TO_START))


HISTORY = History()
