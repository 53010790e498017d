"""--sweep, through the magic and through bench()."""

import pytest
import torch

import compile_magic
from compile_magic.errors import SettingsError
from compile_magic.explain.sweep import Twins, dynamic_against_static, where_it_pays
from compile_magic.magics.flags import parse_line
from compile_magic.report.model import SweepPoint, SweepResult
from compile_magic.settings import Settings
from compile_magic.settings.flags import flags_of

QUICK = "--backend eager --repeat 2 --no-profile"


def test_the_value_overrides_the_cells_own_assignment(shell):
    seen = shell["seen"] = type("Seen", (), {"__module__": "_pytest"})()  # not put back
    seen.rows = []
    shell.run("def spy(graph, inputs):\n    seen.rows.append(inputs[0].shape[0])\n    return graph")
    cell = "batch, width = 3, 4\nx = torch.randn(batch, width)\ntorch.sin(x) + 1"
    report = shell.bench(cell, "--backend spy --repeat 2 --no-profile --sweep batch=2,5").report
    assert seen.rows == [2, 5]
    assert [point.value for point in report.sweep.points] == [2, 5]
    assert len({point.eager_median_s for point in report.sweep.points}) == 2
    assert [point.results[0].status for point in report.sweep.points] == ["ok", "ok"]
    assert (shell["batch"], shell["x"].shape) == (3, (3, 4))


@pytest.mark.slow
def test_the_notebook_is_left_as_after_one_plain_run(shell, tmp_path):
    shell["path"] = tmp_path / "log"
    setup = """
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        opt = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        data, log = torch.randn(16, 4), []
    """
    cell = """
        batch = 4
        data = data[:batch] + torch.randn(batch, 4)
        log.append(batch)
        print("set up")
        model(data).square().sum().backward()
        opt.step()
        path.write_text(str(batch));
    """

    def state():
        model, opt = shell["model"], shell["opt"]
        tensors = [*model.state_dict().values(), *(p.grad for p in model.parameters())]
        tensors += [s["momentum_buffer"] for s in opt.state.values()]
        tensors += [shell["data"], torch.get_rng_state()]
        return [tensor.tolist() for tensor in tensors], shell["log"], shell.names

    shell.run(setup)
    shell.run(cell)
    plain = state()
    shell.run(setup)
    ran = shell.bench(cell, f"{QUICK} --sweep batch=2,8")
    assert [point.error for point in ran.report.sweep.points] == [None, None]
    assert state() == plain
    assert ran.text.count("set up") == 1
    assert shell["path"].read_text() == "4"


def test_a_failing_point_loses_no_other_and_an_undefined_variable_stays_so(shell):
    report = shell.bench("torch.ones(n).view(2, -1).sin()", f"{QUICK} --sweep n=2,3").report
    assert report.sweep.points[0].results[0].status == "ok"
    assert "invalid" in report.sweep.points[1].error
    assert "1 point failed" in report.summary
    assert "n" not in shell.names


def test_an_interrupt_keeps_the_points_so_far(shell):
    cell = "n = 1\nif n == 3: raise KeyboardInterrupt\nx = torch.ones(n)\nx.sin()"
    report = shell.bench(cell, f"{QUICK} --sweep n=2,3,4").report
    assert [point.value for point in report.sweep.points] == [2]
    assert "interrupted" in report.summary
    assert shell["n"] == 1


