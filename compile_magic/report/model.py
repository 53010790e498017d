"""What a report holds. Plain data: no torch, and no NaN or infinity.

``schema.json`` and the TypeScript types are generated from these classes. Stored reports must
keep opening, so a new field needs a default, and any other change needs a migration.
"""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Any, Literal

SCHEMA_VERSION = 1
MIME_TYPE = "application/vnd.compile-magic.report+json"

Status = Literal["ok", "partial", "not_compiled", "mismatch", "failed"]
Verdict = Literal["faster", "slower", "no_difference", "inconclusive"]
Language = Literal["triton", "cpp", "metal", "extern"]
Phase = Literal["forward", "backward", "optimizer"]
Category = Literal["pointwise", "reduction", "matmul", "convolution", "attention", "copy", "other"]
FaultStage = Literal["dynamo", "aot_autograd", "inductor", "backend"]
PartKind = Literal["data", "copy", "step", "wait", "other"]
RecompileCause = Literal["last_batch", "shapes", "evaluation"]
Scalar = str | bool | int | float | None
_VALID = ("ok", "partial")


@dataclass(frozen=True, kw_only=True)
class Note:
    """A sentence on how far a figure can be trusted, or on why one is absent."""

    text: str
    level: Literal["info", "warning"] = "info"


@dataclass(frozen=True, kw_only=True)
class Finding:
    """A sentence drawn from this run's figures, and a thing to try."""

    text: str
    suggestion: str
    origin: Origin | None = None
    """The line that it is about, if it is about one."""


@dataclass(frozen=True, kw_only=True)
class Environment:
    """Where the run took place."""

    torch: str
    device: str
    device_name: str
    threads: int
    python: str = ""
    platform: str = ""
    compile_magic: str = ""
    triton: str | None = None
    world_size: int = 1
    bandwidth_bytes_per_s: float | None = None
    """The device's measured ceiling: bytes read and written per second, over a large buffer."""


@dataclass(frozen=True, kw_only=True)
class Origin:
    """A line of source."""

    file: str
    """``In [3]`` for a cell, else a path relative to its package. A key of ``Report.files``."""
    line: int
    """From 1, as the editor numbers it: a cell's magic is its line 1."""
    code: str
    module: str | None = None
    """Such as ``model.layer1.0.bn1``. A ``*`` stands for several repeated blocks."""
    cell_id: str | None = None


@dataclass(frozen=True, kw_only=True)
class Excerpt:
    """Consecutive lines of a source file."""

    first_line: int
    text: str


@dataclass(frozen=True, kw_only=True)
class SourceFile:
    """The parts of a cell or file that the report points into."""

    excerpts: list[Excerpt] = field(default_factory=list)
    cell_id: str | None = None
    execution_count: int | None = None
    path: str | None = None
    """Where an editor finds the file; ``~`` is the home folder. Null for a cell."""


@dataclass(frozen=True, kw_only=True)
class StepInfo:
    """What was compiled, and which lines were timed."""

    compiled: list[str]
    """Names as the user wrote them, such as ``model``, or the expression."""
    lines: list[Origin] = field(default_factory=list)
    code: str = ""
    """The timed code."""
    kind: Literal["inference", "training", "generation"] = "inference"
    description: str = ""
    """The same, as one sentence."""


@dataclass(frozen=True, kw_only=True)
class TimeSplit:
    """Where a step's time goes, per step."""

    kernel_s: float | None = None
    other_s: float | None = None
    """The median less kernel time: launches, Python and guards."""
    guards_s: float | None = None
    """The part of ``other_s`` spent checking guards."""
    launches: int | None = None
    """GPU kernels, or on a CPU the ops and generated kernels that touch data."""


@dataclass(frozen=True, kw_only=True)
class TrainingSplit:
    """A training step's parts. They are measured apart, and scaled to add up to the step."""

    forward_s: float
    backward_s: float
    optimizer_s: float | None = None


