"""Made-up reports that between them set every field. Real ones are in ``tests/reports``."""

from __future__ import annotations

import random
from dataclasses import replace
from typing import Any

from compile_magic.report import model as m
from compile_magic.report.files import from_dict

TRITON = """\
import triton
import triton.language as tl

@triton.jit
def triton_poi_fused_add_sin_0(in_ptr0, in_ptr1, out_ptr0, xnumel, XBLOCK: tl.constexpr):
    xindex = tl.program_id(0) * XBLOCK + tl.arange(0, XBLOCK)[:]
    xmask = xindex < xnumel  # the last block is partly empty
    tmp0 = tl_math.sin(tl.load(in_ptr0 + xindex, xmask, eviction_policy='evict_last'))
    tmp1 = tl_math.sin(tl.load(in_ptr1 + xindex, xmask))
    tl.store(out_ptr0 + xindex, tmp0 + tmp1, xmask)
"""
SOURCES = {
    "sines": TRITON,
    "call": "extern_kernels.mm(buf0, arg2_1, out=buf1)",
    "graph": "def forward(self, x, y):\n    return x.sin() + y.sin()\n",
    "wrapper": "def call(args):\n    buf0 = empty_strided_cuda((64, 64), (64, 1))\n",
    "ptx": ".visible .entry sines(\n    .param .u64 in_ptr0\n)\n",
}
LINE = m.Origin(file="In [3]", line=4, code="h = x.sin() + y.sin()", module="model.mix")
ENVIRONMENT = m.Environment(
    torch="2.14.1",
    device="cuda:0",
    device_name="Sample GPU",
    threads=16,
    python="3.11.7",
    platform="Linux",
    compile_magic="0.1.0",
    triton="3.6.0",
    world_size=2,
    bandwidth_bytes_per_s=3e12,
)


def samples(median_s: float, count: int = 40) -> list[float]:
    noise = random.Random(median_s)
    return [median_s * noise.lognormvariate(0, 0.04) for _ in range(count)]


def timing(median_s: float) -> dict[str, Any]:
    return {
        "median_s": median_s,
        "samples_s": samples(median_s),
        "peak_memory_bytes": round(median_s * 1e10),
        "calls_per_sample": 3,
        "split": m.TimeSplit(
            kernel_s=median_s * 0.7,
            other_s=median_s * 0.3,
            guards_s=4.1e-5,
            launches=round(median_s * 1e4),
        ),
        "training": m.TrainingSplit(
            forward_s=median_s * 0.31, backward_s=median_s * 0.6, optimizer_s=0.00107
        ),
        "tokens_per_s": 20 / median_s,
        "ranks": [m.RankTiming(rank=r, device=f"cuda:{r}", median_s=median_s) for r in (0, 1)],
    }


def kernel(**changes: Any) -> m.Kernel:
    sines = m.Kernel(
        name="triton_poi_fused_add_sin_0",
        language="triton",
        phase="forward",
        source_id="sines",
        ops=["aten.sin", "aten.add"],
        origins=[LINE],
        calls=2,
        time_s=0.0021,
        share=0.247,
        category="pointwise",
        shapes="f32[64, 64]",
        body_line=4,
        fingerprint="sin+add",
        code_hash="a1",
        fusion=m.Fusion(
            eager_ops=["sin", "sin", "add"],
            before=m.Traffic(kernels=3, passes=7, bytes_read=4_000_000, bytes_written=3_000_000),
            after=m.Traffic(kernels=1, passes=3, bytes_read=2_000_000, bytes_written=1_000_000),
            summary="3 kernels became 1.",
        ),
        bandwidth_bytes_per_s=2.4e12,
        launch=m.LaunchInfo(config={"XBLOCK": 256}, registers=26, spills=0, shared_bytes=512),
        stages=[m.Stage(name="ptx", title="PTX", language="ptx", source_id="ptx")],
    )
    return replace(sines, **changes)


