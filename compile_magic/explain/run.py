"""A report, and what a later ``%show_kernels`` needs beside it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from compile_magic.compiler.captured import Graph
from compile_magic.explain.kernels import Artifact
from compile_magic.report.model import Report


@dataclass(frozen=True)
class Run:
    """A report with its graphs and artifacts: only text and numbers, never a tensor or a module."""

    report: Report
    graphs: Sequence[Graph] = ()
    """The graphs of the report's first variant; none for a report that was loaded from a file."""
    artifacts: Sequence[Artifact] = ()
    """An artifact for each kernel of the first variant, or none at all."""
    others: Sequence[tuple[Sequence[Graph], Sequence[Artifact]]] = ()
    """The graphs and artifacts of each of the report's other variants, or none at all."""
    strings: frozenset[str] = field(default=frozenset(), repr=False)
    """The strings that the step was given, which no later view of the run may quote."""