@pytest.mark.parametrize("backend", ["eager", "inductor"])
@pytest.mark.slow
def test_dynamic_shapes_save_the_compiles_that_torch_itself_saves(shell, device, backend):
    cell = "x = torch.randn(n, 7, device=device)\ntorch.sin(x) + 1"
    flags = f"--backend {backend} --repeat 2 --no-profile --dynamic --sweep n=1,4,6"
    report = shell.bench(cell, flags).report
    compiles = [[result.compiles for result in point.results] for point in report.sweep.points]
    assert compiles == [[1, 1], [1, 1], [0, 1]]  # torch gives a size of 1 a graph of its own
    assert "dynamic shapes need 2 compiles against 3" in report.summary

    graphs = []
    own = torch.compile(lambda x: x.sin(), backend=lambda g, _: graphs.append(1) or g, dynamic=True)
    for n in (1, 4, 6):
        own(torch.randn(n, 7))
    assert len(graphs) == 2
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--sweep bach=1,2", "Did you mean 'batch'?"),
        ("--sweep batch", "such as batch=1,8,64"),
        ("--sweep batch=1,x=2", "one variable"),
        ("--sweep batch=1 --tune", "not both"),
        ("--sweep batch=1 --keep fast", "without --sweep"),
        ("--sweep batch=" + ",".join(map(str, range(33))), "at most 32"),
    ],
)
def test_a_bad_sweep_is_refused_before_the_cell_runs(shell, flags, words):
    assert words in shell.refusal("batch = 2\ntorch.ones(batch).sin()", flags)
    assert "batch" not in shell.names


def test_a_second_sweep_replaces_the_first_with_a_warning():
    with pytest.warns(UserWarning, match="Only the last --sweep counts"):
        line = parse_line("--sweep a=1,2 --sweep b=3,4", flags_of(Settings), {}, takes_code=True)
    assert line.values == {"sweep": "b=3,4"}


def test_a_sweep_does_not_use_up_an_iterator(shell):
    shell.run("items = iter([torch.ones(4)] * 2)")
    assert "'items'" in shell.refusal("next(items)[:n].sin()", "--sweep n=1,2")
    assert len(list(shell["items"])) == 2


@pytest.mark.parametrize(
    ("typed", "values"),
    [
        ("n=1, 8,8,", (1, 8)),
        ("n=[1, 8]", (1, 8)),
        ("n=(1,2),(3,4)", ((1, 2), (3, 4))),
        ("n=relu,gelu", ("relu", "gelu")),
        ({"n": range(2)}, (0, 1)),
    ],
)
def test_values_read_as_typed(typed, values):
    assert Settings.parse({"sweep": typed}).sweep.values == values


def test_bench_sweeps_a_function_that_makes_the_inputs():
    model, quick = torch.nn.Linear(4, 4), {"backend": "eager", "repeat": 2, "profile": False}
    before = torch.get_rng_state()
    report = compile_magic.bench(model, lambda n: torch.randn(n, 4), sweep={"n": [2, 3]}, **quick)
    outputs = report.variants[0].accuracy.outputs
    assert (len(report.sweep.points), outputs[0].shape) == (2, [3, 4])
    assert torch.equal(torch.get_rng_state(), before)
    with pytest.raises(SettingsError, match="args is a function"):
        compile_magic.bench(model, torch.ones(4), sweep={"n": [2]})


def _point(value, verdict):
    return SweepPoint(value=value, results=[SweepResult(label="a", status="ok", verdict=verdict)])


@pytest.mark.parametrize(
    ("verdicts", "words"),
    [
        ({64: "faster", 1: "slower", 8: "faster"}, "Compiling pays from n=8"),
        ({1: "faster", 8: "no_difference"}, "Compiling pays up to n=1"),
        ({1: "inconclusive", 8: "faster"}, "Compiling pays from n=8 (too noisy to tell at n=1)"),
        ({1: "slower", 8: "faster", 64: None}, "Compiling pays at n=8"),
        ({"a": "slower", "b": "faster"}, "Compiling pays at n=b"),
        ({1: "faster"}, "Compiling pays at every n measured"),
        ({1: "no_difference"}, "No gain was shown at any n measured"),
    ],
)
def test_where_compiling_pays(verdicts, words):
    assert where_it_pays("n", [_point(*pair) for pair in verdicts.items()]) == words


def test_the_speed_given_up_is_a_geometric_mean():
    def point(dynamic, static, compiles):
        results = [
            SweepResult(label="a, dynamic", status="ok", speedup=dynamic, compiles=compiles),
            SweepResult(label="a, static", status="ok", speedup=static, compiles=1),
        ]
        return SweepPoint(value=1, results=results)

    (text,) = dynamic_against_static(
        [point(1, 4, 1), point(3, 3, 0)], [Twins("a", "a, dynamic", "a, static")]
    )
    assert text == "dynamic shapes need 1 compile against 2, and run at 0.50× the static speed"
