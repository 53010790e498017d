"""--export: a file that works in a fresh process, or the cause, and the older file as it was."""

import ast
import copy
import subprocess
import sys
import textwrap

import pytest
import torch

import compile_magic
from compile_magic import fast
from compile_magic.backends.config import Config
from compile_magic.export.module import module_text
from compile_magic.tune.moves.weights import QUANTIZING

MODEL = """
    from collections import namedtuple
    Out = namedtuple("Out", "scores total")
    class Net(nn.Linear):
        def forward(self, x, *, scale):
            scores = super().forward(x).relu() * scale
            if self.branches and scores.sum() > 0:
                scores = scores + 1
            return Out(scores, scores.sum())
    net, x = Net(4, 8).eval().to(device), torch.randn(6, 4, device=device)
    net.branches = False
"""
CALL = "with torch.no_grad():\n    net(x, scale=2)"
FLAGS = "--repeat 3 --no-profile --export"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--export net.engine", ".pt2"),
        ("--export my-net.py", "speedups.py"),
        ("--export random.py", "speedups.py"),
        ("--export missing/net.pt2", "no folder"),
        ("--export net.pt2 --backend eager", "Leave out --backend"),
        ("--max-error 1%", "Add --tune"),
        ("--tune --max-error 1", "0.01 or 1%"),
        ("--tune --max-memory 20", "20GB or 80%"),
    ],
)
def test_a_bad_flag_is_refused_before_the_cell_runs(shell, flags, words):
    assert words in shell.refusal("ran = torch.ones(2).sin()", flags)
    assert "ran" not in shell.names


@pytest.mark.slow
def test_a_package_replaces_a_file_only_once_it_is_seen_to_work(shell, device, tmp_path):
    (file := tmp_path / "net's.pt2").write_text("older")
    shell["path"] = str(file)
    shell.run(MODEL + "    net.branches = True")
    refused = shell.bench(CALL, f"{FLAGS} $path").report
    assert refused.variants[0].accuracy.passed
    assert not refused.export.written
    assert "needs a tensor's value" in refused.export.error
    assert refused.export.origin.code.startswith("if self.branches")
    assert file.read_text() == "older"

    shell.run("net.branches = False")
    options = copy.deepcopy(torch._inductor.config.get_config_copy())
    export = shell.bench(CALL, f"--dynamic {FLAGS} $path").report.export
    assert export.written, export.error
    assert export.accuracy.passed
    assert export.first_answer_s > export.median_s > 0
    assert torch._inductor.config.get_config_copy() == options
    assert export.size_bytes == file.stat().st_size
    assert list(tmp_path.iterdir()) == [file]
    shell.run(f"{export.snippet}\ngot, want = exported(x[:3], scale=2), net(x[:3], scale=2)")
    torch.testing.assert_close(shell["got"], tuple(shell["want"]))
    shell.run("wide = torch.randn(5, 8, device=device)[:, ::2]")
    torch.testing.assert_close(
        shell.run("exported(wide, scale=2)[0] - net(wide, scale=2)[0]").value.abs().max().item(),
        0.0,
        atol=1e-5,
        rtol=0,
    )
    for other in (
        "x, scale=3",
        "x.double(), scale=2",
        "x[None], scale=2",
        "x[:, :3], scale=2",
        "x",
    ):
        assert "was not built for" in str(shell.attempt(f"exported({other})").error)


@pytest.mark.slow
def test_training_is_shipped_as_caches_that_a_fresh_process_uses(shell, device, tmp_path):
    shell.run(MODEL)
    cell = "net(x, scale=2).total.backward()"
    assert ".bin" in shell.bench(cell, f"{FLAGS} {tmp_path}/net.pt2").report.export.error
    # Not in this process: torch's cache keys depend on the order in which pytest lists modules.
    script, caches, saved = (tmp_path / name for name in ("net.py", "net.bin", "net.json"))
    start = f"import torch\nfrom torch import nn\ndevice = {device!r}"
    script.write_text(start + textwrap.dedent(MODEL) + cell)
    command = [sys.executable, "-m", "compile_magic", "bench", script, *FLAGS.split(), caches]
    subprocess.run([*command, "--save", saved], check=True)
    export = compile_magic.load(saved).export
    assert (export.error, export.accuracy.passed) == (None, True)
    assert export.size_bytes == caches.stat().st_size
    shell.run(f"{export.snippet}\n{cell}")
    assert shell["net"]._compiled_call_impl
    torch.compiler.reset()


@pytest.mark.slow
def test_quantized_weights_are_packaged_from_inference_mode(shell, monkeypatch, tmp_path):
    pytest.importorskip("torchao")
    int8 = QUANTIZING[-1].apply(Config())
    monkeypatch.setattr("compile_magic.running.cell.configs_of", lambda *_: [int8])
    shell["path"] = str(tmp_path / "net.pt2")
    shell.run("net = nn.Sequential(nn.Linear(64, 16)).eval()\nx = torch.randn(32, 64)")
    flags = f"--rtol 0.1 --atol 0.1 {FLAGS} $path"
    export = shell.bench("with torch.inference_mode():\n    net(x + 1)", flags).report.export
    assert export.written, export.error


@pytest.mark.slow
def test_a_model_that_was_made_in_inference_mode_is_packaged(shell, tmp_path):
    shell["path"] = str(tmp_path / "net.pt2")
    shell.run("with torch.inference_mode():\n    net, x = nn.Linear(4, 8), torch.randn(6, 4)")
    cell = "with torch.inference_mode():\n    net(x)"
    export = shell.bench(cell, f"{FLAGS} $path").report.export
    assert export.written, export.error


@pytest.mark.slow
def test_a_module_holds_only_the_techniques_that_are_used(shell, tmp_path):
    shell["path"], shell["device"] = str(tmp_path / "speedups.py"), "cpu"
    shell.run(MODEL)
    export = shell.bench(CALL, f"{FLAGS} $path").report.export
    assert (export.kind, export.written, export.accuracy.passed) == ("module", True, True)
    assert "def compile(" in (text := (tmp_path / "speedups.py").read_text())
    assert "quantize" not in text
    assert "speedups" not in sys.modules
    start = "import sys, torch\nfrom torch import nn\ndevice = 'cpu'"
    end = "assert net(x, scale=2).total and torch._dynamo.utils.counters['stats']['unique_graphs']"
    script = "\n".join(
        [start, "sys.modules['compile_magic'] = None", textwrap.dedent(MODEL), export.snippet, end]
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_whole_library_works_as_one_module():
    tree = ast.parse(text := module_text(fast.__all__))
    defined = [node.name for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    defined += [node.targets[0].id for node in tree.body if isinstance(node, ast.Assign)]
    assert len(set(defined)) == len(defined)
    assert set(fast.__all__) <= set(defined)
    assert "compile_magic" not in text