@dataclass(frozen=True, kw_only=True)
class RankTiming:
    """One process of a distributed run."""

    rank: int
    device: str
    median_s: float
    samples_s: list[float] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Timeline:
    """When each kernel of one profiled step ran. Its three lists of numbers are parallel."""

    names: list[str]
    name_indexes: list[int]
    starts_us: list[float]
    """From the step's start, in order."""
    durations_us: list[float]
    end_us: float
    kernel_indexes: list[int] = field(default_factory=list)
    """For each name, its index in ``Variant.kernels``, or -1. Empty for eager."""
    left_out: int = 0
    """The launches after the last one here, in a very long step."""


@dataclass(frozen=True, kw_only=True)
class Timing:
    """The cost of one step, eager or compiled."""

    median_s: float | None = None
    samples_s: list[float] = field(default_factory=list)
    """Seconds per step, one for each round, in order."""
    peak_memory_bytes: int | None = None
    calls_per_sample: int = 1
    split: TimeSplit | None = None
    training: TrainingSplit | None = None
    tokens_per_s: float | None = None
    ranks: list[RankTiming] = field(default_factory=list)
    """In a distributed run; the figures above are then the slowest rank's, round by round."""
    timeline: Timeline | None = None


@dataclass(frozen=True, kw_only=True)
class OutputCheck:
    """One output, gradient or changed tensor, compared with eager's."""

    name: str
    passed: bool | None
    dtype: str | None = None
    shape: list[int] | None = None
    max_abs_error: float | None = None
    relative_error: float | None = None
    """The error's root mean square over the tensor's own."""
    reason: str | None = None


@dataclass(frozen=True, kw_only=True)
class Accuracy:
    """Whether the compiled step gives eager's answer."""

    passed: bool | None
    """Null if it cannot be told."""
    max_abs_error: float | None = None
    outputs: list[OutputCheck] = field(default_factory=list)
    reason: str = ""
    """How it was judged, or why it could not be, as a sentence."""
    calls_checked: int | None = None
    calls_made: int | None = None
    """Both are set where only a sample of the step's calls was checked."""
    traded_error: float | None = None
    """Where ``--max-error`` let it change the answer: the error against the cell as typed."""


@dataclass(frozen=True, kw_only=True)
class AsTyped(Timing):
    """The cell with the compiled code that it already runs."""

    accuracy: Accuracy | None = None


@dataclass(frozen=True, kw_only=True)
class GraphBreak:
    """A place where the compiler stopped and Python took over."""

    reason: str
    hint: str
    file: str | None = None
    line: int | None = None
    code: str | None = None
    cell_id: str | None = None


@dataclass(frozen=True, kw_only=True)
class Recompile:
    """A second compile of the same code."""

    guard: str
    """The condition that stopped holding."""
    hint: str = ""
    function: str | None = None
    file: str | None = None
    line: int | None = None
    code: str | None = None
    cell_id: str | None = None


@dataclass(frozen=True, kw_only=True)
class Stage:
    """One form that the code takes on its way to the device."""

    name: str
    """graph, post_grad, wrapper, ttir, ttgir, llir, ptx, sass or asm."""
    title: str
    language: str
    """python, mlir, llvm, ptx or asm."""
    source_id: str


@dataclass(frozen=True, kw_only=True)
class Traffic:
    """Memory traffic per step, estimated from tensor sizes; caches are not modelled."""

    kernels: int
    passes: int
    """Tensors read plus tensors written, but for those under a tenth of the largest."""
    bytes_read: int
    bytes_written: int


@dataclass(frozen=True, kw_only=True)
class Fusion:
    """What a generated kernel replaced."""

    eager_ops: list[str]
    before: Traffic
    after: Traffic
    summary: str


@dataclass(frozen=True, kw_only=True)
class LaunchInfo:
    """How a generated kernel uses the device."""

    config: dict[str, Scalar] = field(default_factory=dict)
    """Block sizes, warps and stages, as the autotuner chose them."""
    registers: int | None = None
    spills: int | None = None
    shared_bytes: int | None = None
    vector_bits: int | None = None
    """On a CPU; 0 for a kernel that is not vectorised."""


