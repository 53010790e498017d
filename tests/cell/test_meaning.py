"""What a cell means: what is compiled, which lines are timed, and that the snippet compiles it."""

import textwrap

import pytest

from tests.state.twin import bench_like_a_plain_run
from tests.training.models import EAGER

SETUP = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x, scale=1):
        return self.layer(x).relu() * scale

    def encode(self, x):
        return self.forward(x).mean(0)

model, enc, dec = Net(), Net(), nn.Sequential(nn.Linear(4, 4), nn.Tanh())
x, y = torch.randn(3, 4), torch.randn(3, 4)
inputs, batches = {"x": x, "scale": 2}, [x, y]
criterion, opt = nn.MSELoss(), torch.optim.SGD(model.parameters(), lr=0.1)

def fn(x, y):
    return (x * y).sum(0)

def train_step(x, y):
    criterion(model(x), y).backward()

graphs_run = []
def counting(graph, example):
    def run(*args):
        graphs_run.append(None)
        return graph(*args)
    return run
"""
COUNTING = EAGER.replace("eager", "counting")

# The cell, what is compiled, and the lines that are timed. The magic is line 1.
TABLE = [
    ("model(x)", ["model"], [2]),
    ("with torch.no_grad():\n    out = model(**inputs)\nprint(out.shape)", ["model"], [3]),
    ("fn(x, y)", ["fn"], [2]),
    ("train_step(x, y)", ["model"], [2]),
    ("model(x).softmax(-1)", ["model"], [2]),
    ("dec(enc(x))", ["dec", "enc"], [2]),
    ("for batch in batches:\n    model(batch)", ["model"], [2, 3]),
    ("model(x).sum().backward()", ["model"], [2]),
    (
        "opt.zero_grad()\nloss = criterion(model(x), y)\nloss.backward()\nopt.step()\nloss.item()",
        ["model"],
        [2, 3, 4, 5],
    ),
    ("model.encode(x)", ["model"], [2]),
    ("model.forward(x)", ["model.forward"], [2]),
    ("dec.forward(x)", ["dec.forward"], [2]),
]


@pytest.mark.parametrize(("cell", "compiled", "lines"), TABLE, ids=[row[0] for row in TABLE])
@pytest.mark.slow
def test_what_is_compiled_and_timed_and_pasted(shell, cell, compiled, lines):
    shell.run(SETUP)
    ran = shell.bench(cell, COUNTING)
    step = ran.report.step
    assert (sorted(step.compiled), [line.line for line in step.lines]) == (compiled, lines)
    assert (ran.variant.status, ran.variant.accuracy.passed) == ("ok", True)

    shell.run(ran.variant.snippet + "\ngraphs_run.clear()")
    shell.run(cell)
    assert len(shell["graphs_run"]) == len(compiled) * (2 if "batches" in cell else 1)


def test_an_expression_and_its_snippet(shell):
    shell.run(SETUP)
    ran = shell.bench("torch.sin(x) + torch.sin(y)", COUNTING)
    assert ran.report.step.compiled == ["torch.sin(x) + torch.sin(y)"]
    shell.run("graphs_run.clear()")
    assert shell.run(f"{ran.variant.snippet}\n{ran.variant.step}").value.equal(ran.value)
    assert len(shell["graphs_run"]) == 1


def test_a_cell_that_only_defines_a_model_and_its_input(shell):
    ran = bench_like_a_plain_run(shell, "", "net = nn.LazyLinear(2)\nv = torch.randn(3, 4)", EAGER)
    assert (ran.report.step.code, ran.variant.status) == ("net(v)", "ok")


def test_two_inputs_are_listed_and_can_be_named(shell):
    cell = "net = nn.Linear(4, 2)\na, b = torch.randn(3, 4), torch.randn(5, 4)"
    message = shell.refusal(cell)
    assert "Inputs: a, b" in message
    assert "--module net --inputs a" in message
    ran = shell.bench(cell, EAGER + " --module net --inputs b")
    assert ran.variant.accuracy.outputs[0].shape == [5, 2]


@pytest.mark.parametrize(
    "compiling",
    [
        "model = torch.compile(model, backend=counting)",
        "model = torch.compile(torch.compile(model, backend=counting), backend=counting)",
        "model.compile(backend=counting)",
        "model.forward = torch.compile(model.forward, backend=counting)",
        "model.layer = torch.compile(model.layer, backend=counting)",
    ],
)
def test_a_compiled_model_is_timed_eager_and_as_typed(shell, compiling):
    shell.run(SETUP + compiling + "\nmodel(x)\ngraphs_run.clear()")
    ran = shell.bench("model(x)", EAGER)
    assert (ran.variant.status, ran.variant.backend) == ("ok", "eager")
    assert ran.report.eager.median_s
    assert ran.report.as_typed.accuracy.passed


@pytest.mark.slow
@pytest.mark.parametrize(
    "cell",
    [
        "model(next(it))",
        "model(make())",
        "model(**{'x': make()})",
        "model(x=make()).sum().backward()",
        "batch = next(it)\nmodel(batch)",
        "for _ in range(1):\n    batch = make()\n    model(batch)",
        "[model(batch) for batch in itertools.islice(it, 1)]",
        "criterion(model(x), make()).backward()",
        "out = model(x)\ncriterion(out, make()).backward()",
        "model(x) + make()",
        "fn(make(), y)",
    ],
)
def test_arguments_are_evaluated_once(shell, cell):
    shell.run(SETUP)
    # A file is state that no guard could put back, so it counts every evaluation.
    shell.run("""
        import io, itertools
        log = io.StringIO()
        def make():
            log.write("made")
            return torch.randn(3, 4)
        it = iter(make, None)
    """)
    assert shell.bench(cell, EAGER).variant.status == "ok"
    assert shell["log"].getvalue() == "made"


# Cells as people type them, and what is compiled.
NATURAL = [
    (
        "import time\nstart = time.time()\nout = model(x)\nprint(start > time.time())\ndel start",
        "model",
    ),
    ("model.eval()\nwith torch.inference_mode():\n    p = model(x).argmax(1).tolist()\np", "model"),
    ("h = enc(x)\nh = h + y\nh[0] = 0\nout = dec(h)\nassert out.shape == (3, 4)", "dec enc"),
    ("outs = []\nfor b in batches:\n    outs.append(model(b).detach())\ntorch.cat(outs)", "model"),
    ("torch.stack([model(b) for b in batches if len(b)])", "model"),
    ("sum(model(b).sum() for b in batches)", "model"),
    ("for layer in dec:\n    x = layer(x)", "dec.0 dec.1"),
    ("(model(x).sum() + sum(p.norm() for p in model.parameters())).backward()", "model"),
    ("h = x\nfor _ in range(3):\n    h = model(h)", "model"),
    ("h = x\nfor layer in [enc, dec]:\n    h = layer(h)", "dec enc"),
    ("n = 0\nwhile n < 2:\n    model(x)\n    n += 1", "model"),
    ("for i, b in enumerate(batches * 9):\n    if i == 2:\n        break\n    model(b)", "model"),
    ("try:\n    out = model(x)\nexcept RuntimeError:\n    out = None", "model"),
    ("if (out := model(x)).sum() > 0:\n    print('positive')", "model"),
    ("assert model(x).shape == (3, 4)", "model"),
    ("results = {}\nresults['a'] = model(x)", "model"),
    ("a, b, c = model(x)", "model"),
    ("out: torch.Tensor = model(x)", "model"),
    ("total = 0\ntotal += model(x).sum().item()", "model"),
    ("nn.Linear(4, 2)(x)", "nn.Linear(4, 2)"),
    ("model.eval()(x)", "model.eval()"),
    ("models = {'a': model}\nmodels['a'](x)", "models['a']"),
    ("@torch.no_grad()\ndef predict(v):\n    return model(v).argmax(1)\npredict(x)", "predict"),
    ("f = lambda v: v.sin() * 2\nf(x)", "f"),
    ("x @ y.T", "x @ y.T"),
    ("z = torch.sin(torch.ones(9)) + 1", "torch.sin(torch.ones(9)) + 1"),
    ("nn.functional.softmax(x, dim=-1)", "nn.functional.softmax(x, dim=-1)"),
    ("w = torch.randn(4, requires_grad=True)\n(x * w).sum().backward()", "(x * w).sum()"),
    ("z = x.requires_grad_()\nmodel(z)[0, 1].backward()\nz.grad.abs()", "model"),
    ("torch.func.vmap(model)(x)", "torch.func.vmap(model)"),
    (
        """
        for epoch in range(2):
            model.train()
            for b in batches:
                opt.zero_grad()
                criterion(model(b), y).backward()
                opt.step()
            model.eval()
            with torch.no_grad():
                print(epoch, model(x).sum().item())
        """,
        "model",
    ),
    (
        """
        other = torch.optim.Adam(enc.parameters())
        fake = enc(x)
        model(fake.detach()).mean().backward()
        opt.step()
        other.zero_grad()
        (-model(fake).mean()).backward()
        other.step()
        """,
        "enc model",
    ),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cell", "compiled"), NATURAL, ids=[row[0].strip()[:50] for row in NATURAL]
)
def test_a_natural_cell(shell, cell, compiled):
    ran = bench_like_a_plain_run(shell, SETUP, textwrap.dedent(cell), EAGER)
    assert " ".join(sorted(ran.report.step.compiled)) == compiled
    assert (ran.variant.status, ran.variant.accuracy.passed) == ("ok", True)
    compile(ran.variant.snippet, "snippet", "exec")


def test_a_layer_list_in_a_comprehension_keeps_each_layer(shell):
    shell.run(SETUP)
    ran = shell.bench("[part(x) for part in (enc, dec)]", EAGER)
    assert sorted(ran.report.step.compiled) == ["dec", "enc"]


def test_a_file_that_the_loop_writes_is_written_once(shell, tmp_path):
    shell.run(SETUP + f"path = {str(tmp_path / 'log')!r}")
    cell = """
        for batch in batches:
            with open(path, "w") as log, torch.no_grad():
                out = model(batch)
                log.write("done")
    """
    assert shell.bench(cell, EAGER).variant.status == "ok"
    assert (tmp_path / "log").read_text() == "done"


def test_a_loop_keeps_no_activations_alive(shell):
    shell.run(SETUP + "import weakref\nseen = []")
    cell = """
        with torch.no_grad():
            for batch in batches * 4:
                h = enc(batch)
                seen.append(weakref.ref(h))
                dec(h)
        alive = sum(reference() is not None for reference in seen)
    """
    assert shell.bench(cell, EAGER).variant.status == "ok"
    assert shell["alive"] == 2  # the first, and the latest


def test_two_unrelated_models_are_refused_and_one_can_be_named(shell):
    shell.run(SETUP)
    cell = "a = enc(x)\nb = dec(x)"
    assert "--module dec" in shell.refusal(cell)
    assert shell.bench(cell, EAGER + " --module enc").report.step.compiled == ["enc"]


def test_a_part_of_the_model_can_be_named(shell):
    shell.run(SETUP)
    ran = shell.bench("model(x)", COUNTING + " --module model.layer")
    assert (ran.report.step.compiled, ran.variant.status) == (["model.layer"], "ok")
    shell.run(ran.variant.snippet + "\ngraphs_run.clear()\nmodel(x)")
    assert len(shell["graphs_run"]) == 1


def test_the_call_keeps_its_context(shell):
    shell.run(SETUP)
    ran = shell.bench("with torch.no_grad(), torch.autocast('cpu'):\n    model(x)", EAGER)
    assert ran.variant.accuracy.outputs[0].dtype == "bfloat16"
    assert "Gradients are on" not in ran.notes


@pytest.mark.parametrize(
    ("setup", "cell"),
    [
        ("it = iter(batches)\ndef step(): return model(next(it))", "step()"),
        (
            "it = (b for b in batches); held = {'it': it}\n"
            "def step(): model(next(held['it'])).sum().backward()",
            "step()",
        ),
        ("it = iter(batches)\nstep = (lambda own: lambda: model(next(own)))(it)", "step()"),
        ("it = iter(batches)\ndef step(source): return model(next(source))", "step(it)"),
    ],
)
def test_a_step_that_reads_an_iterator_gets_the_same_item_again(shell, setup, cell):
    shell.run(SETUP + setup)
    ran = shell.bench(cell, EAGER)
    assert ran.variant.accuracy.passed, ran.variant
    assert "gives the items that it gave" in ran.notes
    assert "put back" not in ran.notes
    assert next(shell["it"]) is shell["y"]


def test_without_a_plain_run_such_a_step_is_refused_with_its_data_intact(shell):
    shell.run(SETUP + "import compile_magic\nit = iter(batches)\nstep = lambda: model(next(it))")
    assert "next(it)" in str(shell.attempt("compile_magic.bench(step)").error)
    assert next(shell["it"]) is shell["x"]
