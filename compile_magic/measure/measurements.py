"""All that a run measured: frozen, picklable, and with no tensor, module or callable.

A report is made from this alone, so a test can build one by hand.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Literal

from compile_magic.backends.code import Code
from compile_magic.backends.rewrites import Rewrites
from compile_magic.barrier.left_out import LeftOut
from compile_magic.compiler.captured import Binary, Capture, Disabled, Graph, Position, Recompiled
from compile_magic.compiler.features import Unavailable
from compile_magic.compiler.observed import CompiledProfile, Launched, Trace, TracedOp
from compile_magic.integrations.trainers import Trainer
from compile_magic.measure.checked import Check, Deviation
from compile_magic.measure.exported import Exported
from compile_magic.measure.located import Located
from compile_magic.measure.looped import Looped, Patched
from compile_magic.measure.statistics import Comparison, break_even_calls, compare
from compile_magic.measure.timing import Samples, WarmUp
from compile_magic.report.labels import NO_BACKEND
from compile_magic.report.model import (
    Environment,
    RankTiming,
    Scalar,
    Status,
    TrainingSplit,
    Tuning,
)
from compile_magic.runtime.progress import Phase
from compile_magic.state.differences import Difference


class Stop(Enum):
    """Why a variant that was compiled has no time."""

    ERROR = auto()
    GRAPH_BREAK = auto()
    """It had a graph break under ``fullgraph``."""
    KEEPS_COMPILING = auto()
    TOO_LONG = auto()


@dataclass(frozen=True)
class Failure:
    stop: Stop
    message: str
    """Torch's own words."""
    traceback: str
    rank: int | None = None
    """In a distributed run, the first rank that failed to compile."""
    phase: Phase | None = None
    """Where a compile was stopped."""


@dataclass(frozen=True, kw_only=True)
class Costs:
    """What is measured of the baseline and of each variant alike."""

    warm_up: WarmUp | None = None
    samples: Samples | None = None
    ranks: Sequence[RankTiming] = ()
    peak_memory_bytes: int | None = None
    training: TrainingSplit | None = None
    tokens: int | None = None

    @property
    def guess_s(self) -> float:
        """The best figure so far for one call."""
        if self.samples is not None:
            return self.samples.median_s
        return self.warm_up.steady_s if self.warm_up else 0.0


@dataclass(frozen=True, kw_only=True)
class EagerMeasurements(Costs):
    ops: Sequence[TracedOp] | None = None
    trace: Trace | None = None


@dataclass(frozen=True, kw_only=True)
class AsTypedMeasurements(Costs):
    """The step with the compiled code that it has as it is typed."""

    is_baseline: bool = False
    recompiled: bool = False
    """Whether it is a compile of the same code, and not the user's very own."""
    check: Check | None = None
    error: str | None = None


@dataclass(frozen=True, kw_only=True)
class VariantMeasurements(Costs):
    label: str = "inductor"
    backend: str = "inductor"
    mode: str | None = None
    options: Mapping[str, Scalar] = field(default_factory=dict)
    wants_cuda_graphs: bool = False
    code: Code = field(default_factory=Code)
    rewrites: Rewrites = field(default_factory=Rewrites)
    edits: Sequence[str] = ()
    """The names of the edited kernels that it runs."""
    has_static_cache: bool = False
    targets: Mapping[str, bool] | None = None
    """As those of the step, where its rewrites give it others."""
    status: Status = "ok"
    disabled: Disabled | None = None
    failure: Failure | None = None
    check: Check | None = None
    comparison: Comparison | None = None
    """The speed-up over the baseline, only for compiled code that ran and was not found wrong."""
    break_even_calls: int | None = None
    capture: Capture = field(default_factory=Capture)
    graphs_run: Sequence[Graph] = ()
    profile: CompiledProfile | None = None
    uncompiled_ops: Sequence[TracedOp] | None = None
    """The rewritten step's ops, if those outside its graphs differ from eager's."""
    binaries: Mapping[tuple[str, str], Binary] = field(default_factory=dict)
    """The built kernels, by wrapper path and kernel name."""
    in_use: Recompiled | None = None
    """A recompile that the repeats avoid only because they reset the model's state."""
    own_compile: Capture | None = None
    """The cell's own compile, if that made the same code first."""
    located: Located | None = None
    deviation: Deviation | None = None
    dynamic: bool | None = None
    is_another: bool = False
    """Whether it runs another implementation than the step's own."""
    out_of_time: bool = False
    """Whether a search ended before any of its trials was compiled and checked."""

    @property
    def runs(self) -> bool:
        """Whether it has compiled code that can be timed."""
        return self.status in ("ok", "partial", "mismatch")

    @property
    def is_correct(self) -> bool:
        """Whether it may be given a speed-up."""
        return self.status in ("ok", "partial")

    @property
    def matches(self) -> bool:
        """Whether it runs, and its answer was shown to be eager's."""
        return self.runs and bool(self.check and self.check.passed)

    @property
    def hits_recompile_limit(self) -> bool:
        """Whether torch gives up on it, in the step or in steps in a row, and runs it eagerly."""
        return self.capture.hit_limit or bool(self.check and self.check.hits_recompile_limit)

    @property
    def can_win(self) -> bool:
        """Whether it is right, and any gain of its would last."""
        return self.matches and not self.hits_recompile_limit

    @property
    def compile_s(self) -> float | None:
        """How long the user waited for it to compile."""
        if not self.runs or self.warm_up is None or self.backend == NO_BACKEND:
            return None
        return max(self.warm_up.extra_s, sum((self.own_compile or Capture()).phases_s.values()))

    def against(self, baseline: Costs) -> VariantMeasurements:
        """A copy with its speed-up over ``baseline``, whose samples are from the same rounds."""
        if self.hits_recompile_limit or not (self.is_correct and self.samples and baseline.samples):
            return replace(self, comparison=None, break_even_calls=None)
        result, calls = compare(baseline.samples.times_s, self.samples.times_s), None
        if result.verdict == "faster" and self.compile_s is not None:
            medians_s = baseline.samples.median_s, self.samples.median_s
            calls = break_even_calls(self.compile_s, *medians_s)
        return replace(self, comparison=result, break_even_calls=calls)


