"""The timeline of a step: on a CPU from real runs, and on a GPU from a recorded profile."""

from dataclasses import replace

import pytest

from compile_magic.compiler import profiler
from compile_magic.compiler.observed import DeviceKernel, Trace
from compile_magic.explain.timeline import MOST_LAUNCHES
from tests.compiler.recordings import rows_of, trace_from
from tests.explain.measured import profiled, report_of

PRODUCT, NORM = "extern_kernels.addmm", "triton_per_fused_add_native_layer_norm_relu_0"


def launches(timeline):
    return [timeline.names[index] for index in timeline.name_indexes]


def gaps_us(timeline):
    ends = [a + b for a, b in zip(timeline.starts_us, timeline.durations_us, strict=True)]
    return [start - end for start, end in zip(timeline.starts_us, [0, *ends], strict=False)]


def variant_with(kernels, traced_s, step_s, times=1):
    fields = profiled(0.1, 0.1, times=times)
    kernels = [DeviceKernel(name, time_s, None, False, at_s) for name, at_s, time_s in kernels]
    fields["profile"] = replace(fields["profile"], trace=Trace(kernels, 0.0, step_s=traced_s))
    return report_of(step_s, **fields).variants[0]


def test_eager_shows_its_ops_and_the_gap_where_python_ran(shell):
    shell.run("""
        import time
        layer, x = nn.Linear(8, 8), torch.ones(4, 8)
        def f(x):
            y = layer(x).view(-1).float()
            time.sleep(0.02)
            return y.view(4, 8).t().reshape(-1).sin()
    """)
    report = shell.bench("f(x)", "--backend eager --repeat 3").report
    for side in (report.eager, report.variants[0]):
        assert launches(side.timeline)[2:] == ["aten.sin"]
        assert gaps_us(side.timeline)[1] > 10_000
        assert side.timeline.end_us == pytest.approx(side.median_s * 1e6, abs=1)
    assert report.eager.timeline.kernel_indexes == []


def test_there_is_none_without_a_profile(shell):
    report = shell.bench("nn.functional.gelu(torch.ones(3)).sum()").report
    assert (report.eager.timeline, report.variants[0].timeline) == (None, None)


@pytest.mark.slow
def test_each_compiled_launch_opens_its_own_kernel(shell, device):
    shell.run("""
        model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 8)).to(device)
        x = torch.randn(4, 16, device=device)
    """)
    report = shell.bench("model(x).sum().backward()", "--repeat 3").report
    timeline, kernels = report.variants[0].timeline, report.variants[0].kernels
    opened = [timeline.kernel_indexes[index] for index in timeline.name_indexes]
    generated = {i for i, kernel in enumerate(kernels) if kernel.source_id is not None}
    assert set(opened) >= generated
    assert {kernels[index].phase for index in generated} == {"forward", "backward"}
    for name, index in zip(timeline.names, timeline.kernel_indexes, strict=True):
        assert index == -1 or kernels[index].name == name
    assert timeline.starts_us == sorted(timeline.starts_us)
    assert len(report.eager.timeline.starts_us) >= 6


def test_on_a_gpu_the_profilers_delay_leaves_the_gaps_and_the_kernels_keep_their_times():
    variant = variant_with([(PRODUCT, 0.2, 0.1), (NORM, 0.7, 0.1)], traced_s=1.0, step_s=0.6)
    assert variant.timeline.durations_us == [100_000, 100_000]
    assert gaps_us(variant.timeline) == pytest.approx([100_000, 200_000], abs=2)
    assert [variant.kernels[i].name for i in variant.timeline.kernel_indexes] == [PRODUCT, NORM]


def test_kernels_that_outlast_the_timed_step_are_not_cut_or_laid_over_each_other():
    timeline = variant_with([(PRODUCT, 0.2, 0.3), (NORM, 0.6, 0.3)], 1.0, step_s=0.5).timeline
    assert (timeline.starts_us, round(timeline.end_us, -1)) == ([0, 300_000], 600_000)


def test_a_launch_that_may_be_another_kernels_opens_none():
    thrice = [(PRODUCT, 0.0, 0.1), (PRODUCT, 0.2, 0.1), (NORM, 0.4, 0.1)]
    assert variant_with(thrice, 1.0, 1.0).timeline.kernel_indexes == [-1, 1]


def test_a_long_step_is_cut_and_says_by_how_much():
    many = [((PRODUCT, NORM)[i % 2], i * 1e-4, 1e-5) for i in range(MOST_LAUNCHES + 50)]
    timeline = variant_with(many, 1.0, 1.0, times=len(many) // 2).timeline
    assert (len(timeline.starts_us), timeline.left_out) == (MOST_LAUNCHES, 50)
    assert timeline.kernel_indexes == [0, 1]


def test_of_several_steps_in_a_gpu_profile_the_quickest_is_kept():
    once, rows = rows_of("cuda-graphs"), []
    for turn, length_ns in enumerate((6_000_000, 4_800_000, 5_000_000)):
        step = once[0] | {"name": profiler._STEP, "end_ns": length_ns, "correlation_id": 7}
        for row in (step, *once):
            ids = ("correlation_id", "linked_correlation_id")
            moved = {key: row[key] + turn * 10**7 for key in ("start_ns", "end_ns")}
            rows.append(row | moved | {key: row[key] and row[key] + turn * 10**5 for key in ids})
    trace = trace_from(rows)
    assert (len(trace.kernels), trace.step_s) == (4, 4.8e-3)
    assert trace.kernels[-1].start_s == pytest.approx(4.347067e-3)
    assert trace.guards_s == pytest.approx(73.385e-6)
