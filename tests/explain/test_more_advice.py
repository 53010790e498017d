"""Follow the advice of findings and notes, and see each one go."""

import pytest
import torch

from compile_magic.explain.notes import is_disturbed
from tests.training.models import EAGER, GPT2

pytestmark = pytest.mark.slow
PROFILED = "--repeat 12"
NET = "model, x = nn.Sequential(nn.Linear(4, 4), nn.Dropout()), torch.ones(2, 4)"
SLOW_WHEN_COMPILED = """
import time
@torch.library.custom_op("advice::wait", mutates_args=())
def wait(x: torch.Tensor, seconds: float) -> torch.Tensor:
    time.sleep(seconds)
    return x.clone()
wait.register_fake(lambda x, seconds: torch.empty_like(x))
def part(x): return wait(x, 0.03 if torch.compiler.is_compiling() else 0.003)
def f(x): return part(x.sin()).cos()
x = torch.ones(4)
"""
DEEP = """
model = nn.Sequential(*(m for _ in range(30) for m in (nn.Linear(16, 16), nn.ReLU()))).cuda()
x = torch.ones(1, 16, device="cuda")
"""
WIDE = """
model, x = nn.Linear(4096, 4096).cuda(), torch.randn(4096, 4096, device="cuda")
"""
MASKS_WHEN_COMPILED = """
def attend(q, attention_mask=None):
    if attention_mask is None and torch.compiler.is_compiling():
        attention_mask = q.new_zeros(1, 1024, 1024)  # the fused kernel takes 2 or 4 dimensions
    return nn.functional.scaled_dot_product_attention(q, q, q, attention_mask)
q = torch.randn(2, 8, 1024, 16)
"""
NO_GRAD = "with torch.no_grad(): model(x)"


def said(report):
    variant = report.variants[0]
    texts = [f"{finding.text} {finding.suggestion}" for finding in report.findings]
    texts += [note.text for note in (*report.notes, *variant.notes)]
    texts += [found.hint for found in (*variant.graph_breaks, *variant.recompiles)]
    return " ".join([*texts, variant.error or ""])


def explained(shell, cell, flags):
    """A run whose profile a busy machine has spoiled gets no findings, so it is made again."""
    for _ in range(5):
        report = shell.bench(cell, flags).report
        if not (is_disturbed(report.eager) or is_disturbed(report.variants[0])):
            break
    return report


def advice(words, setup, cell, followed=None, *, flags=EAGER, more="", instead=None, marks=()):
    """``followed`` is the cell, and ``more`` the flags, of a user who has read ``words``."""
    runs = (cell, flags), (followed or cell, instead or f"{flags} {more}")
    return pytest.param(words, setup, runs, id=words, marks=marks)


@pytest.mark.parametrize(
    ("words", "setup", "runs"),
    [
        advice("with torch.no_grad():", NET, "model(x)", NO_GRAD),
        advice("add `--train`", NET, "model(x)", more="--train"),
        advice("call `.eval()` first", NET, NO_GRAD, f"model.eval()\n{NO_GRAD}"),
        advice("Pass --dynamic", NET, "for n in (3, 5): model(x.repeat(n, 1))", more="--dynamic"),
        advice(
            "Even dynamic shapes",
            NET,
            "for n in (2, 3): model(x.repeat(n, 1))",
            "for n in (3, 3): model(x.repeat(n, 1))",
            flags=f"{EAGER} --dynamic",
        ),
        advice(
            "nothing needs mending",
            f"{NET}\nmodel.eval()",
            "for on in (True, False):\n    with torch.set_grad_enabled(on): model(x)",
            "for on in (False, False):\n    with torch.set_grad_enabled(on): model(x)",
        ),
        advice(
            "give it a fixed size",
            "def f(parts): return sum(parts)\nx = torch.ones(2)",
            "for parts in ([x, x + 1], [x, x + 1, x + 2]): f(parts)",
            "for parts in ([x, x + 1, x * 0], [x, x + 1, x + 2]): f(parts)",
        ),
        advice(
            "set `--rtol` and `--atol`",
            "def f(x): return x * (1.001 if torch.compiler.is_compiling() else 1.0)",
            "f(torch.ones(4))",
            more="--rtol 0.01 --atol 0",
        ),
        advice(
            "`torch.compiler.disable`",
            SLOW_WHEN_COMPILED,
            "f(x)",
            "part = torch.compiler.disable(part)\nf(x)",
            flags=PROFILED,
        ),
        advice(
            "with and without `attention_mask`",
            MASKS_WHEN_COMPILED,
            "attend(q)",
            "attend(q, attention_mask=torch.zeros(1, 1024))",
            flags=PROFILED,
        ),
        advice(
            "or use larger inputs",
            "def f(x): return x.sin()",
            "f(torch.ones(4))",
            "f(torch.ones(2**23))",
            flags=PROFILED,
        ),
        advice(
            "Try CUDA graphs",
            DEEP,
            NO_GRAD,
            flags=PROFILED,
            more="--mode reduce-overhead",
            marks=pytest.mark.gpu,
        ),
        advice(
            "set_float32_matmul_precision",
            WIDE,
            NO_GRAD,
            flags=PROFILED,
            more="--precision tf32",
            marks=pytest.mark.gpu,
        ),
        advice(
            "Use `--mode default`",
            "x, y = (torch.randn(2**26, device='cuda') for _ in 'xy')",
            "torch.sin(x) + torch.sin(y)",
            flags=f"{PROFILED} --mode reduce-overhead",
            instead=f"{PROFILED} --mode default",
            marks=pytest.mark.gpu,
        ),
        advice(
            "add `--max-error 1%`",
            WIDE,
            NO_GRAD,
            flags="--tune --budget 60",
            more="--max-error 1%",
            marks=pytest.mark.gpu,
        ),
    ],
)
def test_the_advice_is_given_and_following_it_ends_it(shell, words, setup, runs):
    shell.run(setup)
    before, after = (explained(shell, *run) for run in runs)
    assert words in said(before)
    assert after.variants[0].accuracy.passed
    problem = next((f.text for f in before.findings if words in f.suggestion), words)
    assert problem.partition(":")[0][:40] not in said(after)


@pytest.mark.gpu
def test_max_autotune_is_advised_until_it_is_used(shell):
    shell.run("model = nn.Sequential(nn.Linear(4096, 4096), nn.ReLU()).cuda().half()")
    shell.run("x = torch.randn(4096, 4096, device='cuda').half()")
    assert "try `--mode max-autotune`" in said(shell.bench(NO_GRAD, PROFILED).report)
    after = shell.bench(NO_GRAD, f"{PROFILED} --mode max-autotune").report
    assert after.variants[0].accuracy.passed
    assert "max-autotune" not in said(after)


def test_cuda_graphs_on_a_cpu(shell):
    cell = "torch.ones(4).sin()"
    assert "Use the default mode" in said(
        shell.bench(cell, "--mode reduce-overhead --repeat 3").report
    )
    assert "CUDA graphs" not in said(shell.bench(cell, "--mode default --repeat 3").report)


def test_generate_inside_a_compiled_function(shell):
    shell.run("device = 'cpu'" + GPT2)
    report = shell.run(
        "%%show_kernels\n"
        "torch.compile(model.generate, backend='eager')(ids, max_new_tokens=1, do_sample=False)"
    ).report
    assert "Call generate in the cell itself" in said(report)
    assert shell.bench("model.generate(ids, max_new_tokens=1)", EAGER).variant.status == "ok"
    torch.compiler.reset()
