"""The summary, the timeline, By line and Kernels give one set of figures."""

from dataclasses import replace
from pathlib import Path

import pytest

from compile_magic.compiler.observed import DeviceKernel, Trace
from compile_magic.errors import SettingsError
from compile_magic.explain.benchmark import explain
from compile_magic.explain.timeline import launches_of
from compile_magic.explain.work import Work
from compile_magic.report.files import load
from compile_magic.settings import Settings
from tests.explain.measured import measurements, op, profiled

QUICK = "--backend eager --repeat 2 --no-profile"


def assert_one_story(report):
    variant = report.variants[0]
    for side in (report.eager, variant):
        timeline, split = side.timeline, side.split
        assert len(timeline.starts_us) + timeline.left_out == split.launches
        assert sum(timeline.durations_us) == pytest.approx(split.kernel_s * 1e6, rel=0.01)
    timeline = variant.timeline
    assert sum(kernel.launches for kernel in variant.kernels) == variant.split.launches
    assert sum(k.time_s for k in variant.kernels) == pytest.approx(variant.split.kernel_s)
    assert sum(line.compiled_s for line in variant.by_line) <= variant.split.kernel_s * 1.0001
    bars_us = dict.fromkeys(range(len(variant.kernels)), 0.0)
    for name, time_us in zip(timeline.name_indexes, timeline.durations_us, strict=True):
        bars_us[timeline.kernel_indexes[name]] += time_us
    listed_us = [kernel.time_s * 1e6 for kernel in variant.kernels]
    assert list(bars_us.values()) == pytest.approx(listed_us, rel=0.02, abs=0.02)


@pytest.mark.parametrize("name", ["cpu-mlp-training", "gpu-tuned-policy-update"])
def test_a_stored_report_has_one_story(name):
    report = load(Path(__file__).with_name("stored") / f"{name}.json")
    assert_one_story(report)
    variant, parts = report.variants[0], report.eager.training
    assert sum(vars(parts).values()) == pytest.approx(report.eager.median_s)
    stepped = [k for k in variant.kernels if any(o.code == "opt.step()" for o in k.origins)]
    assert {kernel.phase for kernel in stepped} == {"optimizer"}
    (line,) = (line for line in variant.by_line if line.origin.code == "opt.step()")
    assert line.compiled_s == pytest.approx(sum(kernel.time_s for kernel in stepped))
    assert line.eager_s < 5 * line.compiled_s


def test_a_memset_that_cannot_be_placed_moves_no_time_between_kernels():
    def launched(name, time_s, start_s):
        return DeviceKernel(name, time_s, None, False, start_s)

    work = [
        Work(name="mm", time_s=0.9, device_kernels=["set", "gemm"]),
        Work(name="attention", time_s=0.1, device_kernels=["set", "flash"]),
    ]
    kernels = [launched("gemm", 0.2, 0.0), launched("flash", 0.6, 0.2), launched("set", 0.01, 0.8)]
    timed = launches_of(Trace(kernels, 0.0, step_s=1.0), work, 1.0).work
    assert [item.time_s for item in timed] == pytest.approx([0.21, 0.6])


def test_where_a_gpus_trace_and_its_marked_pass_differ_the_trace_counts():
    fields = profiled(0.1, 0.1, times=3)
    traced = fields["profile"].trace
    slower = [replace(k, time_s=k.time_s * (1 + i / 10)) for i, k in enumerate(traced.kernels)]
    fields["profile"] = replace(fields["profile"], trace=replace(traced, kernels=slower, step_s=1))
    run = measurements(ops=[op("mm", 0.3)], **fields)
    unmarked = [
        DeviceKernel(name, 0.2, None, False, 0.3 * i) for i, name in enumerate(["mm", "set"])
    ]
    run = replace(run, eager=replace(run.eager, trace=Trace(unmarked, 0.0, step_s=1.0)))
    assert_one_story(explain(run).report)


