"""The tuner makes a step one CUDA graph. On a CPU a recording of its ops stands in for that."""

import re

import pytest
import torch

from compile_magic.backends.config import Config
from compile_magic.measure import timing
from compile_magic.measure.timing import Clock
from compile_magic.tune import moves

pytestmark = pytest.mark.slow
SET_UP = """
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(7, 16), nn.Tanh(), nn.Linear(16, 3)).to(device)
    opt = torch.optim.Adam(net.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.ExponentialLR(opt, 0.95)
    seen, done, bonus, log = torch.randn(32, 7).to(device), torch.randn(32, 3).to(device), 0.5, []
"""
LOSS = """policy = torch.distributions.Normal(net(seen), 1.0)
loss = bonus * policy.mean.square().mean() - policy.log_prob(done).mean()
"""
UPDATE = """opt.zero_grad()
loss.backward()
nn.utils.clip_grad_norm_(net.parameters(), 0.5)
opt.step()
"""


@pytest.fixture
def tuned(shell, graph_wins):
    shell.run(SET_UP)
    return graph_wins


def spoil(targets, sources):
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source + 1)


def life(shell, snippet, step):
    """New batches, a short one, an annealed coefficient, an evaluation and a reload."""
    shell.run(SET_UP)
    shell.run(f"{snippet}\nimport copy\nsaved = copy.deepcopy(net.state_dict())")
    for turn in range(40):
        rows = 10 if turn % 20 == 19 else 32
        torch.manual_seed(turn)
        shell["seen"], shell["done"] = (torch.randn(rows, n).to(shell["device"]) for n in (7, 3))
        shell["bonus"] = 0.5 - turn // 15 / 10
        shell.run(f"{step}\nlog.append(loss.item())")
        if turn == 12:
            shell.run("with torch.no_grad(): net.eval()(seen[:1]); net.train()")
            shell.run("net.load_state_dict(saved)")
    return shell["log"]


@pytest.mark.parametrize("compiled", [False, True])
def test_the_update_is_one_graph_and_the_rest_stays_on_the_host(shell, tuned, compiled):
    cell = f"{LOSS}{UPDATE}schedule.step()"
    start = Config() if compiled else None
    report, _ = tuned(cell, compiled=compiled, start=start)
    best = report.variants[0]
    assert "one CUDA graph" in best.label, report.tuning.trials
    assert (best.status, best.accuracy.passed, best.training) == ("ok", True, None)
    assert ("loss compiled" in best.label) == compiled
    assert re.fullmatch(r"loss = graphed_step\(.*\)\nschedule.step\(\)", best.step)
    losses = life(shell, "", cell)
    assert life(shell, best.snippet, best.step) == pytest.approx(losses, rel=1e-4)
    assert shell["graphed_step"].call.replays > 15


@pytest.mark.parametrize("compiled", [False, True])
def test_loops_over_the_weights_are_graphed_too(shell, tuned, compiled):
    cell = (
        f"net.zero_grad()\n{LOSS}loss = loss + sum(w.square().sum() for w in net.parameters())\n"
        "loss.backward()\nfor w in net.parameters():\n    w.data.add_(w.grad, alpha=-0.01)"
    )
    report, trials = tuned(
        f"{cell}\nfor w in net.parameters():\n    print(w.shape)", compiled=compiled
    )
    best = report.variants[0]
    assert ("one CUDA graph" in best.label, best.accuracy.passed) == (True, True), trials
    assert "for w in net.parameters():" in best.snippet
    losses = life(shell, "", cell)
    assert life(shell, best.snippet, best.step) == pytest.approx(losses, rel=1e-4)
    assert shell["graphed_step"].call.replays > 15


