"""Training steps as people write them."""

import pytest

from tests.shell import QUICK
from tests.state.twin import bench_like_a_plain_run
from tests.training.models import BERT, INDUCTOR, MLP, SKEWED

FULL_STEP = """
opt.zero_grad()
out = model(x)
loss = criterion(out, y)
loss.backward()
opt.step()
"""

STEPS = {
    "one line": ("", "model(x).square().sum().backward()"),
    "separate lines": ("", FULL_STEP),
    "scheduler and clipping": (
        "scheduler = torch.optim.lr_scheduler.OneCycleLR(opt, 0.1, total_steps=2)",
        """
        loss = criterion(model(x), y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        opt.step()
        scheduler.step()
        opt.zero_grad(set_to_none=False)
        print(f"{loss.item():.3f}")
        """,
    ),
    "autocast and a scaler": (
        "scaler = torch.amp.GradScaler(device, growth_interval=2)\n"
        "half = torch.float16 if device == 'cuda' else torch.bfloat16",
        """
        opt.zero_grad()
        with torch.autocast(device, dtype=half):
            loss = criterion(model(x), y)
        scaler.scale(loss).backward()
        scaler.unscale_(opt)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(opt)
        scaler.update()
        """,
    ),
    "a function": (
        """
losses, steps = [], 0
def train_step(batch):
    global steps
    opt.zero_grad()
    loss = criterion(model(batch[0]), batch[1])
    loss.backward()
    opt.step()
    steps += 1
    losses.append(loss.item())
    return loss
        """,
        "train_step((x, y))",
    ),
    "a closure": (
        """
opt = torch.optim.LBFGS(model.parameters(), max_iter=2)
def closure():
    opt.zero_grad()
    loss = criterion(model(x), y)
    loss.backward()
    return loss
        """,
        "opt.step(closure)",
    ),
    "accumulation over micro-batches": (
        "",
        """
        for part, labels in zip(x.chunk(2), y.chunk(2)):
            (criterion(model(part), labels) / 2).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        opt.step()
        opt.zero_grad()
        """,
    ),
    "accumulation over a loader": (
        """
from torch.utils.data import DataLoader, TensorDataset
loader = DataLoader(TensorDataset(torch.randn(16, 8), torch.randint(4, (16,))), 4, shuffle=True)
total = 0.0
        """,
        """
        model.train()
        for i, (inputs, labels) in enumerate(loader):
            inputs, labels = inputs.to(device), labels.to(device)
            loss = criterion(model(inputs), labels) / 2
            loss.backward()
            if (i + 1) % 2 == 0:
                opt.step()
                opt.zero_grad()
            total += loss.item()
        """,
    ),
    "a schedule that the loop uses up": (
        "scheduler = torch.optim.lr_scheduler.OneCycleLR(opt, 0.1, total_steps=2)",
        """
        for _ in range(2):
            criterion(model(x), y).backward()
            opt.step()
            scheduler.step()
        """,
    ),
    "training and evaluation in turn": (
        "",
        """
        for _ in range(2):
            model.train()
            criterion(model(x), y).backward()
            opt.step()
            model.eval()
            with torch.no_grad():
                model(x[:1])  # batch norm would refuse this in training mode
        """,
    ),
    "a hand-written update": (
        "",
        """
        loss = criterion(model(x), y)
        for p in model.parameters():
            p.grad = None
        loss.backward()
        with torch.no_grad():
            for p in model.parameters():
                p -= 0.1 * p.grad
        """,
    ),
    "autograd.grad": (
        "",
        "grads = torch.autograd.grad(criterion(model(x), y), list(model.parameters()))",
    ),
}


def checked(ran):
    return {check.name: check.passed for check in ran.variant.accuracy.outputs}


@pytest.mark.slow
@pytest.mark.parametrize("name", STEPS)
def test_a_step_is_checked_and_trains_the_model_once(shell, device, name):
    setup, cell = STEPS[name]
    ran = bench_like_a_plain_run(shell, MLP + setup, cell, then=FULL_STEP * (name != "a closure"))
    assert (ran.report.step.kind, ran.report.step.compiled) == ("training", ["model"])
    assert (ran.variant.status, ran.variant.accuracy.passed) == ("ok", True)
    assert checked(ran)["output"]
    assert checked(ran)["model.0.weight.grad"]
    for split in (ran.report.eager.training, ran.variant.training):
        assert split.forward_s > 0
        assert split.backward_s > 0
        assert (split.optimizer_s is not None) == ("opt" in cell + setup)


