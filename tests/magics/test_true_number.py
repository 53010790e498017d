"""No speed-up for code that did not compile, and the same result as in a fresh kernel."""

import subprocess
import sys

import pytest
import torch

from tests.shell import QUICK

COUNTING = """
graphs, calls = [], []
def counting(graph, inputs):
    graphs.append(graph)
    def run(*args):
        calls.append(None)
        return graph(*args)
    return run
"""
COUNTED = "--backend counting --repeat 3 --no-profile"


def assert_no_speedup(variant, status):
    assert variant.status == status
    assert (variant.speedup, variant.verdict, variant.break_even_calls) == (None, None, None)
    assert "×" not in variant.summary


@pytest.mark.slow
def test_the_twelfth_rerun_with_new_shapes_still_compiles(shell):
    shell.run(COUNTING + "def f(x): return x.sin() + 1")
    for size in range(2, 14):
        variant = shell.bench(f"f(torch.ones({size}))", f"{COUNTED} --no-dynamic").variant
        assert (variant.status, variant.recompiles) == ("ok", [])
    assert len(shell["graphs"]) == 12


@pytest.mark.slow
def test_twelve_built_in_classes_all_compile(shell):
    shell.run(COUNTING + "x = torch.randn(4, 4)")
    names = "ReLU GELU SiLU Tanh Sigmoid ELU SELU CELU Mish Softplus Softsign Hardswish"
    for name in names.split():
        assert shell.bench(f"m = nn.{name}()\nm(x)", COUNTED).variant.status == "ok"
    assert len(shell["graphs"]) == 12


def test_another_batch_size_does_not_turn_shapes_dynamic(shell):
    shell.run("def f(x): return x.sin() + 1")
    shell.run("torch.compile(f, backend='eager')(torch.ones(3, 4));")
    for batch in (5, 7):
        report = shell.bench(f"f(torch.ones({batch}, 4))").report
        graph = report.sources[report.variants[0].stages[0].source_id]
        assert f"f32[{batch}, 4]" in graph
        assert "Sym(" not in graph


@pytest.mark.parametrize("flags", ["", "--fullgraph"])
def test_the_disabling_variable_is_named(shell, monkeypatch, flags):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    ran = shell.bench("torch.ones(3).sin()", f"{QUICK} {flags}")
    assert_no_speedup(ran.variant, "not_compiled")
    assert "TORCHDYNAMO_DISABLE" in ran.variant.error
    assert ran.report.eager.median_s > 0


def test_a_stance_that_forces_eager_is_named(shell):
    import torch

    with torch.compiler.set_stance("force_eager"):
        variant = shell.bench("torch.ones(3).sin()").variant
    assert_no_speedup(variant, "not_compiled")
    assert "force_eager" in variant.error


def test_suppressed_errors_still_fail_and_the_next_run_works(shell):
    import torch._dynamo

    shell.run(COUNTING + "def broken(graph, inputs): raise RuntimeError('no luck')")
    shell.run("def f(x): return x.sin()\nx = torch.ones(3)")
    with torch._dynamo.config.patch(suppress_errors=True):
        report = shell.bench("f(x)", "--backend broken,counting --repeat 3").report
        assert torch._dynamo.config.suppress_errors
        assert shell.bench("f(x)").variant.status == "ok"
    working, failed = report.variants
    assert (working.label, working.status) == ("counting", "ok")
    assert_no_speedup(failed, "failed")
    assert "no luck" in failed.error
    assert len(failed.error.splitlines()) <= 4 < len(failed.error_detail.splitlines())
    assert "site-packages" not in failed.error_detail


def test_an_lstm_is_not_compiled_and_the_report_says_why(shell):
    variant = shell.bench("m = nn.LSTM(4, 4)\nm(torch.randn(3, 2, 4))").variant
    assert_no_speedup(variant, "not_compiled")
    assert "LSTM" in variant.error


