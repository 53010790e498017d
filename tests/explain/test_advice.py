"""Follow each kind of advice, and see the problem go."""

import copy

import pytest
import torch

from compile_magic.compiler.captured import Break
from compile_magic.explain.compiler_messages import explain_break
from compile_magic.explain.kernels import category_of
from compile_magic.measure.measurements import Abilities
from compile_magic.measure.timing import Samples
from tests.explain.measured import op, profiled, report_of
from tests.explain.test_findings import FLOAT32
from tests.training.models import EAGER, GPT2, MLP

# A line of `f` that breaks the graph, a word of the advice, and the line as rewritten.
BREAKS = [
    ("y = y + 1 if y.sum() > 0 else y", "torch.where", "y = torch.where(y.sum() > 0, y + 1, y)"),
    ("y = y * y.sum().item()", "Keep it a tensor", "y = y * y.sum()"),
    ("print('here')", "Remove it", "pass"),
    ("y = y[y > 0]", "torch.where", "y = torch.where(y > 0, y, 0)"),
    ("torch._dynamo.graph_break()", "Remove the call", "pass"),
    ("y = marked(y)", "Remove the mark", "y = unmarked(y)"),
]


def with_line(shell, line, flags=EAGER):
    shell.run("unmarked = lambda y: y + 1\nmarked = torch.compiler.disable(unmarked)")
    shell.run(f"def f(x):\n    y = x.sin()\n    {line}\n    return y.cos()")
    return shell.bench("f(torch.ones(3))", flags).variant


@pytest.mark.parametrize(("line", "words", "rewritten"), BREAKS)
@pytest.mark.slow
def test_the_rewrite_for_a_graph_break(shell, line, words, rewritten):
    (found,) = with_line(shell, line).graph_breaks
    assert (found.code, words in found.hint) == (line, True)
    assert with_line(shell, rewritten).status == "ok"


@pytest.mark.parametrize(
    ("calls", "words", "followed"),
    [
        ("(x, 1), (x[:2], 1)", "pad the inputs", "(x, 1), (nn.functional.pad(x[:2], (0, 1)), 1)"),
        ("(x, 1), (x.double(), 1)", "one dtype", "(x, 1), (x.double().float(), 1)"),
        ("(x, 1), (x, 2)", "Make it a tensor", "(x, torch.tensor(1)), (x, torch.tensor(2))"),
    ],
)
def test_the_cure_for_a_recompile(shell, calls, words, followed):
    shell.run("x = torch.ones(3)\ndef f(x, n): return x.sin() * n")
    cell = "for v, n in [{}]:\n    f(v, n)"
    (recompile,) = shell.bench(cell.format(calls), EAGER).variant.recompiles
    assert words in recompile.hint
    assert not shell.bench(cell.format(followed), EAGER).variant.recompiles


def test_a_dynamically_quantized_model(shell):
    shell.run("""
        model, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU()), torch.ones(2, 4)
        small = torch.ao.quantization.quantize_dynamic(model, {nn.Linear})
    """)
    assert "from before it" in shell.bench("small(x)", EAGER).variant.graph_breaks[0].hint
    assert shell.bench("model(x)", EAGER).variant.status == "ok"


def test_fullgraph_traces_a_shape_that_depends_on_data(shell):
    assert "--fullgraph" in with_line(shell, "y = y[y > 0]").graph_breaks[0].hint
    assert with_line(shell, "y = y[y > 0]", EAGER + " --fullgraph").status == "ok"


@pytest.mark.parametrize(
    ("setup", "cell", "words", "part"),
    [
        (
            "class Net(nn.Module):\n"
            "    def __init__(self):\n"
            "        super().__init__(); self.rnn, self.head = nn.LSTM(4, 4), nn.Linear(4, 2)\n"
            "    def forward(self, x): return self.head(self.rnn(x)[0])\n"
            "model = Net()",
            "model(torch.ones(3, 4))",
            "--module",
            "model.head",
        ),
        pytest.param(
            "from torchvision.models.detection import ssdlite320_mobilenet_v3_large as ssd\n"
            "model = ssd(weights_backbone=None, num_classes=2).eval()",
            "with torch.no_grad(): model([torch.rand(3, 32, 32)])",
            "--module model.backbone",
            "model.backbone",
            marks=pytest.mark.slow,
        ),
    ],
    ids=["LSTM", "detection"],
)
def test_a_break_inside_a_library(shell, setup, cell, words, part):
    shell.run(setup)
    assert any(words in found.hint for found in shell.bench(cell, EAGER).variant.graph_breaks)
    assert shell.bench(cell, f"{EAGER} --module {part}").variant.status == "ok"