@pytest.mark.slow
def test_a_training_step_has_one_story_and_its_optimizer_is_no_forward_pass(shell, device):
    shell.run("""
        model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 8)).to(device)
        opt, x = torch.optim.Adam(model.parameters()), torch.randn(4, 16, device=device)
    """)
    report = shell.bench("model(x).square().mean().backward()\nopt.step()", "--repeat 3").report
    assert_one_story(report)
    variant, timeline = report.variants[0], report.variants[0].timeline
    stepped = [k for k in variant.kernels if any(o.code == "opt.step()" for o in k.origins)]
    assert {kernel.phase for kernel in stepped} == {"optimizer"}
    phases = [
        variant.kernels[timeline.kernel_indexes[name]].phase for name in timeline.name_indexes
    ]
    assert (phases[0], phases[-1]) == ("forward", "optimizer")


@pytest.mark.slow
def test_a_product_that_is_fused_with_small_ops_keeps_its_time(shell):
    shell.run("""
        weight, x = torch.randn(2048, 512), torch.randn(512)
        def head(x):
            h = x * 2
            h = h.relu()
            return (weight * h).sum(-1)
    """)
    lines = shell.bench("head(x)", "--repeat 3").variant.by_line
    times_s = {line.origin.code: line.compiled_s for line in lines}
    assert times_s["return (weight * h).sum(-1)"] > 0.95 * sum(times_s.values())


@pytest.mark.slow
def test_a_kernel_that_shifts_rows_in_place_has_both_of_its_lines(shell):
    shell.run("""
        frames, x = torch.randn(6, 16), torch.randn(16)
        def push(frames, x):
            frames[1:] = frames[:-1].clone()
            frames[0] = x
            return frames
    """)
    kernels = shell.bench("push(frames, x)", "--repeat 2").variant.kernels
    lit = {origin.code for kernel in kernels for origin in kernel.origins}
    assert lit >= {"frames[1:] = frames[:-1].clone()", "frames[0] = x"}


def test_a_break_inside_a_built_in_layer_names_the_layer(shell):
    shell.run("net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, momentum=None))")
    (found,) = shell.bench("net(torch.randn(2, 4, 4))", QUICK).variant.graph_breaks
    assert ("BatchNorm" in found.reason, "momentum" in found.hint) == (True, True)


@pytest.mark.slow
@pytest.mark.parametrize("scheduled", [False, True])
def test_torchs_own_break_at_an_optimizer_gets_no_advice(shell, scheduled):
    shell.run("net = nn.Linear(4, 4); net(torch.ones(4)).sum().backward()")
    shell.run("opt = torch.optim.SGD(net.parameters(), 0.1)\ndef update(): opt.step()")
    shell.run("plan = torch.optim.lr_scheduler.StepLR(opt, 9)" if scheduled else "")
    report = shell.bench("update()", QUICK).report
    assert not any(found.hint for found in report.variants[0].graph_breaks)
    assert not any("graph break" in finding.text for finding in report.findings)


@pytest.mark.slow
@pytest.mark.parametrize(("layers", "turns"), [(1, 40), (40, 1)])
def test_a_loop_over_time_is_called_unrolled_and_a_stack_of_layers_is_not(shell, layers, turns):
    shell.run(f"""
        layers = nn.ModuleList(nn.Linear(4, 4) for _ in range({layers}))
        def run(h):
            for _ in range({turns}):
                for layer in layers:
                    h = layer(h)
                    h = h.tanh()
            return h
    """)
    text = str(shell.bench("run(torch.ones(4))", QUICK).report)
    assert ("40 times" in text, "`--dynamic`" in text) == (turns > 1, turns == 1)


def test_a_comma_for_thousands_in_a_sweep_is_asked_about():
    with pytest.raises(SettingsError, match="Did you mean 1000 by 1,000"):
        Settings.parse({"sweep": "b=8,1,000"})
    assert Settings.parse({"sweep": "b=0,10,0.001,100"}).sweep.values == (0, 10, 0.001, 100)