@dataclass(frozen=True, kw_only=True)
class Kernel:
    """A generated kernel, or a library call at one set of shapes."""

    name: str
    language: Language
    phase: Phase
    source_id: str | None = None
    """A key of ``Report.sources``. For a library call, the line that makes it."""
    ops: list[str] = field(default_factory=list)
    origins: list[Origin] = field(default_factory=list)
    calls: int | None = None
    """Per step."""
    launches: int | None = None
    """Per step. On a GPU, one library call may launch several of the device's kernels."""
    time_s: float | None = None
    """Per step, all calls together."""
    share: float | None = None
    """Of the step's median time, from 0 to 1."""
    category: Category = "other"
    shapes: str | None = None
    """The tensors it works on, such as ``f32[12, 768], f32[768, 768]``."""
    body_line: int = 1
    """The line of the source where boilerplate ends and the computation starts."""
    fingerprint: str = ""
    """Equal for kernels that compute the same ops, whatever their names."""
    code_hash: str = ""
    """Equal for kernels whose code differs only in their names."""
    device_kernels: list[str] = field(default_factory=list)
    """On a GPU, the names that a profiler shows for it."""
    fusion: Fusion | None = None
    bandwidth_bytes_per_s: float | None = None
    """Estimated bytes over measured time."""
    launch: LaunchInfo | None = None
    stages: list[Stage] = field(default_factory=list)
    is_users: bool = False
    """Whether the user wrote it, and not the compiler."""


@dataclass(frozen=True, kw_only=True)
class LineTime:
    """Kernel time per step of a source line. A fused kernel's is shared out: an estimate."""

    origin: Origin
    eager_s: float
    compiled_s: float


@dataclass(frozen=True, kw_only=True)
class ModuleTime:
    """Kernel time per step of a module and its children, shared out as in ``LineTime``."""

    module: str
    eager_s: float
    compiled_s: float


@dataclass(frozen=True, kw_only=True)
class CudaGraphs:
    """Whether the CUDA graphs that were asked for ran."""

    used: bool | None
    reason: str
    copied_bytes: int | None = None
    """Inputs copied into the graphs' own buffers on each step."""
    copy_s: float | None = None


@dataclass(frozen=True, kw_only=True)
class Fault:
    """What ``--locate`` found of a wrong answer or a failed compile."""

    stage: FaultStage | None
    """The first that has the fault; null if the search ended before that was known."""
    origins: list[Origin] = field(default_factory=list)
    """At most three lines."""
    summary: str = ""
    workaround: str | None = None
    """Code to paste, which was checked."""
    speedup: float | None = None
    """Of the workaround."""
    reproducer: str | None = None
    """A script that needs torch alone, and was seen to fail."""
    compiles: int = 0
    """The configurations that the search compiled."""


@dataclass(frozen=True, kw_only=True)
class Variant(Timing):
    """One configuration of the compiler."""

    label: str
    backend: str
    status: Status
    mode: str | None = None
    options: dict[str, Scalar] = field(default_factory=dict)
    summary: str = ""
    """The verdict line; its parts are joined by `` · ``."""
    snippet: str = ""
    """The code that was measured. Run it once, before the step."""
    step: str | None = None
    """The step's lines as they must then read; None if they stay as they are."""
    holds_for: str = ""
    """The input shapes that the result holds for, and what another costs."""
    error: str | None = None
    """Why it failed or did not compile, in a few lines."""
    error_detail: str | None = None
    verdict: Verdict | None = None
    speedup: float | None = None
    speedup_interval: list[float] | None = None
    """The 95% interval: low, high."""
    compile_s: float | None = None
    compile_phases_s: dict[str, float] = field(default_factory=dict)
    cache_hit: bool | None = None
    break_even_calls: int | None = None
    accuracy: Accuracy | None = None
    graphs: int = 0
    """How many compiled graphs ran."""
    graph_breaks: list[GraphBreak] = field(default_factory=list)
    recompiles: list[Recompile] = field(default_factory=list)
    hits_recompile_limit: bool = False
    """Whether torch gives up recompiling it and runs it eagerly, so that it has no ``speedup``."""
    kernels: list[Kernel] = field(default_factory=list)
    """In order of first launch."""
    launch_order: list[int] = field(default_factory=list)
    """An index into ``kernels`` for each launch, up to 2,000."""
    stages: list[Stage] = field(default_factory=list)
    by_line: list[LineTime] = field(default_factory=list)
    by_module: list[ModuleTime] = field(default_factory=list)
    cuda_graphs: CudaGraphs | None = None
    fault: Fault | None = None
    notes: list[Note] = field(default_factory=list)

    @property
    def is_valid(self) -> bool:
        """Whether compiled code ran and was not found wrong."""
        return self.status in _VALID

    @property
    def is_unchecked(self) -> bool:
        return self.accuracy is not None and self.accuracy.passed is None