@dataclass(frozen=True, kw_only=True)
class Abilities:
    """What the device has, and so what may be advised."""

    tf32: bool = True
    bfloat16: bool = True
    autotunes_products: bool = True
    float16: bool = True
    float8: bool = False
    memory_bytes: int | None = None


@dataclass(frozen=True, kw_only=True)
class StepFacts:
    """What the step is, and what its eager run showed."""

    code: str
    lines: Sequence[Position] = ()
    targets: Mapping[str, bool] = field(default_factory=dict)
    """By name, whether it is a module of which only ``forward`` is compiled."""
    kind: Literal["inference", "training", "generation"] = "inference"
    names: Mapping[int, str] = field(default_factory=dict)
    """By id, what the user calls each module."""
    on_accelerator: bool = False
    changes_state: bool = False
    grad: bool = False
    builds_autograd_graph: bool = False
    second_derivative: bool = False
    """Whether it takes one, and this torch could compile that."""
    can_compile_loss: bool = False
    added_backward: bool = False
    layers_in_training: Sequence[str] = ()
    scaler_skips: bool = False
    float_dtypes: frozenset[str] = frozenset()
    matmul_precision: str | None = None
    replayed: Sequence[str] = ()
    """The iterators that gave the plain run's items again."""
    abilities: Abilities = field(default_factory=Abilities)
    can_fuse_optimizer: bool = True
    sharded: bool = False
    trainer: Trainer | None = None
    strings: frozenset[str] = field(default=frozenset(), repr=False)
    """The strings that the step is given, which the report must not quote."""
    long_loop: tuple[int, int] | None = None
    """How many turns were profiled, and out of how many, if the first stand for the rest."""
    left_out: Sequence[LeftOut] = ()
    narrowed_for: Position | None = None
    """The line of an effect for which only the model's call is repeated."""
    warnings: Sequence[str] = ()
    """Notes for the user from the code that built the step."""


class Kept(Enum):
    """What ``--keep`` could bind."""

    WHOLE = auto()
    PARTLY_EAGER = auto()
    NOTHING = auto()
    IN_PLACE_ONLY = auto()


@dataclass(frozen=True, kw_only=True)
class Measurements:
    environment: Environment
    step: StepFacts
    eager: EagerMeasurements
    variants: Sequence[VariantMeasurements]
    """Each variant's measurements. The first is the one in the headline."""
    as_typed: AsTypedMeasurements | None = None
    name: str | None = None
    stages: Sequence[str] = ()
    precision: str | None = None
    profiled: bool = True
    random_check: bool = True
    tracer_stays_attached: bool = False
    differences: Sequence[Difference] = ()
    unavailable: Sequence[Unavailable] = ()
    kept: tuple[str, Kept] | None = None
    """For ``--keep``: the variable's name, and what it holds."""
    tuning: Tuning | None = None
    arithmetic_ceiling: tuple[str, float] | None = None
    """The fastest kind of number in a winner's products, and the device's operations a second."""
    why_unprotected: str | None = None
    """Why the trials of ``--tune`` or ``--locate`` ran in the user's own process."""
    cut_short: str | None = None
    """The label of a promising trial that the budget stopped."""
    max_error: float | None = None
    max_memory_bytes: int | None = None
    exported: Exported | None = None
    precision_alone: tuple[Samples, Samples, Comparison] | None = None
    """Eager's samples without ``--precision``, its samples with it, and the gain."""
    loop: Looped | None = None
    code_before: Position | None = None
    """The line before which the code to paste belongs, where a new cell would not do."""
    patched: Patched | None = None

    @property
    def baseline(self) -> Costs:
        """What the speed-ups are against."""
        typed = self.as_typed
        return typed if typed and typed.is_baseline and typed.samples else self.eager

    @property
    def baseline_name(self) -> Literal["eager", "as_typed"]:
        return "eager" if self.baseline is self.eager else "as_typed"


@dataclass(frozen=True, kw_only=True)
class OwnCompile:
    """What the user's own ``torch.compile`` made. Nothing of it is run or timed."""

    environment: Environment
    capture: Capture
    launched: Sequence[Launched] = ()
    """The launches that one call of each graph makes."""
    binaries: Mapping[tuple[str, str], Binary] = field(default_factory=dict)