def test_a_function_of_the_users_is_graphed_whole(shell, tuned):
    body = "".join(f"    {line}\n" for line in (LOSS + UPDATE).splitlines())
    shell.run(f"def update(seen, done):\n{body}    return loss")
    report, _ = tuned("loss = update(seen, done)")
    assert report.variants[0].step == "loss = graphed_step(update, seen, done)"


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("ending", ["return loss", "schedule.step()\nreturn loss.item()"])
def test_a_function_of_the_users_keeps_its_lines_for_the_host(shell, tuned, ending, compiled):
    body = "".join(f"    {line}\n" for line in (LOSS + UPDATE + ending).splitlines())
    shell.run(function := f"def update(seen, done):\n{body}")
    report, trials = tuned("loss = update(seen, done)", compiled=compiled)
    best = report.variants[0]
    assert ("one CUDA graph" in best.label, best.accuracy.passed) == (True, True), trials
    assert ("loss compiled" in best.label) == compiled, trials
    assert (best.step is None) == ("item" in ending)
    step = "{}\nloss = torch.as_tensor(loss)"
    losses = life(shell, function, step.format("loss = update(seen, done)"))
    pasted = step.format(best.step or "loss = update(seen, done)")
    assert life(shell, f"{function}\n{best.snippet}", pasted) == pytest.approx(losses, rel=1e-4)
    assert shell["graphed_step"].call.replays > 15


def test_a_wait_inside_is_named(shell, tuned):
    body = "".join(f"    {line}\n" for line in (LOSS + UPDATE).splitlines())
    shell.run("def scaled(loss):\n    return loss / loss.item()")
    body = body.replace("loss.backward", "scaled(loss).backward")
    shell.run(f"def update(seen, done):\n{body}    return loss")
    _, trials = tuned("loss = update(seen, done)")
    trial = trials["uncompiled, one CUDA graph"]
    assert trial.outcome == "rejected"
    assert re.match(r"It is no graph: .*(line |\.py:)\d+", trial.reason)


def test_a_replay_that_does_something_else_is_rejected(tuned, monkeypatch):
    monkeypatch.setattr("compile_magic.fast.replaying._copy_all", spoil)
    _, trials = tuned(LOSS + UPDATE)
    assert "In a replay its result differs" in trials["uncompiled, one CUDA graph"].reason


def test_a_step_that_would_need_a_graph_for_each_call_is_rejected(shell, tuned):
    body = "".join(f"    {line}\n" for line in (LOSS + UPDATE).splitlines())
    shell.run("group = opt.param_groups[0]")  # by this name, the schedule is not seen beforehand
    shell.run(f"def update(seen):\n{body}    group['eps'] *= 0.9")
    _, trials = tuned("update(seen)")
    assert "another graph, since" in trials["uncompiled, one CUDA graph"].reason


def test_one_pass_of_a_loop_is_the_graph(shell, tuned):
    shell.run("batches = [(seen + n, done) for n in range(3)]")
    report, _ = tuned(
        "for x, y in batches:\n"
        "    x = x.to(device)\n"
        "    opt.zero_grad()  # or they add up\n"
        "    with torch.autocast(device, dtype=torch.bfloat16):\n"
        "        out = net(x)\n"
        "        loss = nn.functional.mse_loss(out, y)\n"
        "    loss.backward()\n"
        "    opt.step()\n"
        "    log.append(loss.item())"
    )
    assert "    # or they add up\n    opt.zero_grad()\n" in report.variants[0].snippet
    assert report.variants[0].step == (
        "for x, y in batches:\n"
        "    x = x.to(device)\n"
        "    loss = graphed_step(opt, device, net, x, y)\n"
        "    log.append(loss.item())"
    )


def test_inference_gets_a_graph_with_no_compile_and_the_check_sees_its_replays(tuned, monkeypatch):
    cell = "with torch.no_grad():\n    out = net(seen)"
    best = tuned(cell)[0].variants[0]
    assert (best.label, best.accuracy.passed) == ("uncompiled, CUDA graphs", True)
    assert best.snippet.endswith("fast.graphed(net)")
    monkeypatch.setattr("compile_magic.fast.replaying._copy_all", spoil)
    assert "Wrong answer" in tuned(cell, "--cold")[1][best.label].reason