LIBRARY_CALL = m.Kernel(
    name="extern_kernels.mm",
    language="extern",
    phase="backward",
    source_id="call",
    ops=["aten.mm"],
    calls=1,
    time_s=0.0038,
    share=0.447,
    category="matmul",
    shapes="f32[64, 64], f32[64, 8]",
    fingerprint="mm",
    device_kernels=["sm90_xmma_gemm_f32"],
)


def variant(**changes: Any) -> m.Variant:
    best = m.Variant(
        **timing(0.0085),
        label="reduce-overhead",
        backend="inductor",
        mode="reduce-overhead",
        options={"epilogue_fusion": True},
        status="ok",
        summary="1.42× faster (1.39–1.45) · 12.1 ms → 8.50 ms · outputs match",
        snippet='model = torch.compile(model, mode="reduce-overhead")',
        verdict="faster",
        speedup=1.42,
        speedup_interval=[1.39, 1.45],
        compile_s=19.1,
        compile_phases_s={"Tracing": 3.2, "Code generation": 15.9},
        cache_hit=True,
        break_even_calls=5300,
        accuracy=m.Accuracy(
            passed=True,
            max_abs_error=2.4e-7,
            reason="Within float32 tolerances.",
            outputs=[
                m.OutputCheck(
                    name="out.logits",
                    passed=True,
                    dtype="float32",
                    shape=[64, 8],
                    max_abs_error=2.4e-7,
                    relative_error=3.3e-8,
                ),
                m.OutputCheck(name="out.cache", passed=None, reason="It holds no tensor."),
            ],
        ),
        graphs=2,
        graph_breaks=[
            m.GraphBreak(
                reason="An `if` depends on a tensor's value.",
                hint="Use `torch.where`.",
                file="In [2]",
                line=7,
                code="if h.sum() > 0:",
            )
        ],
        recompiles=[m.Recompile(guard="len(seen) == 1", hint="Drop the hook.", function="record")],
        kernels=[kernel(), LIBRARY_CALL],
        launch_order=[0, 1, 0],
        stages=[
            m.Stage(name="graph", title="Captured graph", language="python", source_id="graph"),
            m.Stage(name="wrapper", title="Wrapper", language="python", source_id="wrapper"),
        ],
        by_line=[m.LineTime(origin=LINE, eager_s=0.0049, compiled_s=0.0021)],
        by_module=[m.ModuleTime(module="model.head", eager_s=0.0037, compiled_s=0.0038)],
        cuda_graphs=m.CudaGraphs(
            used=True, reason="Both graphs replayed.", copied_bytes=32_768, copy_s=9e-6
        ),
        notes=[m.Note(text="A cache served the compile.")],
    )
    return replace(best, **changes)


def report(**changes: Any) -> m.Report:
    variants = changes.pop("variants", [variant()])
    run = m.Report(
        id="sample",
        kind="bench",
        environment=ENVIRONMENT,
        name="baseline",
        number=3,
        created="2026-01-02T03:04:05+00:00",
        summary=variants[0].summary if variants else "",
        findings=[m.Finding(text="TF32 is off.", suggestion="Try `allow_tf32 = True`.")],
        notes=[m.Note(text="The machine was busy.", level="warning")],
        step=m.StepInfo(
            compiled=["model"],
            lines=[m.Origin(file="In [4]", line=2, code="model(x, y).sum().backward()")],
            code="model(x, y).sum().backward()",
            kind="training",
            description="Compiled `model` and timed line 2.",
        ),
        eager=m.Timing(**timing(0.0121)),
        variants=variants,
        sources=SOURCES,
        files={"In [3]": m.SourceFile(excerpts=[m.Excerpt(first_line=4, text=LINE.code)])},
    )
    return replace(run, **changes)


