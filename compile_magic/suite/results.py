"""What a suite has measured, and its summary by family. Plain data, with no torch."""

from __future__ import annotations

import statistics
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from compile_magic.models.spec import FAMILIES, ModelSpec
from compile_magic.report.labels import NOT_LASTING
from compile_magic.report.model import Environment, Report, Status, Variant, Verdict

StepKind = Literal["inference", "training"]
STEPS: tuple[StepKind, ...] = ("inference", "training")
ALL = "all"


@dataclass(frozen=True, kw_only=True)
class Row:
    """One configuration of one model's step."""

    model: ModelSpec
    step: StepKind
    configuration: str
    status: Status | Literal["error"]
    """How it ended: ``error`` if the model could not be built or run, or its process died."""
    input: str = ""
    weights: str = ""
    checked: bool = False
    """Whether its answer was shown to be eager's."""
    hits_recompile_limit: bool = False
    verdict: Verdict | None = None
    speedup: float | None = None
    speedup_interval: list[float] | None = None
    eager_s: float | None = None
    compiled_s: float | None = None
    compile_s: float | None = None
    cache_hit: bool | None = None
    detail: str = ""

    @property
    def family(self) -> str:
        return FAMILIES.get(self.model.source, self.model.source)

    @property
    def passed(self) -> bool:
        return self.checked and self.speedup is not None


def measured_fields(report: Report, variant: Variant) -> dict[str, Any]:
    """The part of a row that comes from a report."""
    checked = bool(variant.accuracy and variant.accuracy.passed)
    doubts = [variant.accuracy.reason] if variant.accuracy and not checked else []
    if variant.hits_recompile_limit:
        doubts.append(NOT_LASTING)
    breaks = [found.reason for found in variant.graph_breaks[:1]]
    return {
        "status": variant.status,
        "checked": checked,
        "hits_recompile_limit": variant.hits_recompile_limit,
        "verdict": variant.verdict,
        "speedup": variant.speedup,
        "speedup_interval": variant.speedup_interval,
        "eager_s": report.eager.median_s if report.eager else None,
        "compiled_s": variant.median_s,
        "compile_s": variant.compile_s,
        "cache_hit": variant.cache_hit,
        "detail": variant.error or " ".join(doubts + breaks),
    }


@dataclass(frozen=True, kw_only=True)
class Group:
    """One family's rows for a step and a configuration."""

    family: str
    step: StepKind
    configuration: str
    passed: int
    total: int
    pass_rate: float
    geometric_mean: float | None
    """The geometric mean of the speed-ups of the rows that passed; None if none did."""
    inconclusive: int = 0
    """How many of the speed-ups in that mean were too noisy for a verdict."""


def groups(rows: Sequence[Row]) -> Iterator[Group]:
    families = list(dict.fromkeys(row.family for row in rows))
    for step in STEPS:
        for family in families + ([ALL] if len(families) > 1 else []):
            own = [row for row in rows if row.step == step and family in (row.family, ALL)]
            for configuration in dict.fromkeys(row.configuration for row in own):
                alike = [row for row in own if row.configuration == configuration]
                speedups = [row.speedup for row in alike if row.passed and row.speedup]
                yield Group(
                    family=family,
                    step=step,
                    configuration=configuration,
                    passed=len(speedups),
                    total=len(alike),
                    pass_rate=len(speedups) / len(alike),
                    geometric_mean=statistics.geometric_mean(speedups) if speedups else None,
                    inconclusive=sum(r.passed and r.verdict == "inconclusive" for r in alike),
                )


@dataclass(kw_only=True)
class Results:
    """What ``suite.json`` holds, beside the summary."""

    suite_version: Literal[1]
    settings: dict[str, Any]
    """The settings that must be the same for a run to be resumed."""
    environment: Environment | None = None
    jobs: int = 1
    """The most processes that compiled at once."""
    missing: int = 0
    """How many steps were asked for and have not run yet."""
    rows: list[Row] = field(default_factory=list)
    set_aside: list[Row] = field(default_factory=list)
    """Rows of models no longer listed. No table shows them, but a longer list resumes from them."""

    def keep_only(self, models: Collection[ModelSpec]) -> None:
        every = self.rows + self.set_aside
        self.rows = [row for row in every if row.model in models]
        self.set_aside = [row for row in every if row.model not in models]
