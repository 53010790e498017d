"""A cell that calls a function with a loop: the step is one pass, and the run goes on untouched."""

import sys

import pytest
import torch

from compile_magic.loop import watched

FLAGS = "--backend eager --repeat 2 --no-profile"
SETUP = """
    import copy, time
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()).to(device)
    opt = torch.optim.Adam(model.parameters())
    data = torch.randn(42, 4)
    loader = torch.utils.data.DataLoader(data, batch_size=4, shuffle=True)
    def train(net, optimizer, batches, epochs=1):
        losses = []
        for epoch in range(epochs):
            for x in batches:
                x = x.to(device)
                optimizer.zero_grad()
                loss = net(x).square().mean()
                loss.backward()
                optimizer.step()
                losses.append(loss.item())
            net.eval()
            with torch.no_grad():
                net(data.to(device))
            net.train()
        return losses
"""


@pytest.fixture
def soon_known(monkeypatch):
    monkeypatch.setattr(watched, "_ENOUGH", ((4, 0.0),))


def codes(report):
    return [line.code for line in report.step.lines]


@pytest.mark.parametrize("is_paused", [False, True])
def test_training_ends_as_a_plain_run_does(shell, device, request, is_paused):
    if is_paused:
        request.getfixturevalue("soon_known")
    shell.run(SETUP + "    twin, its_opt = copy.deepcopy((model, opt))")
    want = shell.run("torch.manual_seed(1); train(twin, its_opt, loader, 2)").value
    hooks = nn_hooks()
    ran = shell.bench("torch.manual_seed(1)\ntrain(model, opt, loader, 2)", FLAGS)
    assert ran.value == want
    torch.testing.assert_close(
        shell["model"].state_dict(), shell["twin"].state_dict(), rtol=0, atol=0
    )
    assert nn_hooks() == hooks
    report, loop = ran.report, ran.report.loop
    assert (codes(report)[0], codes(report)[-1]) == ("optimizer.zero_grad()", "optimizer.step()")
    assert ran.variant.accuracy.passed
    assert "fast.compile(model," in ran.variant.snippet
    assert sum(part.seconds for part in loop.parts) == pytest.approx(loop.seconds)
    kinds = {part.kind: part.origin.code for part in reversed(loop.parts)}
    assert (kinds["data"], kinds["copy"]) == ("for x in batches:", "x = x.to(device)")
    assert kinds.get("wait") == (None if device == "cpu" else "losses.append(loss.item())")
    assert loop.recompiles == ["last_batch", "evaluation"]
    assert report.summary.startswith(f"Loop {loop.speedup:.2f}×, step ")


def nn_hooks():
    loader = torch.utils.data.DataLoader
    return torch.nn.Module.__call__.__code__, loader.__iter__, sys.gettrace(), sys.getprofile()


def test_the_report_comes_first_and_stop_ends_an_endless_loop(shell, soon_known):
    shell.run("""
        model, passes, ended = nn.Linear(4, 4), [], []
        opt = torch.optim.SGD(model.parameters(), 0.1)
        def forever():
            try:
                while True:
                    opt.zero_grad(); model(torch.ones(4)).sum().backward(); opt.step()
                    passes.append(1)
            finally:
                ended.append(len(passes))
    """)
    assert shell.bench("forever()", f"{FLAGS} --stop").variant.accuracy.passed
    assert shell["ended"] == [len(shell["passes"])] < [20]


def test_a_slow_loader_is_named_first_and_tried_with_workers(shell):
    shell["device"] = "cpu"
    shell.run(
        SETUP
        + """\
    class Slow(torch.utils.data.Dataset):
        def __len__(self): return 40
        def __getitem__(self, index): time.sleep(0.005); return torch.randn(4)
    loader = torch.utils.data.DataLoader(Slow(), batch_size=4)
    """
    )
    report = shell.bench("train(model, opt, loader)", FLAGS).report
    first = report.findings[0]
    assert (first.origin.code, "num_workers=" in first.suggestion) == ("for x in batches:", True)
    assert "random draws" in first.suggestion
    assert report.loop.parts[0].seconds > 0.02
    assert 0.7 < report.loop.speedup < 1.3