FAILED = m.Variant(
    label="tvm",
    backend="tvm",
    status="failed",
    summary="Failed to compile",
    error="The backend 'tvm' needs a package.\nInstall it with `pip install apache-tvm`.",
    error_detail="Traceback (most recent call last):\nModuleNotFoundError: No module named 'tvm'",
)
FAULT = m.Fault(
    stage="inductor",
    origins=[LINE],
    summary="The fault is in Inductor.",
    workaround='model = torch.compile(model, options={"pattern_matcher": False})',
    speedup=1.31,
    reproducer="import torch\n",
    compiles=9,
)
MISMATCH = variant(
    fault=FAULT,
    **timing(0.004),
    label="sloppy",
    status="mismatch",
    summary="Wrong answer · out.logits is off by 1%",
    snippet="model = torch.compile(model, backend=sloppy)",
    verdict=None,
    speedup=None,
    speedup_interval=None,
    accuracy=m.Accuracy(passed=False, outputs=[m.OutputCheck(name="out.logits", passed=False)]),
)
SLOWER = variant(
    **timing(0.0135),
    label="default",
    summary="1.12× slower (1.08–1.15) · 12.1 ms → 13.5 ms",
    verdict="slower",
    speedup=0.9,
)


def _point(value: int, speedup: float) -> m.SweepPoint:
    results = [
        m.SweepResult(
            label=label,
            status="ok",
            median_s=value * 1e-3 / gain,
            speedup=gain,
            speedup_interval=[gain * 0.95, gain * 1.05],
            compile_s=6.5,
            compiles=1,
        )
        for label, gain in (("default", speedup), ("reduce-overhead", speedup * 1.25))
    ]
    return m.SweepPoint(value=value, eager_median_s=value * 1e-3, results=results)


SWEEP = m.Sweep(
    name="batch",
    summary="Compiling pays from batch=8.",
    points=[
        _point(1, 0.7),
        _point(8, 1.24),
        _point(64, 1.8),
        m.SweepPoint(value=512, error="Out of memory."),
    ],
)
TUNING = m.Tuning(
    winner="reduce-overhead",
    budget_s=120,
    spent_s=84,
    interrupted=True,
    summary="CUDA graphs won.",
    trials=[
        m.Trial(label="freezing", outcome="rejected", reason="Its answer differs.", speedup=7.77),
        m.Trial(label="reduce-overhead", outcome="winner", speedup=1.47, spent_s=21),
        m.Trial(label="max-autotune", outcome="skipped", reason="No time was left."),
    ],
)


def everything() -> m.Report:
    return report(variants=[variant(), SLOWER, MISMATCH, FAILED], sweep=SWEEP, tuning=TUNING)


def _timeline(names: list[str], launches: int, every_us: float, **more: Any) -> m.Timeline:
    return m.Timeline(
        names=names,
        name_indexes=[i % len(names) for i in range(launches)],
        starts_us=[20 + i * every_us for i in range(launches)],
        durations_us=[(30.0, 55.0, 20.0)[i % len(names)] for i in range(launches)],
        end_us=launches * every_us + 20,
        **more,
    )


def tuned() -> m.Report:
    """A launch-bound step, tuned within an error bound and exported."""
    accuracy = replace(variant().accuracy, traded_error=0.0012, reason="Within `--max-error`.")
    winner = variant(
        label="float16, reduce-overhead",
        summary="1.42× faster (1.39–1.45) · 12.1 ms → 8.50 ms · error 0.12%",
        holds_for="Holds for x of shape [64, 64]. Another shape compiles again.",
        accuracy=accuracy,
        timeline=_timeline([kernel().name, LIBRARY_CALL.name], 8, 60, kernel_indexes=[0, 1]),
    )
    costs = {"peak_memory_bytes": 85_000_000, "compile_s": 6.5, "is_rung": True}
    trials = [
        m.Trial(label="default", outcome="slower", move="compile", speedup=1.1, gain=1.1, **costs),
        m.Trial(label="bfloat16", outcome="rejected", reason="Over the bound.", error=0.0097),
        m.Trial(
            label=winner.label,
            outcome="winner",
            move="float16",
            speedup=1.42,
            gain=1.29,
            error=0.0012,
            **costs,
        ),
    ]
    return report(
        variants=[winner],
        findings=[m.Finding(text="The graph breaks at In [3], line 4.", suggestion="Mend it.")],
        eager=m.Timing(**timing(0.0121), timeline=_timeline(["sin", "mm", "add"], 12, 110)),
        tuning=m.Tuning(winner=winner.label, trials=trials, budget_s=120, spent_s=84),
        export=m.Export(
            path="model.pt2",
            kind="package",
            written=True,
            snippet='model = torch._inductor.aoti_load_package("model.pt2")',
            size_bytes=47_000_000,
            first_answer_s=1.9,
            median_s=0.008,
            speedup=1.51,
            accuracy=accuracy,
        ),
    )


