"""Loading, unloading, help, completion, defaults, and what a magic returns."""

import gc
import logging
import subprocess
import sys
import weakref

import IPython
import pytest
from IPython.core.completer import provisionalcompleter

import compile_magic
from compile_magic.report.model import MIME_TYPE
from tests.shell import QUICK


def footprint(ipython):
    return (
        len(logging.getLogger("torch.__trace").handlers),
        sum(map(len, ipython.events.callbacks.values())),
        len(ipython.Completer.custom_matchers),
        len(ipython.configurables),
        "compile_bench" in ipython.magics_manager.magics["cell"],
    )


def test_nothing_is_doubled_or_left(shell):
    loaded = footprint(shell.ipython)
    shell.run("%load_ext compile_magic\n%reload_ext compile_magic")
    assert footprint(shell.ipython) == loaded
    shell.run("%unload_ext compile_magic")
    assert footprint(shell.ipython) == (
        loaded[0] - 1,
        loaded[1] - 2,
        loaded[2] - 1,
        loaded[3] - 2,
        False,
    )


@pytest.mark.slow
def test_loading_imports_no_torch_and_still_sees_later_compiles():
    script = (
        "import sys; from tests.shell import Shell; shell = Shell()\n"
        "shell.run('%load_ext compile_magic'); assert 'torch' not in sys.modules\n"
        "shell.run('import torch; torch.compile(lambda x: x.sin() + 1)(torch.ones(9))')\n"
        "print(shell.run('%show_kernels').variant.kernels[0].ops)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.strip() == "['sin', 'add']", done.stderr


def test_help_has_an_example_and_every_flag(shell):
    for name, flag in (("compile_bench", "--no-dynamic"), ("show_kernels", "--diff OTHER")):
        text = shell.ipython.object_inspect_text(f"%{name}")
        assert f"%%{name}" in text
        assert flag in text


@pytest.mark.parametrize(
    ("line", "whole"),
    [
        ("%%compile_bench --ba", "%%compile_bench --backend"),
        ("%%compile_bench --no-dy", "%%compile_bench --no-dynamic"),
        ("%%compile_bench --mode default,red", "%%compile_bench --mode default,reduce-overhead"),
        ("%compile_bench --mode=reduce-o", "%compile_bench --mode=reduce-overhead"),
        ("%show_kernels --stage sa", "%show_kernels --stage sass"),
    ],
)
def test_tab_completes_flags_and_values(shell, line, whole):
    with provisionalcompleter():
        found = list(shell.ipython.Completer.completions(line, len(line)))
    lines = [line[: item.start] + item.text for item in found]
    assert lines == [whole] if IPython.version_info >= (8, 6) else whole in lines


def test_config_sets_defaults_that_flags_override(shell):
    try:
        shell.run("%config CompileMagics.backend = 'eager'\n%config CompileMagics.repeat = 4")
        variant = shell.bench("torch.ones(3).sin()", "--repeat 2").variant
        assert (variant.backend, len(variant.samples_s)) == ("eager", 2)
    finally:
        del shell.ipython.config["CompileMagics"]


def test_the_cell_shows_its_value_after_one_bundle_of_three_forms(shell):
    ran = shell.bench("x = torch.zeros(2)\nx.cos()")
    assert ran.value.tolist() == [1, 1]
    assert set(ran.bundles[0]) == {"text/plain", "text/html", MIME_TYPE}
    assert ran.report.summary.split(" · ")[0] in ran.bundles[0]["text/plain"]


@pytest.mark.parametrize(("flags", "drawn"), [("-o", 1), ("-o -q", 0)])
def test_a_returned_report_is_not_drawn_twice(shell, flags, drawn):
    ran = shell.bench("torch.ones(3).sin()", f"{QUICK} {flags}")
    assert isinstance(ran.value, compile_magic.Report)
    assert sum(MIME_TYPE in bundle for bundle in ran.bundles) == drawn
    shell["report"] = ran.value
    assert shell.run("report").report == ran.value


def test_a_semicolon_hides_the_cells_value(shell):
    assert shell.bench("torch.ones(3).sin();  # quiet", f"{QUICK} -q").value is None


def test_a_backend_can_be_defined_in_the_cell(shell):
    body = "def mine(graph, inputs): return graph\ntorch.ones(3).sin()"
    assert shell.bench(body, "--backend mine --repeat 3").variant.status == "ok"


def test_keep_binds_a_warm_module(shell):
    import torch

    shell.run("m, x = nn.Linear(4, 4), torch.ones(4)")
    shell.bench("m(x)", f"{QUICK} --keep fast")
    with torch.compiler.set_stance("fail_on_recompile"):
        assert shell.run("torch.equal(fast(x), m(x))").value
    assert shell["fast"].weight is shell["m"].weight
    assert shell["m"]._compiled_call_impl is None
    assert shell.run("fast.eval() is fast and not m.training").value


def test_a_place_carries_its_cells_id(shell):
    shell.run("\n\n\ndef f(x):\n    print()\n    return x.sin()", cell_id="first")
    report = shell.run(f"%%compile_bench {QUICK}\nf(torch.ones(3))", cell_id="second").report
    (found,) = report.variants[0].graph_breaks
    assert (found.file, found.line, found.cell_id) == ("In [3]", 4, "first")
    assert report.step.lines[0].cell_id == report.files["In [4]"].cell_id == "second"


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.slow
def test_reruns_hold_no_model(shell, device, backend):
    weights = []
    for _ in range(3):
        body = "m = nn.Linear(8, 8).to(device)\nm(torch.ones(8, device=device)).sum().backward()"
        shell.bench(body, f"--backend {backend} --repeat 2")
        weights.append(weakref.ref(shell["m"].weight))
    shell.run("del m")
    gc.collect()
    assert [weight() for weight in weights] == [None] * 3


def test_bench_works_without_ipython_and_names_things_as_the_caller_does():
    import torch

    net = torch.nn.BatchNorm1d(4)
    report = compile_magic.bench(net, (torch.randn(8, 4),), backend="aot_eager", repeat=3)
    assert report.variants[0].snippet.endswith('fast.compile(net, backend="aot_eager")')
    assert report.variants[0].accuracy.passed
    assert net.num_batches_tracked == 0
    with pytest.raises(compile_magic.CompileMagicError, match="Did you mean 'backend'"):
        compile_magic.bench(net, bakend="eager")
    with pytest.raises(compile_magic.CompileMagicError, match="a module or a function"):
        compile_magic.bench("resnet18")


@pytest.mark.parametrize(("flag", "is_whole"), [("", False), ("--full", True)])
def test_a_terminal_gets_the_short_text_unless_it_asks_for_all(shell, monkeypatch, flag, is_whole):
    terminal = "IPython.terminal.interactiveshell.TerminalInteractiveShell"
    monkeypatch.setattr(terminal, type(shell.ipython))
    text = shell.bench("torch.ones(3).sin()", f"{QUICK} {flag}").bundles[0]["text/plain"]
    assert ("Accuracy:" in text, "`--full` adds" in text) == (is_whole, not is_whole)
