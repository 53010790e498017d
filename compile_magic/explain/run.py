"""A report, and what a later ``%show_kernels`` needs beside it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from compile_magic.compiler.captured import Graph
from compile_magic.explain.kernels import Artifact
from compile_magic.report.model import Report


@dataclass(frozen=True)
class Run:
    """It holds text and numbers, never a tensor or a module."""

    report: Report
    graphs: Sequence[Graph] = ()
    """Those of the report's first variant; none for a report that was loaded from a file."""
    artifacts: Sequence[Artifact] = ()
    """One for each of that variant's kernels, or none."""
    others: Sequence[tuple[Sequence[Graph], Sequence[Artifact]]] = ()
    """The same two for each of the report's other variants, or none."""
    strings: frozenset[str] = field(default=frozenset(), repr=False)
    """Those that its step was given, which no later view of it may quote."""