@pytest.mark.parametrize("model", ["nn.Linear(4, 4)", "nn.Sequential(nn.Linear(4, 4), nn.ReLU())"])
@pytest.mark.parametrize("call", ["m(x)", "m.forward(x)"])
def test_built_in_modules_compile_however_they_are_called(shell, model, call):
    shell.run(COUNTING + f"m, x = {model}, torch.randn(2, 4)")
    assert shell.bench(call, COUNTED).variant.status == "ok"
    assert len(shell["graphs"]) == 1
    assert len(shell["calls"]) > 3


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("if x.sum() > 0: x = x + 1", "branches on a tensor's value"),
        ("x = x * len(str(x.sum().item()))", "taken into Python"),
        ("print('seen')", "print"),
    ],
)
def test_a_graph_break_is_partial_and_has_its_line(shell, line, words):
    ran = shell.bench(
        f"def f(x):\n    x = x.sin()\n    {line}\n    return x.cos()\nf(torch.ones(3))"
    )
    variant = ran.variant
    assert variant.status == "partial"
    assert variant.speedup is not None
    first = variant.graph_breaks[0]
    assert (first.file, first.line, first.code) == ("In [3]", 4, line)
    assert words in first.reason
    assert first.hint
    assert "In [3], line 4" in ran.report.findings[0].text
    assert ran.text.count("seen") == ("print" in line)


def test_a_hook_that_grows_a_list_has_its_guard_named(shell):
    shell.run("""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.fc = nn.Linear(4, 4)
            def forward(self, x):
                return self.fc(x).relu()
        m, seen = Net(), []
        m.fc.register_forward_hook(lambda module, args, out: seen.append(len(seen)));
    """)
    ran = shell.bench("m(torch.ones(4))")
    assert ran.variant.status == "ok"
    assert shell["seen"] == [0]
    assert ("seen" if torch.__version__ >= "2.10" else "guard") in ran.variant.recompiles[0].guard
    assert "in use it will recompile" in ran.notes


def test_shapes_that_vary_in_a_loop_are_listed_as_recompiles(shell):
    ran = shell.bench("m = nn.Linear(4, 4)\nfor n in (2, 3, 5):\n    m(torch.ones(n, 4))")
    (recompile,) = ran.variant.recompiles
    assert "size mismatch" in recompile.guard
    assert "--dynamic" in recompile.hint
    assert (recompile.file, recompile.line) == ("In [3]", 4)


@pytest.mark.parametrize(
    "wrap",
    [
        "m = torch.compile(m, backend=counting)",
        "m = torch.compile(torch.compile(m, backend=counting), backend=counting)",
        "m.compile(backend=counting)",
        "m[0] = torch.compile(m[0], backend=counting)",
        "f = m; m = torch.compile(lambda x: f(x).sin(), backend=counting)",
    ],
)
def test_the_baseline_of_a_compiled_model_is_truly_eager(shell, wrap):
    shell.run("""
        import time
        def counting(graph, inputs):
            graphs.append(graph)
            return lambda *args: (time.sleep(0.05), graph(*args))[1]
        class Net(nn.Sequential):  # older torch compiles none of its own classes in place
            def forward(self, x): return self[1](self[0](x))
        graphs, x, m = [], torch.ones(4), Net(nn.Linear(4, 4), nn.ReLU())
    """)
    shell.run(f"{wrap}\nm(x);")
    compiles = len(shell["graphs"])
    report = shell.bench("m(x)").report
    assert (report.variants[0].status, report.as_typed.accuracy.passed) == ("ok", True)
    assert report.eager.median_s < 0.05 <= report.as_typed.median_s
    assert report.baseline == ("as_typed" if wrap.startswith("m[0]") else "eager")
    assert len(shell["graphs"]) == compiles


