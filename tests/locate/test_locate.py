"""``--locate`` finds the stage, the place, a way round and a reproducer."""

import math
import subprocess
import sys

import pytest

from compile_magic.accuracy.narrowing import narrowed
from tests.state.twin import bench_like_a_plain_run

FLAGS = "--locate --repeat 2 --warmup 0 --no-profile --backend"
NET = """
import torch.nn.functional as F
class Block(nn.Module):
    def __init__(self, slope):
        super().__init__()
        self.mix, self.slope = nn.Linear(8, 8), slope
    def forward(self, x):
        h = self.mix(x)
        h = F.leaky_relu(h, self.slope)
        return x + h
net = nn.Sequential(*(Block(0.3 if i == 4 else 0.1) for i in range(12))).to(device)
x = torch.randn(4, 8).to(device)

def steep(graph):
    return [n for n in graph.graph.nodes if n.target is F.leaky_relu and n.args[1] == 0.3]

def flattens(graph, inputs):
    for node in steep(graph):
        node.args = (node.args[0], 0.0)
    graph.recompile()
    return graph

def blocks_gradients(graph, inputs):
    for node in steep(graph):
        node.target = lambda h, slope: F.leaky_relu(h, slope).detach() + h - h.detach()
    graph.recompile()
    return graph

def refuses(graph, inputs):
    if steep(graph):
        raise NotImplementedError("no kernel for this slope")
    return graph
"""
STEP = "net(x).square().sum().backward()"


@pytest.mark.parametrize(
    ("count", "needed"), [(1, [0]), (9, [0]), (9, [8]), (300, [211, 213]), (64, [0, 63])]
)
def test_narrowing_finds_the_shortest_run_in_few_tries(count, needed):
    tries = []

    def fails(run):
        tries.append(run)
        return set(needed) <= set(run)

    assert list(narrowed(count, fails))[-1] == range(needed[0], needed[-1] + 1)
    assert len(tries) <= 2 * math.log2(count) + 2 + math.log2(needed[-1] - needed[0] + 1)


def test_narrowing_claims_nothing_if_the_fault_never_shows():
    assert list(narrowed(9, lambda run: False)) == []


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["flattens", "blocks_gradients", "refuses"])
def test_one_line_of_one_block(shell, device, backend, tmp_path):
    ran = bench_like_a_plain_run(shell, NET, STEP, f"{FLAGS} {backend}")
    fault = ran.variant.fault
    (origin,) = fault.origins
    assert (fault.stage, origin.module, origin.code) == (
        "backend",
        "net.4",
        "h = F.leaky_relu(h, self.slope)",
    )
    assert (ran.variant.speedup, fault.speedup > 0, fault.compiles <= 10) == (None, True, True)
    assert "right with the way round" in ran.report.summary
    assert "keeping_eager" in str(ran.report)

    answer = "(net(x), torch.autograd.grad(net(x).sum(), list(net.parameters())))"
    shell.run(f"want = {answer}\n{fault.workaround}\ntorch.testing.assert_close({answer}, want)")

    (script := tmp_path / "bug.py").write_text(fault.reproducer)
    said = subprocess.run([sys.executable, script], capture_output=True, text=True).stderr
    assert ("no kernel for this slope" if backend == "refuses" else "AssertionError") in said
    assert not any(word in fault.reproducer for word in ("compile_magic", "linear", "tensor(["))


@pytest.mark.slow
def test_keeping_everything_eager_is_no_way_round(shell):
    shell.run("device = 'cpu'" + NET)
    fault = shell.bench("F.leaky_relu(x, 0.3) + 1", f"{FLAGS} flattens").variant.fault
    assert (len(fault.origins), fault.workaround, fault.speedup) == (1, None, None)


def test_a_fault_in_every_graph_has_no_one_place(shell):
    shell.run("""
        def off(graph, inputs):
            return lambda *args: [v * 1.1 for v in graph(*args)]
        def f(x):
            y = x.sin()
            return y.cos()
    """)
    fault = shell.bench("f(torch.ones(3))", f"{FLAGS} off").variant.fault
    assert (fault.stage, fault.origins, fault.workaround) == ("backend", [], None)
    assert "no one place" in fault.summary


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stop", "flags", "words"),
    [
        ("time.sleep(600)", "--budget 8", "raise `--budget`"),
        ("os.kill(notebook, 2), time.sleep(600)", "", "interrupted"),
    ],
)
def test_a_search_that_is_stopped_gives_what_it_has(shell, stop, flags, words):
    shell["device"] = "cpu"
    setup = f"""{NET}
import io, os, time
notebook = os.getpid()
compiles = io.StringIO()
def tires(graph, inputs):
    if compiles.write(".") and compiles.tell() > 1:
        {stop}
    return flattens(graph, inputs)
net = net[3:5]
"""
    ran = bench_like_a_plain_run(shell, setup, STEP, f"{FLAGS} tires {flags}")
    assert (ran.variant.status, ran.variant.fault.workaround) == ("mismatch", None)
    assert words in ran.variant.fault.summary


