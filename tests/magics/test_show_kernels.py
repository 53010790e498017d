"""The kernels shown are the kernels that ran."""

import subprocess
import sys

import pytest

from tests.shell import QUICK

SINES = """
x, y = torch.randn(10_000, device=device), torch.randn(10_000, device=device)
torch.sin(x) + torch.sin(y)
"""
NET = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 32), nn.Linear(32, 16)
    def forward(self, x):
        h = self.up(x)
        h = torch.tanh(h) * 2
        h = self.down(h)
        return torch.sigmoid(h) + x
net, x = Net().to(device), torch.randn(8, 16, device=device)
"""
LANGUAGES = {"cpu": "cpp", "cuda": "triton"}


def generated(variant):
    return [kernel for kernel in variant.kernels if kernel.language != "extern"]


def lines_of(kernel):
    return {(origin.file, origin.line) for origin in kernel.origins}


def test_before_any_compile_it_says_what_to_do(shell):
    assert "%%compile_bench" in shell.attempt("%show_kernels").usage_error


def test_a_run_is_found_by_label_number_or_report(shell):
    shell.run(f"first = %compile_bench -o {QUICK} --name 'the first' torch.ones(3).sin()")
    shell.bench("torch.ones(3).cos()")
    for run, number in (("", 2), ("1", 1), ("'the first'", 1), ("first", 1), ("$first", 1)):
        report = shell.run(f"%show_kernels {run}").report
        assert (report.kind, report.number) == ("kernels", number)
    message = shell.attempt("%show_kernels third").usage_error
    assert "No run 'third'" in message
    assert "1 (the first)" in message


def test_a_backend_without_kernels_says_so_and_shows_its_graph(shell):
    shell.bench("torch.ones(3).sin()")
    ran = shell.run("%show_kernels")
    assert ran.variant.kernels == []
    assert "generates no kernels" in ran.notes
    assert ".sin()" in ran.bundles[0]["text/plain"]


@pytest.mark.slow
def test_of_several_configurations_one_with_kernels_is_shown_or_the_one_asked_for(shell):
    shell.run("""
        import time
        def slow(graph, inputs):
            compiled = torch._inductor.compile(graph, inputs)
            return lambda *args: time.sleep(0.05) or compiled(*args)
        x = torch.zeros(100)
    """)
    report = shell.bench("x.sin()", "--backend slow,eager --repeat 3 --no-profile").report
    assert [variant.label for variant in report.variants] == ["eager", "slow"]
    ran = shell.run("%show_kernels --stage asm")
    assert (ran.variant.label, ran.report.findings) == ("slow", [])
    assert [stage.name for stage in ran.variant.kernels[0].stages] == ["asm"]
    assert "`--variant LABEL` shows another configuration of this run: `eager`" in ran.notes
    assert shell.run("%show_kernels --variant eag").variant.kernels == []


def test_a_configuration_is_chosen_by_its_label(shell):
    shell.bench("torch.ones(3).sin()", "--backend eager,aot_eager --repeat 2 --no-profile")
    for typed, label in (("eager", "eager"), ("aot", "aot_eager")):
        ran = shell.run(f"%show_kernels --variant {typed}")
        assert (ran.variant.label, ".sin()" in ran.bundles[0]["text/plain"]) == (label, True)
    assert "Several" in shell.attempt("%show_kernels --variant eag").usage_error
    assert "'aot_eager'" in shell.attempt("%show_kernels --variant inductor").usage_error


@pytest.mark.slow
def test_two_sines_become_one_kernel(shell, device):
    for _ in ("perhaps fresh", "from the cache"):
        shell.bench(SINES, "--repeat 3")
        report = shell.run("%show_kernels").report
        (kernel,) = report.variants[0].kernels
        assert (kernel.language, kernel.calls, kernel.ops) == (LANGUAGES[device], 1, ["sin", "add"])
        body = report.sources[kernel.source_id].split("\n", kernel.body_line - 1)[-1]
        assert body.count("sin(") >= 2
        assert kernel.fusion.eager_ops == ["sin", "sin", "add"]
        before, after = kernel.fusion.before, kernel.fusion.after
        assert (before.kernels, after.kernels, before.passes, after.passes) == (3, 1, 7, 3)
        assert (after.bytes_read, after.bytes_written) == (80_000, 40_000)
        assert kernel.origins[0].code == "torch.sin(x) + torch.sin(y)"
        assert kernel.time_s > 0
        assert kernel.bandwidth_bytes_per_s > 0
        assert report.environment.bandwidth_bytes_per_s > 0
        assert (report.eager.split.launches, report.variants[0].split.launches) == (3, 1)
    assert report.variants[0].cache_hit


@pytest.mark.slow
def test_each_kernel_has_its_own_lines_forward_and_backward(shell, device):
    for cell, blank in ((3, ""), (5, "\n\n")):  # the second is a cache hit, on other lines
        shell.run(blank + NET)
        variant = shell.bench("net(x).sum().backward()", "--repeat 3").variant
        file, first = f"In [{cell}]", 6 + len(blank)
        up, tanh, down, sigmoid = ((file, first + offset) for offset in range(4))
        forward = [k for k in variant.kernels if k.phase == "forward" and k.source_id]
        assert [k.language == "extern" for k in forward] == [True, False, True, False]
        for kernel, own, perhaps in zip(
            forward, (up, tanh, down, sigmoid), (up, up, down, down), strict=True
        ):
            assert own in lines_of(kernel) <= {own, perhaps}
        assert [forward[i].origins[0].module for i in (0, 2)] == ["net.up", "net.down"]
        backward = {op: k for k in generated(variant) if k.phase == "backward" for op in k.ops}
        assert tanh in lines_of(backward["tanh_backward"])
        assert sigmoid in lines_of(backward["sigmoid_backward"])
        times = {(t.origin.file, t.origin.line): t for t in variant.by_line}
        assert all(times[at].eager_s > 0 < times[at].compiled_s for at in (up, tanh, down, sigmoid))
        assert {"net", "net.up", "net.down"} == {time.module for time in variant.by_module}
        assert sum(t.compiled_s for t in variant.by_line) <= 1.001 * sum(
            k.time_s for k in variant.kernels
        )


@pytest.mark.slow
def test_an_op_that_is_computed_twice_leads_to_both_kernels_and_is_replaced_once(shell, device):
    shell.run("def f(x, w):\n    h = x + 1\n    return (h.sin() @ w) * h")
    shell.run("x, w = torch.randn(2, 8, 8, device=device).unbind()")
    first, second = generated(shell.bench("f(x, w)", "--repeat 2").variant)
    assert lines_of(first) == lines_of(second) == {("In [3]", 2), ("In [3]", 3)}
    assert (first.fusion.eager_ops, second.fusion.eager_ops) == (["add", "sin"], ["mul"])


@pytest.mark.slow
def test_a_copy_for_a_convolution_does_not_claim_the_ops_before_it(shell):
    shell.run(
        "m = nn.Sequential(nn.Conv2d(3, 64, 3), nn.ReLU(), nn.Conv2d(64, 256, 3, bias=False))"
    )
    ran = shell.bench("with torch.no_grad(): m(torch.randn(1, 3, 8, 8))", "--repeat 2")
    assert sum("relu" in kernel.ops for kernel in ran.variant.kernels) == 1


@pytest.mark.slow
def test_a_branch_or_backward_that_does_not_run_is_not_listed(shell, device):
    shell.run(NET)
    shell.bench("net(x).sum().backward()", "--repeat 2")
    assert {k.phase for k in shell.bench("net(x)", "--repeat 2").variant.kernels} == {"forward"}
    shell.run("out = torch.compile(net)(x)")
    assert {k.phase for k in shell.run("%show_kernels").variant.kernels} == {"forward"}
    shell.run("out.sum().backward()")
    assert "backward" in {k.phase for k in shell.run("%show_kernels").variant.kernels}


@pytest.mark.slow
def test_the_users_own_compile_is_shown_and_its_options_are_left_alone(shell, device):
    from torch._inductor import config

    before = config.get_config_copy()
    shell.run(NET)
    shell.run("fast = torch.compile(net)\nwith torch.no_grad(): fast(x)")
    assert config.get_config_copy() == before
    report = shell.run("%show_kernels").report
    kernels = report.variants[0].kernels
    assert [kernel.language for kernel in kernels] == ["extern", LANGUAGES[device]] * 2
    assert ("In [3]", 7) in lines_of(kernels[1])
    assert "f32[8, 16]" in kernels[0].shapes
    assert report.eager is None

    ran = shell.run("%%show_kernels\nwith torch.no_grad(): out = fast(x)\nout.shape")
    assert ran.value == (8, 16)
    assert [k.name for k in ran.variant.kernels] == [k.name for k in kernels]
    assert "compiled nothing" in shell.attempt("%%show_kernels\nnet(x)").usage_error


@pytest.mark.slow
def test_kernels_are_picked_listed_and_diffed(shell, device):
    shell.run(NET)
    shell.bench("with torch.no_grad(): net(x)", "--repeat 2 --name before")
    (kernel,) = shell.run("%show_kernels --kernel tanh").variant.kernels
    assert "tanh" in kernel.ops
    assert "The kernels:" in shell.attempt("%show_kernels --kernel nothing").usage_error
    listed = shell.run("%show_kernels --list").report
    assert (len(listed.variants[0].kernels), listed.sources) == (4, {})

    shell.run(NET.replace("torch.tanh", "torch.erf"))
    shell.bench("with torch.no_grad(): net(x)", "--repeat 2")
    changes = shell.run("%show_kernels --diff before").report.diff.changes
    differing = {c.change: (c.before or c.after).ops for c in changes if c.change != "same"}
    assert set(differing) == {"added", "gone"}
    assert "erf" in differing["added"]
    assert "tanh" in differing["gone"]


@pytest.mark.slow
def test_every_stage_can_be_asked_for(shell, device):
    plain = shell.bench(SINES, "--repeat 2").variant.kernels[0]
    assert plain.stages == []
    report = shell.run("%show_kernels --stage all").report
    variant, (kernel,) = report.variants[0], report.variants[0].kernels
    texts = {
        stage.name: report.sources[stage.source_id] for stage in variant.stages + kernel.stages
    }
    assert "torch.sin" in texts["graph"]
    assert "aten.sin" in texts["post_grad"]
    assert kernel.name in texts["wrapper"]
    if device == "cpu":
        assert "<kernel>" in texts["asm"]
        assert kernel.launch.vector_bits is not None
        assert "on a GPU" in shell.run("%show_kernels --stage ptx").notes
    else:
        assert "tt.func" in texts["ttir"]
        assert ".entry" in texts["ptx"]
        assert "EXIT" in texts["sass"]
        assert kernel.launch.registers > 0
        assert "XBLOCK" in kernel.launch.config


@pytest.mark.slow
@pytest.mark.parametrize("cell", ["%compile_bench --repeat 2 net(x)", "torch.compile(net)(x)"])
def test_a_saved_kernel_runs_by_itself(shell, device, tmp_path, cell):
    shell["folder"] = tmp_path / "new"
    shell.run(NET + "net.requires_grad_(False);")
    shell.run(cell)
    assert "Wrote 4 files" in shell.run("%show_kernels --save $folder").text
    file = sorted(shell["folder"].iterdir())[0 if cell[0] == "%" else 1]
    done = subprocess.run([sys.executable, file], capture_output=True, text=True, cwd=tmp_path)
    assert "us a call" in done.stdout, done.stderr


@pytest.mark.slow
def test_a_cache_filled_by_another_tool_gives_estimated_lines(shell, device):
    from pathlib import Path

    from torch._inductor.runtime.cache_dir_utils import cache_dir

    from compile_magic.benchmark.history import HISTORY

    body = "x = torch.randn(33, device=device)\nx.exp() - x.cos()"
    shell.bench(body, "--repeat 2")
    wrapper = Path(HISTORY.find().graphs[0].wrappers[0].path)
    assert wrapper.is_relative_to(cache_dir())
    for stored in wrapper.parent.glob(f"{wrapper.stem}.*.json"):
        stored.unlink()
    ran = shell.bench(body, "--repeat 2")
    assert "estimates" in ran.notes
    assert ran.variant.kernels[0].origins[0].line == 3


@pytest.mark.slow
def test_the_cpp_wrapper_still_lists_its_kernels(shell, device):
    shell.run(NET)
    ran = shell.bench("with torch.no_grad(): net(x)", "--repeat 2 --option cpp_wrapper=True")
    assert ran.variant.status == "ok"
    assert len(generated(ran.variant)) == 2
    assert len(ran.variant.kernels) > 2
