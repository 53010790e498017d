"""Steps as people type them, with lines for the host among the rest, still become one graph."""

import runpy
import subprocess
import textwrap
from pathlib import Path

import pytest
import torch

from compile_magic.backends.config import Config

pytestmark = pytest.mark.slow
STEPS = 20
SET_UP = """
import collections, time, types
import numpy as np
torch.manual_seed(0), np.random.seed(0)
def network(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs)).to(device)
net, judge, criterion = network(5, 3), network(3, 1), nn.MSELoss()
opt, judge_opt = (torch.optim.Adam(own.parameters(), 0.01) for own in (net, judge))
log, turn, options = [], 0, types.SimpleNamespace(clips=True, heat=1.0, most=0.1)
data, goals = torch.randn(64, 5).to(device), torch.randn(64, 3).to(device)
weights, Batch = net.state_dict(), collections.namedtuple("Batch", "x y")
def accuracy(out, y):
    return (out.argmax(1) == y.argmax(1)).float().mean().item()
def penalty(out):
    return (out * options.heat).square().mean()
def blend(first, second, weight):
    return weight * first + (1 - weight) * second
def mixed_loss(out, y, lam):
    return blend(criterion(out, y), criterion(out, y.flip(0)), weight=lam)
def mixed_up(x):
    lam = np.random.beta(1, 1)
    return blend(x, x.flip(0), lam), lam
def get_batch():
    rows = torch.randint(64, (16,))
    return data[rows].to(device), goals[rows].to(device)
class Smoothed(nn.Module):
    def forward(self, out):
        self.mean = 0.9 * getattr(self, "mean", 0) + 0.1 * out.detach().mean(0)
        return out - self.mean
smoothed = Smoothed()
class Learner:
    def __init__(self):
        self.net, self.opt, self.steps, self.eps = net, opt, 0, 1.0
    def update(self, batch):
        x, y = batch
        y = y.to(device)
        loss = criterion(self.net(x), y)
        log.append(loss.item())
        self.opt.zero_grad()
        loss.backward()
        self.opt.step()
        self.steps += 1
        self.eps *= 0.9
        return self.steps
learner = Learner()
"""
BATCH = """
rows = np.random.default_rng(turn).permutation(64)[:16]
x, y, on_the_host, share = data[rows], goals[rows], goals[rows].cpu(), 1 / (turn + 2)
batch, named = Batch(x, y), {"x": x, "y": y, "files": [f"{turn}.png"]}
"""
FORWARD = "out = net(x)\nloss = criterion(out, y)\n"
UPDATE = "opt.zero_grad()\nloss.backward()\nopt.step()"
GRAPHED = {
    "a log": f"{FORWARD}# keep me\nlog.append((loss.item(), accuracy(out, y)))\n{UPDATE}",
    "a log of a loss that changes": f"{FORWARD}log.append(loss.item())\nloss = loss / 2\n{UPDATE}",
    "a copy": f"loss = criterion(net(x), on_the_host.to(device))\n{UPDATE}",
    "points that the host draws": (
        "loss = criterion(net(x), y)\nat = np.random.uniform(size=(4, 5))\n"
        "at = torch.tensor(at, dtype=torch.float32, device=device, requires_grad=True)\n"
        "(slope,) = torch.autograd.grad(net(at).sum(), at, create_graph=True)\n"
        f"loss = loss + slope.square().mean()\n{UPDATE}"
    ),
    "a branch": (
        f"{FORWARD}if not options.clips:\n    loss = loss * 2\nelse:\n"
        f"    loss = loss + (out - goals[rows]).clamp(max=1).mean()\n{UPDATE}"
    ),
    "a branch that is taken later": f"{FORWARD}if turn > 8:\n    loss = loss * 2\n{UPDATE}",
    "a coefficient": f"{FORWARD}loss = share * loss + (1 - share) * out.mean()\n{UPDATE}",
    "a coefficient that is drawn and passed on": (
        f"opt.zero_grad()\nx, lam = mixed_up(x)\nloss = mixed_loss(net(x), y, lam)\n{UPDATE}"
    ),
    "the next batch": f"{FORWARD}x, y = get_batch()\nlog.append(x.sum().item())\n{UPDATE}",
    "a setting that two lines read": (
        f"{FORWARD}log.append(loss.item() > options.most)\nopt.zero_grad()\nloss.backward()\n"
        "nn.utils.clip_grad_norm_(net.parameters(), options.most)\nopt.step()"
    ),
    "a running mean that is assigned anew": f"loss = criterion(smoothed(net(x)), y)\n{UPDATE}",
    "a batch object": f"loss = criterion(net(batch.x), batch.y)\n{UPDATE}",
    "a batch with text": f"loss = criterion(net(named['x']), named['y'])\n{UPDATE}",
    "a loop over time": (
        "for t in range(2):\n    outs.append(net(x.roll(t, 0)))\n"
        f"loss = criterion(torch.stack(outs).sum(0), y)\n{UPDATE}"
    ),
    "two networks": (
        "judge_opt.zero_grad()\nlabel = torch.ones(16, 1, device=device)\nsaid = judge(y)\n"
        "criterion(said, label).backward()\nlog.append(said.mean().item())\n"
        "said = judge(net(x).detach())\nlabel.fill_(0)\ncriterion(said, label).backward()\n"
        f"judge_opt.step()\nloss = judge(net(x)).mean()\n{UPDATE}"
    ),
    "a method": "log.append(learner.update((x, on_the_host)))",
}
FIXED = {
    "reads a weight": "log.append(loss.item() + net[0].bias.sum().item())",
    "reads a weight by another name": "log.append(loss.item() + weights['0.bias'].sum().item())",
    "reads what is then changed": "log.append(loss.item())\nloss /= 2",
    "reads the clock": "log.append(loss.item() + 0 * time.time())",
    "feeds the loss": "size = loss.item()\nloss = loss / size",
    "guards the update": "assert not loss.isnan()",
}