@dataclass(frozen=True, kw_only=True)
class SweepResult:
    """One configuration at one point of a sweep."""

    label: str
    status: Status
    summary: str = ""
    verdict: Verdict | None = None
    median_s: float | None = None
    speedup: float | None = None
    speedup_interval: list[float] | None = None
    compile_s: float | None = None
    compiles: int | None = None
    """Compiles that this point needed."""
    checked: bool | None = None
    """False if it has a speed-up although its answer could not be checked."""
    hits_recompile_limit: bool = False

    @property
    def is_valid(self) -> bool:
        """Whether compiled code ran and was not found wrong."""
        return self.status in _VALID

    @property
    def is_unchecked(self) -> bool:
        return self.checked is False


@dataclass(frozen=True, kw_only=True)
class SweepPoint:
    """One value of the swept variable, with its own eager baseline."""

    value: Scalar
    eager_median_s: float | None = None
    results: list[SweepResult] = field(default_factory=list)
    error: str | None = None
    as_typed_median_s: float | None = None
    """Where the speed-ups are against the cell as typed."""


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """Speed-up against a variable."""

    name: str
    points: list[SweepPoint]
    summary: str = ""


@dataclass(frozen=True, kw_only=True)
class Trial:
    """A configuration that the tuner considered."""

    label: str
    outcome: Literal["winner", "slower", "rejected", "skipped"]
    reason: str = ""
    speedup: float | None = None
    """The winner's is from its fresh timing, and the others' are on the same scale."""
    spent_s: float | None = None
    error: float | None = None
    """The relative RMS error against the cell as typed."""
    peak_memory_bytes: int | None = None
    compile_s: float | None = None
    move: str | None = None
    """What it adds to the best configuration before it."""
    gain: float | None = None
    """Its speed over that configuration's."""
    is_rung: bool = False
    """Whether the search went on from it. In order, the rungs lead up to the winner."""

    @property
    def standing(self) -> str:
        """Its outcome more closely, as a key of the labels."""
        if self.outcome == "slower" and self.is_rung:
            return "built_on"
        return "stopped" if self.outcome == "skipped" and self.spent_s else self.outcome


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """The search for the fastest correct configuration."""

    winner: str | None
    """A variant's label; null if none was shown to be faster."""
    trials: list[Trial]
    budget_s: float
    spent_s: float
    interrupted: bool = False
    is_unclear: bool = False
    """With no winner: whether noise or a lack of time left it open if one is faster."""
    summary: str = ""


@dataclass(frozen=True, kw_only=True)
class Export:
    """What ``--export`` wrote, as a fresh process found it."""

    path: str
    kind: Literal["package", "caches", "module", "onnx"]
    written: bool
    summary: str = ""
    """Its parts are joined by `` · ``."""
    snippet: str = ""
    """The lines that load it."""
    step: str | None = None
    """The step's lines as they must then read; None if they stay as they are."""
    error: str | None = None
    """Why it was not written, or could not be checked."""
    origin: Origin | None = None
    """The line that cannot be exported."""
    size_bytes: int | None = None
    first_answer_s: float | None = None
    """With empty caches, from the end of ``import torch``."""
    median_s: float | None = None
    speedup: float | None = None
    """Against eager in the same process."""
    accuracy: Accuracy | None = None


@dataclass(frozen=True, kw_only=True)
class LoopPart:
    """A part of a pass, as the host spent it. The step's origin is its first line."""

    kind: PartKind
    seconds: float
    origin: Origin


@dataclass(frozen=True, kw_only=True)
class Latencies:
    """How long the step took for a request."""

    median_s: float
    p99_s: float
    worst_s: float


