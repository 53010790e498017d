"""A variant is its code: what is handed out, run as it is, compiles what was measured."""

import sys
import textwrap

import pytest
import torch

from tests.shell import QUICK

SETUP = """
    import torch.nn.functional as F
    from types import SimpleNamespace
    runs = []
    def counting(graph, inputs):
        return lambda *args: runs.append(1) or graph(*args)
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 4)
        def forward(self, x):
            return self.layer(x).relu()
        def encode(self, x):
            return self.layer(x).sin()
    class Calls(nn.Module):
        def __call__(self, x):
            return x.cos()
    net, x, calls = Net(), torch.randn(3, 4), Calls()
    nets, box = {"a": Net()}, SimpleNamespace(net=torch.compile(Net(), backend="eager"))
    stack = nn.Sequential(Net(), Net())
    def double(x):
        return 2 * x
    def train():
        net(x).sum().backward()
    def bypass():
        net.forward(x).sum().backward()
"""
FLAGS = QUICK.replace("aot_eager", "counting")


@pytest.fixture
def bench(shell):
    shell.run(SETUP)
    yield lambda cell, flags="": shell.bench(cell, f"{FLAGS} {flags}").variant
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("cell", "last_line", "step"),
    [
        ("y = net(x)", "net.compile(backend=counting)", None),
        ("train()", "net.compile(backend=counting)", None),
        ("y = net.eval()(x)", "net.compile(backend=counting)", None),
        ("y = nets['a'](x)", "nets['a'].compile(backend=counting)", None),
        ("bypass()", "fast.compile(net.forward, backend=counting)", None),
        ("y = net.forward(x)", "fast.compile(net.forward, backend=counting)", None),
        ("y = net.layer(x)", "fast.compile(net.layer, backend=counting)", None),
        ("y = box.net(x)", "fast.compile(box.net, backend=counting)", None),
        ("y = nn.Softmax(1)(net(x))", "net.compile(backend=counting)", None),
        (
            "y = stack[:1](x)",
            "torch.compile(compiled_step, backend=counting)",
            "y = compiled_step(x)",
        ),
        ("y = double(x)", "double = torch.compile(double, backend=counting)", None),
        (
            "y = calls(x)",
            "torch.compile(compiled_calls, backend=counting)",
            "y = compiled_calls(x)",
        ),
        (
            "with torch.no_grad():\n    y = x.sin() + x.cos()  # waves",
            "compiled_step = torch.compile(compiled_step, backend=counting)",
            "with torch.no_grad():\n    y = compiled_step(x)  # waves",
        ),
    ],
)
def test_it_is_short_and_runs_twice(shell, bench, cell, last_line, step):
    variant = bench(cell)
    assert variant.accuracy.passed
    assert (variant.snippet.endswith(last_line), variant.step) == (True, step), variant.snippet
    assert len(variant.snippet.splitlines()) <= 4
    shell.run(f"{variant.snippet}\n{variant.snippet}\nruns.clear()\n{step or cell};")
    assert shell["runs"] == [1]


def test_a_variable_of_the_librarys_name_is_not_replaced(shell, bench):
    shell.run("fast = 'mine'")
    shell.run(bench("net.layer(x)").snippet + "\nruns.clear()\nnet.layer(x);")
    assert (shell["fast"], shell["runs"]) == ("mine", [1])


def test_a_cell_whose_code_was_pasted_is_timed_against_eager_and_keeps_that_code(shell, bench):
    shell.run("from compile_magic import fast")
    shell.run("fast.autocast(fast.compile(net, backend=counting), 'cpu', torch.bfloat16);")
    before = dict(vars(shell["net"]))
    report = shell.bench("net(x)", FLAGS).report
    assert (report.baseline, report.variants[0].accuracy.passed) == ("eager", True)
    assert report.as_typed.median_s
    assert vars(shell["net"]) == before
    assert not shell.run("net(x).equal(net.forward(x))").value
    assert shell.run(report.variants[0].snippet + "\nnet(x).equal(net.forward(x))").value


def test_a_loop_at_a_lower_precision_still_learns(shell, bench):
    loop = """
        for _ in range(3):
            opt.zero_grad()
            loss = net(x).square().sum()
            loss.backward()
            opt.step()
            losses.append(loss.item())
    """
    shell.run("opt, losses = torch.optim.SGD(net.parameters(), 0.01), []")
    variant = bench(loop, "--precision bf16")
    assert textwrap.indent(textwrap.dedent(loop).strip(), "    ") in variant.step
    shell.run(f"{variant.snippet}\nlosses.clear()\n{variant.step}")
    assert shell["losses"][0] > shell["losses"][1] > shell["losses"][2]


@pytest.mark.skipif(sys.platform != "linux", reason="it forks only on Linux")
@pytest.mark.parametrize("backend", ["aborts", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_crash_in_the_first_call_is_a_failure_and_no_more(shell, backend):
    shell.run("""
        import ctypes
        def aborts(graph, inputs):
            return lambda *args: ctypes.CDLL(None).abort()
        def look_up(table, ids):
            return table[ids + 99 * torch.compiler.is_compiling()].sin()
        table, ids = torch.randn(16, 256), torch.randint(16, (4096,))
    """)
    threads = "--option cpp.dynamic_threads=True" if backend == "inductor" else ""
    variant = shell.bench(
        "look_up(table, ids)", f"--repeat 2 --backend {backend} {threads}"
    ).variant
    assert variant.status == "failed"
    assert "would end the process with signal 6" in variant.error


def test_the_code_for_a_model_in_a_closure_says_where_it_goes(shell):
    shell.run("""
        def make():
            net = nn.Linear(4, 4)
            return lambda x: net(x).sum().backward()
        step, x = make(), torch.randn(3, 4)
    """)
    snippet = shell.bench("step(x)", "--backend eager --repeat 2 --no-profile").variant.snippet
    assert "# These lines go in the function that defines net.\n" in snippet
    assert "compile(" in snippet.partition("defines net.")[2]