def test_a_wrong_answer_shows_times_but_no_speedup(shell):
    shell.run("def off(graph, inputs): return lambda *a: [1.01 * t for t in graph(*a)]")
    ran = shell.bench("torch.randn(99).sin()", "--backend off,eager --repeat 3 --keep fast")
    right, wrong = ran.report.variants
    assert right.label == "eager"
    assert_no_speedup(wrong, "mismatch")
    assert wrong.median_s > 0
    ran = shell.bench("x = torch.randn(99)\nx.sin()", "--backend off --repeat 3 --keep wrong")
    assert ran.report.summary.startswith("Wrong answer")
    assert "wrong" not in shell.names


def test_a_slow_backend_is_called_slower_and_a_slow_model_faster(shell):
    shell.run("""
        import time
        def slow(graph, inputs):
            return lambda *args: (time.sleep(0.02), graph(*args))[1]
        def sleeps_in_eager(x):
            if not torch.compiler.is_compiling():
                time.sleep(0.02)
            return x.sin()
        x = torch.ones(3)
    """)
    slower = shell.bench("x.sin()", "--backend slow --repeat 14 --no-profile").variant
    assert (slower.verdict, slower.break_even_calls) == ("slower", None)
    faster = shell.bench("sleeps_in_eager(x)", "--backend eager --repeat 14 --no-profile").variant
    assert faster.verdict == "faster"
    assert faster.speedup_interval[0] <= faster.speedup <= faster.speedup_interval[1]
    assert faster.break_even_calls >= 1
    assert len(faster.samples_s) == 14


def test_too_few_samples_are_inconclusive(shell):
    ran = shell.bench("torch.ones(3).sin()", "--backend eager --repeat 1")
    assert ran.variant.verdict == "inconclusive"
    assert "--time" in ran.notes


def test_unfair_settings_are_noted(shell):
    shell.run("m = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)); x = torch.randn(8, 4)")
    notes = shell.bench("m(x)").notes
    assert "Gradients are on" in notes
    assert "training mode" in notes
    notes = shell.bench("m.eval()\nwith torch.no_grad():\n    m(x)").notes
    assert "Gradients are on" not in notes
    assert "training mode" not in notes


@pytest.mark.slow
def test_a_cache_hit_is_told_and_cold_keeps_the_cache(shell, device):
    shell.run("x = torch.randn(77, device=device)")
    flags = "--repeat 3 --no-profile"
    shell.bench("x.tanh() * 3", flags)
    again = shell.bench("x.tanh() * 3", flags)
    assert again.variant.cache_hit
    assert "from the cache" in again.report.summary
    assert shell.bench("x.tanh() * 3", f"{flags} --cold").variant.cache_hit is False
    assert shell.bench("x.tanh() * 3", flags).variant.cache_hit


@pytest.mark.slow
def test_inductor_alone_fails_until_there_is_a_cpp_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "/nonexistent")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    script = (
        "from tests.shell import Shell; shell = Shell(); shell.restart()\n"
        "ran = shell.bench('torch.ones(9).sin() + 1', '--backend inductor,aot_eager --repeat 3')\n"
        "for v in ran.report.variants: print(v.label, v.status, v.error)"
    )
    out = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    assert "aot_eager ok None" in out
    assert "inductor failed" in out
    assert "apt install g++" in out
    monkeypatch.delenv("CXX")
    out = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    assert "inductor ok None" in out


@pytest.mark.parametrize("backend", ["cudagraphs", "tvm", "openxla"])
def test_every_listed_backend_runs_or_fails_with_a_cause(shell, backend):
    import torch

    if backend not in torch.compiler.list_backends():
        pytest.skip(f"this torch has no {backend}")
    ran = shell.bench("x = torch.ones(3)\nx.sin()", f"--backend {backend} --repeat 3")
    if backend == "cudagraphs":
        assert ran.variant.cuda_graphs.used is False
    else:
        assert_no_speedup(ran.variant, "failed")
        assert ran.variant.error