@pytest.mark.slow
def test_our_own_loader_leaves_the_generators_alone():
    from compile_magic.loop.loaders import trials_of

    loader = torch.utils.data.DataLoader(torch.randn(40, 4), batch_size=4, shuffle=True)
    before = torch.get_rng_state()
    (trial,) = trials_of(loader, 1.0, on_accelerator=False)
    assert (trial.num_workers, trial.batch_s < 1.0) == (2, True)
    assert torch.equal(before, torch.get_rng_state())


def test_a_typed_loop_is_timed_whole_and_gains_the_account(shell):
    shell.run(
        "import time\nmodel = nn.Linear(4, 4)\nopt = torch.optim.SGD(model.parameters(), 0.1)"
    )
    shell.run("def batches():\n    for _ in range(6): time.sleep(0.03); yield torch.ones(4)")
    cell = "for x in batches():\n    opt.zero_grad()\n    model(x).sum().backward()\n    opt.step()"
    report = shell.bench(cell, FLAGS).report
    assert codes(report)[0] == "for x in batches():"
    assert (report.loop.parts[0].kind, report.loop.parts[0].seconds > 0.029) == ("data", True)


@pytest.mark.parametrize("epochs", ["", "for epoch in range(2):\n  "])
def test_a_typed_loop_that_was_held_up_gains_no_more_than_its_repeats_did(shell, epochs):
    shell.run("""
        import time
        model = nn.Linear(4, 4)
        opt = torch.optim.SGD(model.parameters(), 0.1)
        def loss_of(y):
            time.sleep(min(max(busy_until - time.monotonic(), 0), 0.1))
            return y.sum()
        def slow(graph, inputs):
            return lambda *given: time.sleep(0.002) or graph(*given)
    """)
    loop = "for x in torch.ones(4, 4):\n    loss_of(model(x)).backward()\n    opt.step()"
    cell = f"busy_until = time.monotonic() + 0.4\n{epochs}{loop}"
    report = shell.bench(cell, "--backend slow --repeat 3 --no-profile").report
    lost_in_a_step_s = report.variants[0].median_s - report.eager.median_s
    lost_in_a_pass_s = report.loop.seconds / report.loop.speedup - report.loop.seconds
    assert 0 < lost_in_a_pass_s * (8 if epochs else 4) < 10 * lost_in_a_step_s


@pytest.mark.parametrize(
    "body",
    [
        "for _ in range(12):\n        x = model(x)\n    return x",
        "for layer in [model] * 12:\n        out = layer(x)\n    return out",
        "for _ in range(12):\n        model(x).sum().backward()\n    opt.step()",
    ],
)
def test_a_loop_that_is_part_of_one_step_is_no_hot_loop(shell, body):
    shell.run(
        "model, x = nn.Linear(4, 4), torch.ones(4)\nopt = torch.optim.SGD(model.parameters())"
    )
    shell.run(f"def step(x):\n    {body}")
    report = shell.bench("step(x)", FLAGS).report
    assert (report.loop, report.step.code) == (None, "step(x)")