def edited() -> m.Report:
    """As from ``%%try_kernel``."""
    launch = m.LaunchInfo(config={"XBLOCK": 1024}, registers=40, spills=2)
    after = kernel(source_id="edit", code_hash="b2", launch=launch, is_users=True, stages=[])
    edit = m.Variant(
        label="wider",
        backend="inductor",
        status="ok",
        summary="1.42× faster (1.39–1.45) · 12.1 µs → 8.50 µs · outputs match",
        median_s=8.5e-6,
        verdict="faster",
        speedup=1.42,
        accuracy=m.Accuracy(passed=True),
        kernels=[after],
    )
    change = m.KernelChange(change="changed", before=kernel(), after=after)
    return report(
        variants=[edit],
        findings=[],
        notes=[],
        baseline="original",
        eager=m.Timing(median_s=12.1e-6),
        diff=m.Diff(before="original", after="wider", changes=[change]),
        sources=SOURCES | {"edit": TRITON.replace("tmp0 + tmp1", "tmp1 + tmp0")},
    )


def versus() -> m.Report:
    """As from ``--vs``: the winner is the user's own code, which nothing compiled."""
    own = m.Variant(
        label="fused, eager",
        backend="none",
        status="ok",
        summary="2.02× faster (1.98–2.05) · 12.1 ms → 6.00 ms · outputs match",
        median_s=0.006,
        verdict="faster",
        speedup=2.02,
        accuracy=m.Accuracy(passed=True),
        kernels=[kernel(name="my_sines", is_users=True, fusion=None)],
    )
    metal = kernel(name="mps_fused_add_sin_0", language="metal", source_id="metal", body_line=1)
    sources = SOURCES | {"metal": "kernel void sines(device float* out) { return; }"}
    return report(variants=[own, variant(kernels=[metal])], sources=sources)


def with_kernels(count: int, lines: int = 120, **changes: Any) -> m.Report:
    body = "    tmp = tl.where(tl.load(in_ptr0 + 128 * x0, None) < 0.5, 0.0, 1e-05)\n" * lines
    kernels = [
        kernel(name=f"triton_poi_fused_{i}", source_id=f"k{i}", time_s=1e-6 * (i + 1), stages=[])
        for i in range(count)
    ]
    sources = SOURCES | {f"k{i}": f"{TRITON}{body}# kernel {i}\n" for i in range(count)}
    return report(variants=[variant(kernels=kernels, launch_order=[])], sources=sources, **changes)


def with_suffix(suffix: str) -> m.Report:
    """Return a report with the suffix on every free string, names and keys among them."""
    fixed = {"kind", "status", "verdict", "language", "phase", "category", "level", "outcome"}
    fixed |= {"baseline", "stage"}

    def extended(value: Any, key: str = "") -> Any:
        if isinstance(value, str):
            return value if key in fixed else value + suffix
        if isinstance(value, list):
            return [extended(item) for item in value]
        if isinstance(value, dict):
            free = key in ("sources", "options", "config", "compile_phases_s")
            return {k + suffix * free: extended(v, "" if free else k) for k, v in value.items()}
        return value

    data = everything().to_dict()
    data["sweep"]["points"][0]["value"] = ""
    return from_dict(extended(data))