def test_no_rewrite_is_advised_for_a_librarys_line():
    hint = explain_break(
        Break("Data-dependent branching", ("/site-packages/theirs/net.py", 3))
    ).hint
    assert "nothing of yours to rewrite" in hint


@pytest.mark.parametrize(("name", "fuses"), [("AdamW", True), ("RMSprop", False)])
def test_fused_is_advised_only_where_the_optimizer_has_it(shell, name, fuses):
    shell.run(f"""
        import time
        model, x = nn.Linear(4, 4), torch.ones(4)
        opt = torch.optim.{name}(model.parameters())
        opt.register_step_post_hook(lambda *_: time.sleep(0.02));
    """)
    ran = shell.bench("model(x).sum().backward()\nopt.step()", EAGER)
    (advice,) = [f.suggestion for f in ran.report.findings if "optimizer" in f.text]
    assert ("fused=True" in advice) == fuses
    if fuses:
        shell.run(f"torch.optim.{name}(model.parameters(), fused=True).step()")
    else:
        assert shell.bench("opt.step()", EAGER).variant.accuracy.passed


def test_a_gpu_is_advised_only_what_it_has():
    old = FLOAT32 | {
        "abilities": Abilities(tf32=False, bfloat16=False, float16=False, autotunes_products=False)
    }
    for step, is_advised in ((FLOAT32, True), (old, False)):
        report = report_of(0.95, ops=[op("mm", 0.9)], step=step, **profiled(0.6, 0.3))
        advice = " ".join(finding.suggestion for finding in report.findings)
        assert [w in advice for w in ("matmul_precision", "--max-error", "max-autotune")] == [
            is_advised
        ] * 3


def test_a_large_gain_that_is_unsure_is_not_called_too_small():
    report = report_of(0.3, samples=Samples(1, [0.01, 0.3, 0.3, 9.0] * 5), **profiled(0.01, 0.01))
    assert (report.variants[0].verdict, report.variants[0].speedup > 3) == ("inconclusive", True)
    assert not any("too small" in finding.text for finding in report.findings)


def test_a_loss_always_has_a_finding():
    (finding,) = report_of(
        4.0, device="cpu", ops=[op("add", 0.1)] * 9, **profiled(0.1, 0.1, times=9)
    ).findings
    assert "Most of the slowdown is outside the kernels" in finding.text


def test_a_size_that_is_marked_dynamic_and_then_fixed(shell):
    shell.run("def total(x): return sum(x.unbind(0))")
    error = shell.bench(
        "x = torch.ones(4, 2); torch._dynamo.mark_dynamic(x, 0)\ntotal(x)", EAGER
    ).variant.error
    assert all(words in error for words in ("x.unbind(0)", "maybe_mark_dynamic"))
    cell = "x = torch.ones(4, 2); torch._dynamo.maybe_mark_dynamic(x, 0)\ntotal(x)"
    assert shell.bench(cell, EAGER).variant.status == "ok"


@pytest.mark.slow
def test_pasting_on_a_compiled_model_keeps_it_a_module_and_reaches_generate(shell):
    shell.run("device = 'cpu'" + GPT2)
    shell.run("""
        graphs = []
        def counting(graph, inputs):
            graphs.append(graph)
            return graph
        model = torch.compile(model, backend="eager")
    """)
    for cell in ("model.generate(ids, max_new_tokens=1)", "model(ids)"):
        shell.run("model = torch.compile(getattr(model, '_orig_mod', model), backend='eager')")
        snippet = shell.bench(cell, EAGER.replace("eager", "counting")).variant.snippet
        shell.run(f"graphs.clear()\n{snippet}\n{cell};")
        assert shell["graphs"]
        assert isinstance(shell["model"], torch.nn.Module)


def test_a_copy_made_after_pasting_runs_its_own_weights(shell):
    shell.run("device = 'cpu'" + MLP + "def step(): model(x).square().sum().backward()")
    shell.run(shell.bench("step()", EAGER).variant.snippet)
    twin = copy.deepcopy(shell["model"]).requires_grad_(False)
    for weight in twin.parameters():
        weight.zero_()
    assert shell["model"](shell["x"]).any()
    assert not twin(shell["x"]).any()


def test_baddbmm_is_a_matrix_product():
    assert category_of("extern_kernels.baddbmm") == "matmul"