OWN_OPTIMIZER = """
class Signs(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        if "step" in group:
            group["step"] += 1
        for weight in group["params"]:
            weight.sub_(weight.grad.tanh(), alpha=group["lr"] / group.get("step", 1))
rates = types.SimpleNamespace()
"""


def life(shell, snippet, step, more=""):
    shell.run(f"{SET_UP}\n{more}\n{BATCH}\n{snippet}")
    for turn in range(STEPS):
        shell.run(f"turn = {turn}\n{BATCH}\nouts = []\n{step};")
    return shell["log"], [own.state_dict() for own in (shell["net"], shell["judge"])]


def assert_lives_alike(shell, variant, cell, more=""):
    want = life(shell, "", cell, more)
    got = life(shell, variant.snippet, variant.step or cell, more)
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("kind", GRAPHED)
def test_the_pasted_graph_is_replayed_and_leaves_the_same_log(shell, graph_wins, kind):
    shell.run(SET_UP + BATCH)
    compiled = kind in ("a log", "a log of a loss that changes", "a branch", "a method")
    report, trials = graph_wins(f"outs = []\n{GRAPHED[kind]}", compiled=compiled)
    best = report.variants[0]
    assert ("one CUDA graph" in best.label, best.accuracy.passed) == (True, True), trials
    assert ("opt.step()" in best.snippet, "loss compiled" in best.label) == (True, compiled), trials
    assert ("# keep me" in (best.step or "")) == (kind == "a log")
    assert_lives_alike(shell, best, GRAPHED[kind])
    assert shell["graphed_step"].call.replays >= STEPS / 2