SHAPES = {
    "an iterator": """
        items = iter(loader)
        for _ in range(10):
            opt.zero_grad()
            for _ in range(2):
                x = next(items)
                model(x).sum().backward()
            opt.step()
    """,
    "an iterator inside a function": """
        def one(items):
            opt.zero_grad(); model(next(items)).sum().backward(); opt.step()
        items = iter(loader)
        for _ in range(10):
            one(items)
    """,
    "a critic's updates": """
        for _ in range(12):
            for _ in range(3):
                other_opt.zero_grad()
                other(model(data[:4]).detach()).sum().backward()
                other_opt.step()
            opt.zero_grad()
            other(model(data[:4])).sum().backward()
            opt.step()
    """,
    "a batch that the step takes apart": """
        for x in loader:
            batch = {"x": x, "y": x}
            opt.zero_grad()
            y = batch.pop("y")
            (model(**{"input": batch.pop("x")}) - y).sum().backward()
            opt.step()
    """,
    "a closure": """
        for x in loader:
            def closure():
                opt.zero_grad()
                (loss := model(x).sum()).backward()
                return loss
            opt.step(closure)
    """,
    "a loop on one line": """
        def one(x): opt.zero_grad(); model(x).sum().backward(); opt.step()
        for x in loader: one(x)
    """,
    "a kept exception": """
        kept = []
        def fail():
            try: raise ValueError
            except ValueError as error: kept.append(error)
        for index, x in enumerate(loader):
            if index == 0 or index == 5: fail()
            opt.zero_grad(); model(x).sum().backward(); opt.step()
    """,
}


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
def test_loops_of_many_shapes_are_measured_and_left_alone(shell, soon_known, shape):
    start = """
        torch.manual_seed(0)
        model, other, data = nn.Linear(4, 4), nn.Linear(4, 1), torch.randn(80, 4)
        opt, other_opt = (torch.optim.Adam(m.parameters()) for m in (model, other))
        loader = torch.utils.data.DataLoader(data, batch_size=4)
    """
    shell.run(f"def run():{SHAPES[shape]}")
    shell.run(start)
    want = shell.run("run(); model.state_dict()").value
    shell.run(start)
    ran = shell.bench("run()", FLAGS)
    assert (ran.variant.accuracy.passed, "Only `" in ran.notes) == (True, False), ran.notes
    assert "model" in " ".join(ran.report.step.compiled)
    assert ran.report.loop.passes
    torch.testing.assert_close(shell["model"].state_dict(), want, rtol=0, atol=0)


def test_module_chooses_among_loops(shell):
    shell["device"] = "cpu"
    shell.run(
        SETUP
        + """\
    teacher = nn.Linear(4, 4).eval()
    def label():
        with torch.no_grad():
            for x in loader:
                out = teacher(x)
    """
    )
    cell = "label()\ntrain(model, opt, loader)"
    assert shell.bench(cell, FLAGS).report.step.kind == "training"
    step = shell.bench(cell, f"{FLAGS} --module teacher").report.step
    assert (step.kind, step.code) == ("inference", "out = teacher(x)")


def test_an_error_in_the_loop_shows_none_of_our_frames(shell):
    shell["device"] = "cpu"
    shell.run(SETUP + "    loader = [torch.ones(4, 4)] * 4 + [torch.ones(4, 3)]")
    ran = shell.attempt(f"%%compile_bench {FLAGS}\ntrain(model, opt, loader)")
    assert (type(ran.error), "compile_magic" in ran.text, ran.bundles) == (RuntimeError, False, [])


@pytest.mark.slow
def test_a_stream_of_requests_shows_the_stall_of_a_recompile(shell, device):
    shell.run("""
        model = nn.Linear(4, 4).eval().to(device)
        @torch.no_grad()
        def serve(sizes):
            for size in sizes:
                x = torch.ones(size, 4, device=device)
                answer = model(x)
    """)
    stream = shell.bench("serve([2] * 6 + [3, 4, 5] * 2)", FLAGS).report.loop.stream
    assert (stream.requests, stream.status) == (10, "ok")
    assert stream.compiled.worst_s > 20 * stream.compiled.median_s
    assert stream.restart_s > stream.eager.p99_s >= stream.eager.median_s > 0


def test_an_update_by_hand_is_part_of_a_pass(shell, soon_known):
    shell.run("""
        net = nn.Linear(4, 4)
        def train():
            for _ in range(9):
                net.zero_grad()
                net(torch.ones(4)).square().sum().backward()
                for weight in net.parameters():
                    weight.data -= 0.01 * weight.grad
    """)
    assert codes(shell.bench("train()", FLAGS).report)[-1] == "weight.data -= 0.01 * weight.grad"