def test_a_right_answer_has_no_fault_and_a_wrong_one_points_to_the_flag(shell):
    shell.run("device = 'cpu'" + NET + "net = net[4:5]")
    assert shell.bench(STEP, f"{FLAGS} eager").variant.fault is None
    for backend in ("flattens", "refuses", "eager,flattens"):
        report = shell.bench(STEP, f"--repeat 2 --no-profile --backend {backend}").report
        assert "`--locate`" in report.findings[0].suggestion
    assert "wrong answer from flattens" in report.summary


@pytest.mark.slow
def test_fullgraph_lists_all_breaks_at_once_and_locates_the_first(shell):
    shell.run("""
        def f(x):
            y = x.sin() * x.sum().item()
            print("here")
            if y.sum() > 0:
                y = y + 1
            return y.cos()
    """)
    variant = shell.bench("f(torch.ones(3))", f"--fullgraph {FLAGS} eager").variant
    assert [found.code for found in variant.graph_breaks] == ['print("here")', "if y.sum() > 0:"]
    assert (variant.fault.stage, variant.fault.origins[0].code) == ("dynamo", 'print("here")')
    assert "fullgraph" not in variant.fault.workaround


@pytest.mark.slow
def test_an_option_that_mends_a_real_fault_is_preferred(shell):
    shell.run("def f(x):\n    y = x.exp()\n    return y.bfloat16().float() - y.detach() * 0.5")
    variant = shell.bench("f(torch.arange(512.0) / 99)", f"{FLAGS} inductor").variant
    if variant.status == "ok":
        pytest.skip("this torch keeps the cast")
    assert (variant.fault.stage, "bfloat16" in variant.fault.origins[-1].code) == ("inductor", True)
    assert '"emulate_precision_casts": True' in variant.fault.workaround


def test_keeping_eager_refuses_what_is_no_place():
    import compile_magic

    with pytest.raises(compile_magic.SettingsError, match="a line's text"):
        compile_magic.keeping_eager(3)


def pasted_and_timed_again(shell, cell, flags):
    ran = shell.bench(cell, f"{FLAGS} {flags}")
    assert ran.variant.fault.workaround, ran.variant.fault.summary
    shell.run(f"{ran.variant.fault.workaround}\n{cell}")
    return ran.variant.fault, shell.bench(cell, f"--repeat 2 --no-profile --backend {flags}").report


@pytest.mark.slow
def test_the_switch_that_an_error_names_is_a_way_round_for_that_model_alone(shell):
    shell.run(
        "net = nn.Sequential(nn.Linear(4, 16), nn.LayerNorm(16), nn.Tanh(), nn.Linear(16, 4))"
    )
    shell.run("z = torch.randn(3, 4, requires_grad=True)")
    cell = (
        "net(z).sum().backward()\nout = net(z)\nfor _ in range(2):\n"
        "    v, = torch.autograd.grad(out, z, torch.ones_like(out), retain_graph=True)"
    )
    fault, again = pasted_and_timed_again(shell, cell, "inductor")
    assert '"torch._functorch.config.donated_buffer": False' in fault.workaround
    assert shell.run("torch._functorch.config.donated_buffer").value is True
    assert again.summary.startswith("Right as typed")


@pytest.mark.slow
def test_a_part_that_dynamo_cannot_trace_is_left_eager(shell):
    shell.run("""
        class Odd(nn.Module):
            def forward(self, x):
                other = torch.ones(3) if torch.compiler.is_dynamo_compiling() else torch.ones(4)
                return x + other
        class Net(nn.Linear):
            def forward(self, x): return self.odd(super().forward(x)).tanh()
        net, x = Net(4, 4), torch.ones(2, 4)
        net.odd = Odd()
    """)
    fault, again = pasted_and_timed_again(shell, "net(x)", "eager")
    assert "fast.leave_eager(net.odd)" in fault.workaround
    assert again.summary.startswith("Right as typed")


@pytest.mark.slow
def test_once_the_way_round_is_pasted_the_cell_is_called_right(shell):
    shell["device"] = "cpu"
    shell.run(NET)
    _, again = pasted_and_timed_again(shell, "net(x)", "flattens")
    assert again.summary.startswith("Right as typed")
    assert "--locate" not in str(again)