@pytest.mark.parametrize("name", ["separate lines", "a function", "a closure", "autograd.grad"])
def test_a_wrong_backward_pass_fails(shell, name):
    setup, cell = STEPS[name]
    shell.run("device = 'cpu'" + MLP + SKEWED + setup)
    ran = shell.bench(cell, "--backend wrong_backward --repeat 2 --no-profile")
    assert (ran.variant.status, ran.variant.speedup) == ("mismatch", None)
    assert [name for name, passed in checked(ran).items() if passed is False] == [
        "model.0.weight.grad"
    ]


def test_a_wrong_backward_pass_fails_with_dropout(shell, device):
    shell.run(MLP + SKEWED + "model.insert(2, nn.Dropout(0.5));")
    ran = shell.bench(FULL_STEP, "--backend aot_eager,wrong_backward --repeat 2 --no-profile")
    assert [variant.status for variant in ran.report.variants] == ["ok", "mismatch"]
    assert ran.variant.accuracy.passed


@pytest.mark.parametrize(("factor", "status"), [(1.0, "ok"), (1.01, "mismatch")])
@pytest.mark.slow
def test_a_backend_that_draws_its_own_masks_is_judged_with_dropout_off(shell, factor, status):
    shell.run("device = 'cpu'" + MLP + SKEWED + "model.insert(2, nn.Dropout(0.5));")
    shell.run(f"""
        def redrawing(graph, inputs):
            compiled = skewed(backward={factor})(graph, inputs)
            return lambda *args: (torch.rand(1), compiled(*args))[1]

        def train_step():
            model.train()
            criterion(model(x), y).backward()
    """)
    variant = shell.bench("train_step()", "--backend redrawing --repeat 2 --no-profile").variant
    assert (variant.status, variant.accuracy.passed) == (status, status == "ok")
    assert "with dropout off" in variant.accuracy.reason


def test_a_graph_that_only_a_late_batch_reaches_is_checked(shell):
    shell.run("device = 'cpu'" + MLP + SKEWED)
    shell.run("""
        def late(graph, inputs):
            rows = [value.shape[0] for value in inputs if getattr(value, "ndim", 0) == 2]
            return (wrong_backward if 3 in rows else skewed())(graph, inputs)
    """)
    cell = "for part in [x, x, x, x[:3]]:\n    model(part).square().sum().backward()"
    ran = shell.bench(cell, "--backend late --no-dynamic --repeat 2 --no-profile")
    assert ran.variant.status == "mismatch"


@pytest.mark.slow
@pytest.mark.parametrize(
    "cell",
    [
        "model(x)",
        "with torch.no_grad():\n    out = model(x)",
        "with torch.inference_mode():\n    out = model(x + 1)",
        "with torch.autocast(device, dtype=torch.bfloat16):\n    model(x)",
        "for part in x.split(3):\n    model(part)",
        "print(model(x).argmax(-1))",
        "loss = criterion(model(x), y)",
    ],
)
def test_train_adds_a_backward_pass_and_leaves_no_gradient(shell, device, cell):
    ran = bench_like_a_plain_run(shell, MLP, cell, QUICK + " --train")
    assert (ran.report.step.kind, ran.variant.status) == ("training", "ok")
    assert checked(ran)["model.3.weight.grad"]
    assert all(weight.grad is None for weight in shell["model"].parameters())


def test_train_sees_a_wrong_gradient_behind_a_layer_norm(shell):
    shell.run(
        SKEWED + "model, x = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)), torch.randn(4, 8)"
    )
    ran = shell.bench("model(x)", "--train --backend wrong_backward --repeat 2 --no-profile")
    assert ran.variant.status == "mismatch"


def test_train_on_a_frozen_model_says_what_is_missing(shell):
    shell.run("model, x = nn.Linear(8, 8).requires_grad_(False), torch.randn(4, 8)")
    assert "require grad" in shell.refusal("model(x)", QUICK + " --train")