@pytest.mark.parametrize(
    "more",
    [
        "opt = torch.optim.NAdam(net.parameters())\nrates = types.SimpleNamespace(step=int)",
        "rates = torch.optim.lr_scheduler.OneCycleLR(opt, 0.01, total_steps=99)",
        f"{OWN_OPTIMIZER}opt = Signs(net.parameters(), dict(lr=0.01, step=0))\nrates.step = int",
        f"{OWN_OPTIMIZER}opt = Signs(net.parameters(), dict(lr=0.01))\n"
        "rates = torch.optim.lr_scheduler.ExponentialLR(opt, 0.9)",
    ],
    ids=["state on the host", "a momentum that cycles", "a count of its own", "its own, scheduled"],
)
def test_an_optimizer_that_a_graph_cannot_follow_stays_outside(shell, graph_wins, more):
    shell.run(f"{SET_UP}{BATCH}{more}")
    best = graph_wins(cell := FORWARD + UPDATE)[0].variants[0]
    assert best.step.startswith("opt.zero_grad()\nloss = graphed_step(")
    want = life(shell, "", f"{cell}\nrates.step()", more)
    got = life(shell, best.snippet, f"{best.step}\nrates.step()", more)
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-4)
    assert shell["graphed_step"].call.replays >= STEPS / 2


@pytest.mark.usefixtures("_fresh_accelerate")
def test_a_step_of_accelerate_that_accumulates(shell, graph_wins):
    more = textwrap.dedent("""
        from accelerate import Accelerator
        accelerator = Accelerator(gradient_accumulation_steps=2, cpu=device == "cpu")
        net, opt = accelerator.prepare(net, opt)
    """)
    lines = f"{FORWARD}accelerator.backward(loss)\nopt.step()\nopt.zero_grad()"
    cell = f"with accelerator.accumulate(net):\n{textwrap.indent(lines, '    ')}"
    shell.run(SET_UP + BATCH + more)
    assert_lives_alike(shell, graph_wins(cell)[0].variants[0], cell, more)
    assert shell["graphed_step"].call.replays >= STEPS / 4


def test_a_drawn_number_that_cannot_be_a_tensor_is_named(shell, graph_wins):
    shell.run(SET_UP + BATCH)
    loss = "loss = nn.functional.huber_loss(out, y, delta=reach)"
    _, trials = graph_wins(f"reach = np.random.uniform(1, 2)\nout = net(x)\n{loss}\n{UPDATE}")
    assert "line 4 needs the host" in trials["one CUDA graph"].reason


@pytest.mark.parametrize("kind", FIXED)
def test_a_line_that_would_mean_something_else_stays_and_is_named(shell, graph_wins, kind):
    shell.run(SET_UP + BATCH)
    _, trials = graph_wins(f"{FORWARD}{FIXED[kind]}\n{UPDATE}")
    assert "line 4 needs the host in the middle" in trials["one CUDA graph"].reason


@pytest.mark.parametrize(
    "line",
    ["kept[0] = loss.detach() + kept[0]", "for extra in stream: loss = loss + extra"],
    ids=["a write that is not timed", "an iterator"],
)
def test_a_graph_takes_in_nothing_that_the_search_could_not_put_back(shell, graph_wins, line):
    shell.run(f"{SET_UP}{BATCH}kept, stream = torch.zeros(1, device=device), iter([1.0] * 3)")
    block = textwrap.indent(FORWARD + line, "    ")
    report, _ = graph_wins(f"with torch.enable_grad():\n{block}\n{UPDATE}")
    assert "graph" not in report.variants[0].label
    assert shell["kept"].item() in (0, shell["loss"].item())


@pytest.mark.parametrize(
    "lines",
    [
        "log.append(seen['out'].sum().item())\nloss = criterion(out, y)",
        "log.append(latest.sum().item())\nloss = criterion(out, y)",
        "cool(options)\nloss = criterion(out, y) * options.heat",
    ],
    ids=["a hook's dict", "a hook's global", "a function's argument"],
)
def test_what_a_call_changes_unseen_is_read_on_the_same_side_of_it(shell, device, search, lines):
    more = textwrap.dedent("""
        seen = {}
        def note(layer, inputs, out):
            global latest
            seen["out"] = latest = out
        def cool(options):
            options.heat *= 0.9
        net[0].register_forward_hook(note)
    """)
    shell.run(f"{SET_UP}{more}{BATCH}")
    start = Config(backend="eager", backend_name="eager").rewritten(loss=True)
    best = search(cell := f"out = net(x)\n{lines}\n{UPDATE}", start=start)[0].variants[0]
    assert "forward_and_loss" in best.step
    assert_lives_alike(shell, best, cell, more)