@dataclass(frozen=True, kw_only=True)
class Stream:
    """A loop's requests, replayed in order. The compiled side starts from its first compile."""

    requests: int
    eager: Latencies
    status: Status = "ok"
    """That of the first variant over all of the requests."""
    compiled: Latencies | None = None
    speedup: float | None = None
    """Over all of the requests once warm, where their shapes vary."""
    restart_s: float | None = None
    """What compiling adds in a new process, whose disk caches are warm."""


@dataclass(frozen=True, kw_only=True)
class LoaderTrial:
    """A loader of our own making, on the user's dataset."""

    num_workers: int
    pin_memory: bool
    batch_s: float
    """The time from one batch to the next, with nothing else running."""


@dataclass(frozen=True, kw_only=True)
class Loop:
    """The loop around the step."""

    seconds: float
    """One pass as it ran, with its share of the time between two runs of the loop."""
    passes: int
    """How many that is the mean of."""
    origin: Origin
    parts: list[LoopPart]
    speedup: float | None = None
    """Of a pass with the first variant, worked out from the step's."""
    recompiles: list[RecompileCause] = field(default_factory=list)
    """What the real run will compile again for."""
    cold_compile_s: float | None = None
    """The compile with empty caches, and as much again for each of ``recompiles``."""
    break_even_passes: int | None = None
    stream: Stream | None = None
    loaders: list[LoaderTrial] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Patch:
    """What ``--patch`` did."""

    path: str
    written: bool
    summary: str = ""


@dataclass(frozen=True, kw_only=True)
class KernelChange:
    """A kernel of either run, and its counterpart if it has one."""

    change: Literal["added", "gone", "changed", "same"]
    before: Kernel | None = None
    after: Kernel | None = None


@dataclass(frozen=True, kw_only=True)
class Diff:
    """This run's kernels against another's. ``Report.sources`` holds the code of both."""

    before: str
    after: str
    changes: list[KernelChange]
    summary: str = ""


@dataclass(frozen=True, kw_only=True, repr=False)
class Report:
    """The result of one run."""

    schema_version: int = SCHEMA_VERSION
    id: str
    kind: Literal["bench", "kernels"]
    environment: Environment
    name: str | None = None
    """From ``--name``."""
    number: int | None = None
    """What ``%show_kernels N`` calls this run, in the kernel that made it."""
    created: str = ""
    """ISO 8601, UTC."""
    summary: str = ""
    """The headline; its parts are joined by `` · ``."""
    findings: list[Finding] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    step: StepInfo | None = None
    eager: Timing | None = None
    """Always true eager, with nothing compiled."""
    as_typed: AsTyped | None = None
    baseline: Literal["eager", "as_typed", "original"] = "eager"
    """What each ``speedup`` and ``verdict`` is against.

    "original" is the kernel that ``%%try_kernel`` replaces; ``eager`` then holds its timing.
    """
    variants: list[Variant] = field(default_factory=list)
    """The fastest correct one comes first."""
    loop: Loop | None = None
    patch: Patch | None = None
    sweep: Sweep | None = None
    tuning: Tuning | None = None
    export: Export | None = None
    diff: Diff | None = None
    sources: dict[str, str] = field(default_factory=dict)
    files: dict[str, SourceFile] = field(default_factory=dict)

    @property
    def baseline_timing(self) -> Timing | None:
        return self.as_typed if self.baseline == "as_typed" else self.eager

    @property
    def is_right_as_typed(self) -> bool:
        """Whether the cell's own compiled code is right, where the first variant is not."""
        passed = self.as_typed and self.as_typed.accuracy and self.as_typed.accuracy.passed
        return bool(passed) and any(v.status in ("mismatch", "failed") for v in self.variants[:1])

    def to_dict(self) -> dict[str, Any]:
        """Return the report as JSON data."""
        from compile_magic.report.files import to_dict

        return to_dict(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report as ``.json``, or as an offline ``.html`` page."""
        from compile_magic.report.files import save

        save(self, path)

    def __repr__(self) -> str:
        return f"<Report: {self.summary}>"

    def __str__(self) -> str:
        from compile_magic.render.text import render_text

        return render_text(self)

    def _repr_mimebundle_(self, **_: object) -> dict[str, Any]:
        from compile_magic.render.bundle import mime_bundle

        return mime_bundle(self)