def test_compiled_blocks_inside_a_graph_are_checked_and_replayed(shell, graphing, search):
    shell.run("""
        class Block(nn.Linear):
            def forward(self, x):
                return super().forward(x).sin()
        net = nn.Sequential(*(Block(8, 8) for _ in range(4))).eval().to(device)
        x = torch.randn(4, 8, device=device)
    """)
    start = moves.GRAPH_ALONE.apply(moves.BLOCKS.apply(Config()))
    report, trials = search("with torch.no_grad():\n    out = net(x)", start=start)
    best = report.variants[0]
    assert (best.status, best.accuracy.passed) == ("ok", True)
    assert all(trial.outcome != "rejected" for trial in trials.values()), trials
    shell.run(f"{best.snippet}\nwith torch.no_grad():\n    got = [net(x) for _ in range(8)]")
    torch.testing.assert_close(shell["got"][-1], shell["out"])
    assert shell["net"]._compiled_call_impl.call.replays


@pytest.mark.gpu
def test_the_fused_update_in_a_graph_is_on_the_optimizers_line(shell, search):
    shell["device"] = "cuda"
    shell.run(SET_UP)
    start = moves.WHOLE_GRAPH.apply(Config())
    best = search(LOSS + UPDATE, "--profile", start=start)[0].variants[0]
    (fused,) = (kernel for kernel in best.kernels if "fused_adam" in kernel.name)
    assert (fused.phase, [origin.code for origin in fused.origins]) == ("optimizer", ["opt.step()"])


def test_a_short_graph_is_timed_over_steps_in_a_row_which_leave_no_trace(shell, tuned, monkeypatch):
    calls, usual = [], Clock.sample
    monkeypatch.setattr(Clock, "sample", lambda *given: calls.extend(given[2:]) or usual(*given))
    monkeypatch.setattr(timing, "_SAMPLE_S", 1.0)  # so that the step is short on any machine
    tuned(LOSS + UPDATE)
    assert 1 < max(calls) <= 16
    assert {int(state["step"]) for state in shell["opt"].state.values()} == {1}


def test_texts_of_many_lengths_share_a_few_graphs(shell, tuned):
    pytest.importorskip("transformers")
    shell.run("""
        from tests.fast.test_padding import encoder
        model = encoder().to(device)
        texts = [torch.randint(1, 20, (1, n), device=device) for n in (3, 9, 17, 30, 33, 40)]
    """)
    report, _ = tuned("with torch.no_grad():\n    out = [model(t).pooler_output for t in texts]")
    best = report.variants[0]
    assert (best.label, best.accuracy.passed) == ("uncompiled, CUDA graphs, buckets", True)


def test_a_function_that_serves_texts_of_many_lengths_gets_graphs_only_with_buckets(shell, tuned):
    pytest.importorskip("transformers")
    shell.run("""
        from tests.fast.test_padding import encoder
        model = encoder().to(device)
        texts = [torch.randint(1, 20, (1, n), device=device) for n in (3, 9, 17, 30, 33, 40) * 2]
        @torch.no_grad()
        def serve(texts):
            for text in texts:
                vector = model(text).pooler_output
    """)
    report, trials = tuned("serve(texts)")
    assert "fast.buckets(model, longest=40)" in report.variants[0].snippet
    assert "only with buckets" in trials["CUDA graphs around the model"].reason


@pytest.mark.parametrize("in_a_row", [2, 16])
def test_every_step_that_is_timed_in_a_row_is_a_replay(shell, tuned, monkeypatch, in_a_row):
    """A later step finds gradients where the first found none, and so has a graph of its own."""

    def noting(runners, *arguments, **options):
        graphs = [graph for runner in runners for graph in getattr(runner, "graphed", ())]
        before = [graph.replays for graph in graphs]
        samples = usual(runners, *arguments, **options)
        for graph, replays, own in zip(graphs, before, samples[1:], strict=False):
            shares.append((graph.replays - replays) / (own.calls * len(own.times_s)))
        return samples

    usual, shares = timing.interleave, []
    monkeypatch.setattr(timing, "interleave", noting)
    monkeypatch.setattr(timing.Clock, "prime", lambda *_: None)
    monkeypatch.setattr(timing, "_SAMPLE_S", 1.0)
    monkeypatch.setattr("compile_magic.benchmark.experiment._MOST_IN_A_ROW", in_a_row)
    tuned(LOSS + UPDATE)
    assert set(shares) == {1}