def test_a_line_that_would_need_a_new_graph_at_each_step_is_named(shell, graph_wins):
    shell.run(SET_UP + BATCH)
    _, trials = graph_wins(f"{FORWARD}options.heat *= 0.9\nloss = loss + penalty(out)\n{UPDATE}")
    assert "line 4 changes what that reads" in trials["one CUDA graph"].reason


def test_an_optimizer_whose_decay_is_scheduled_by_hand_stays_outside(shell, graph_wins):
    schedule = "for group in opt.param_groups:\n    group['weight_decay'] = share\n"
    shell.run(SET_UP + BATCH)
    best = graph_wins(cell := schedule + FORWARD + UPDATE)[0].variants[0]
    got = life(shell, best.snippet, schedule + best.step)
    assert shell["graphed_step"].call.replays >= STEPS / 2
    torch.testing.assert_close(got, life(shell, "", cell), rtol=1e-3, atol=1e-4)


NEVER_REPLAYED = {
    "a method changes the model": (
        "x, y in [batch] * 10",
        "cool(net)\n",
        "changes `<Sequential>.heat`",
    ),
    "many shapes": ("x, y in [(data[:n], goals[:n]) for n in range(2, 12)]", "", "Pad them"),
}


@pytest.mark.parametrize("is_in_a_function", [False, True], ids=["cell", "function"])
@pytest.mark.parametrize("kind", NEVER_REPLAYED)
def test_a_graph_that_its_loop_would_not_replay_does_not_win(
    shell, graph_wins, kind, is_in_a_function
):
    head, first, reason = NEVER_REPLAYED[kind]
    lines = textwrap.indent(f"{first}loss = criterion(net(x) * net.heat, y)\n{UPDATE}", "    ")
    loop = f"for {head}:\n{lines}"
    shell.run(f"{SET_UP}{BATCH}net.heat = 1.0\ndef cool(net):\n    net.heat *= 0.9")
    shell.run(f"def train():\n{textwrap.indent(loop, '    ')}")
    report, trials = graph_wins("train()" if is_in_a_function else loop)
    assert "graph" not in report.variants[0].label
    assert any(reason in trial.reason for trial in trials.values()), trials


@pytest.mark.parametrize(
    ("line", "is_graphed"),
    [("cool(net)", False), ("net.heat *= 0.9", False), ("net.heat = 0.5", True)],
)
def test_no_graph_wins_for_a_cell_that_anneals_its_model(shell, graph_wins, line, is_graphed):
    shell.run(f"{SET_UP}{BATCH}net.heat = 1.0\ndef cool(net):\n    net.heat *= 0.9")
    report, _ = graph_wins(f"{line}\nloss = criterion(net(x) * net.heat, y)\n{UPDATE}")
    assert ("graph" in report.variants[0].label) == is_graphed
    assert shell["net"].heat == (0.5 if is_graphed else 0.9)


@pytest.mark.parametrize("kind", ["a log", "a method"])
def test_a_script_is_patched(graph_wins, graphing, kind, tmp_path, monkeypatch):
    """Its loss is not compiled: Dynamo would keep the script as ``__main__`` for later tests."""
    monkeypatch.setattr("compile_magic.running.whole_run._why_not", lambda _: None)  # no winner
    monkeypatch.chdir(tmp_path)
    start = f"import torch\nfrom torch import nn\ndevice = {graphing!r}{SET_UP}"
    body = textwrap.indent(BATCH + GRAPHED[kind], "    ")
    Path("t.py").write_text(f"{start}for turn in range({STEPS}):{body}\n")
    want = runpy.run_path("t.py", run_name="__main__")
    graph_wins("t.py", "--patch f.diff")
    subprocess.run(["git", "apply", "f.diff"], check=True)
    got = runpy.run_path("t.py", run_name="__main__")
    torch.testing.assert_close(got["log"], want["log"], rtol=1e-3, atol=1e-4)
    assert got["graphed_step"].call.replays >= STEPS / 2
    assert Path("t.py").read_text().count("def update") == 1