@pytest.mark.slow
def test_inductor_with_dropout_is_checked_by_a_second_compile(shell, device):
    setup = MLP + "model.insert(2, nn.Dropout(0.5));"
    ran = bench_like_a_plain_run(shell, setup, FULL_STEP, INDUCTOR)
    assert (ran.variant.status, ran.variant.accuracy.passed) == ("ok", True)
    assert "--no-random-check" in ran.variant.accuracy.reason
    assert {kernel.phase for kernel in ran.variant.kernels} == {"forward", "backward", "optimizer"}

    skipped = shell.bench(FULL_STEP, INDUCTOR + " --no-random-check --no-profile")
    assert (skipped.variant.status, skipped.variant.accuracy.passed) == ("ok", None)
    assert "not checked" in skipped.variant.summary


@pytest.mark.slow
def test_inductor_with_dropout_and_a_wrong_backward_pass_fails(shell, device):
    shell.run("""
        class Doubled(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return x * 2

            @staticmethod
            def backward(ctx, grad):
                return grad * (2.02 if torch.compiler.is_compiling() else 2.0)

        class Net(nn.Linear):
            def forward(self, x):
                return nn.functional.dropout(Doubled.apply(super().forward(x)), 0.5, self.training)

        model, x = Net(8, 8).to(device), torch.randn(6, 8).to(device)
    """)
    ran = shell.bench("model(x).square().sum().backward()", INDUCTOR + " --no-profile")
    assert (ran.variant.status, ran.variant.speedup) == ("mismatch", None)


@pytest.mark.parametrize("fused", [False, True])
def test_a_float16_step_whose_scale_overflows(shell, device, fused):
    setup, cell = STEPS["autocast and a scaler"]
    setup += f"\nopt = torch.optim.AdamW(model.parameters(), fused={fused})"
    setup += "\nscaler, half = torch.amp.GradScaler(device, 2.0**24), torch.float16"
    ran = bench_like_a_plain_run(shell, MLP + setup, cell, QUICK if device == "cpu" else INDUCTOR)
    assert "skips the optimizer" in ran.notes
    assert ran.variant.status == "ok", ran.variant.accuracy
    assert shell["scaler"].get_scale() == 2.0**23


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["one line", "separate lines"])
def test_training_under_cuda_graphs(shell, name):
    shell["device"] = "cuda"
    flags = INDUCTOR + " --mode reduce-overhead"
    setup = MLP + "model.insert(2, nn.Dropout(0.5));"
    ran = bench_like_a_plain_run(shell, setup, STEPS[name][1], flags, then=FULL_STEP)
    assert (ran.variant.status, ran.variant.error) == ("ok", None), ran.variant.accuracy
    assert ran.variant.accuracy.passed, ran.variant.accuracy.reason
    assert ran.variant.cuda_graphs.used


@pytest.mark.gpu
@pytest.mark.parametrize("half", [False, True], ids=["float32", "bfloat16"])
def test_bert_with_dropout_is_no_mismatch(shell, half):
    shell["device"] = "cuda"
    shell.run(BERT)
    cell = f"""
        with torch.autocast("cuda", torch.bfloat16, enabled={half}):
            loss = model(**batch).loss
        loss.backward()
    """
    ran = shell.bench(cell, INDUCTOR + " --no-profile")
    assert (ran.variant.status, ran.variant.accuracy.passed) == ("ok", True), ran.variant.accuracy
    assert "for the check alone" in ran.variant.accuracy.reason


@pytest.mark.parametrize(
    "update",
    ["w.data.add_(w.grad, alpha=-0.1)", "w.data += -0.1 * w.grad", "w.data = w - 0.1 * w.grad"],
)
def test_an_update_by_hand_is_timed_and_a_look_at_the_gradients_is_not(shell, update):
    shell.run("model, x, norms = nn.Linear(4, 4), torch.ones(4), []")
    cell = f"""
        model(x).sum().backward()
        for w in model.parameters():
            {update}
        for w in model.parameters():
            norms.append(w.grad.norm())
    """
    code = shell.bench(cell, QUICK).report.step.code
    assert update in code
    assert "norms" not in code


@pytest.mark.parametrize(
    "forward", ["rows = w[[0, 2]]\nloss = (rows @ x).tanh().sum()", "loss = model(x + w).sum()"]
)
def test_an_update_by_hand_has_the_gradient_of_a_plain_tensor(shell, forward):
    shell.run("model, x, w = nn.Linear(4, 4), torch.ones(4), torch.ones(3, 4, requires_grad=True)")
    cell = f"{forward}\nw.grad = None\nloss.backward()\nw.data -= 0.1 * w.grad"
    ran = shell.bench(cell, QUICK)
    assert (ran.report.step.code, ran.variant.accuracy.passed) == (cell, True)
