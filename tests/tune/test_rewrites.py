"""The rungs beyond the compiler's switches: their bounds, and that their code does the same."""

import copy
import time
from dataclasses import replace

import pytest
import torch

from compile_magic.backends.config import Config
from compile_magic.compiler.inductor.options import known_options
from compile_magic.measure import profiles
from compile_magic.measure.timing import Clock
from compile_magic.tune import moves
from compile_magic.tune.moves.move import Move
from compile_magic.tune.search import Search

pytestmark = pytest.mark.slow
EVERY_MOVE = moves.MOVES
QUICK = Config(backend="aot_eager", backend_name="aot_eager")
CLASSIFIER = """
    import torch.nn.functional as F
    model = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 16)).eval().to(device)
    x, y = torch.randn(32, 64, device=device), torch.randint(16, (32,), device=device)
    want = model(x).detach()
"""
CALL = "with torch.no_grad():\n    model(x)"
STEP = """
    opt.zero_grad()
    out = model(x)
    loss = F.cross_entropy(out, y) * 2
    loss.backward()
    opt.step()
"""


def with_rewrites(*names, start=QUICK, **rewrites):
    for move in EVERY_MOVE:
        start = (move.name in names and move.apply(start)) or start
    return start.rewritten(**rewrites)


@pytest.fixture
def each_trial_wins(monkeypatch):
    monkeypatch.setattr("compile_magic.tune.search.takes_over", lambda *_, **__: True)
    monkeypatch.setattr("compile_magic.tune.trials.LEAST_GAP", float("inf"))  # in the last timing


def error(got, want):
    return float((got.float() - want).norm() / want.norm())


@pytest.mark.parametrize("move", ["bf16", "int8"])
def test_a_lossy_rung_gives_its_error_and_its_code_keeps_to_it(shell, device, search, move):
    if move == "int8":
        pytest.importorskip("torchao")
    shell.run(CLASSIFIER)
    weight = shell["model"][0].weight
    report, _ = search(CALL, "--max-error 5%", start=with_rewrites(move))
    variant = report.variants[0]
    assert 1e-4 < variant.accuracy.traded_error < 0.04
    assert "outputs match" not in variant.summary
    assert "the same top class" in variant.summary
    assert shell["model"][0].weight is weight
    if (move, device) == ("int8", "cpu"):  # its copies are held beside the weights
        assert variant.peak_memory_bytes > 1.2 * (64 * 128 + 128 * 16) * 4
    assert "forward" not in vars(shell["model"])
    shell.run(f"{variant.snippet}\nwith torch.no_grad():\n    got = model(x)")
    assert shell["got"].dtype == torch.float32
    assert error(shell["got"], shell["want"]) == pytest.approx(variant.accuracy.traded_error, 0.05)


def test_nothing_lossy_is_tried_unasked_or_kept_beyond_the_bound(shell, device, search):
    shell.run(CLASSIFIER)
    assert "bf16" not in search(CALL, only=["bf16"])[1]
    report, trials = search(CALL, "--max-error 0.01%", only=["bf16"])
    assert trials["bf16"].outcome == "rejected"
    assert trials["bf16"].error > 1e-4
    assert all("bf16" not in variant.label for variant in report.variants)


@pytest.mark.parametrize(
    ("optimizer", "kind"), [("AdamW", "fused optimizer"), ("RMSprop", "compiled optimizer")]
)
def test_the_pasted_loss_and_optimizer_train_as_the_cell_does(
    shell, device, search, optimizer, kind
):
    shell.run(CLASSIFIER)
    shell.run(f"opt = torch.optim.{optimizer}(model.parameters(), lr=1e-3)")
    report, _ = search(STEP, start=with_rewrites(kind, loss=True))
    variant = report.variants[0]
    assert variant.accuracy.passed
    assert not shell["opt"].param_groups[0].get("fused")
    assert "step" not in vars(shell["opt"])
    twins = copy.deepcopy((shell["model"], shell["opt"]))
    shell.run(STEP)
    want = shell["model"][0].weight.detach()
    shell["model"], shell["opt"] = twins
    assert "\nloss = forward_and_loss(model, x, y)\nloss.backward()" in variant.step
    shell.run(f"{variant.snippet}\n{variant.step};")
    torch.testing.assert_close(shell["model"][0].weight.detach(), want)


@pytest.mark.parametrize(
    ("cell", "line"),
    [
        ("F.cross_entropy(model(x), y).backward()", "loss = forward_and_loss(model, x, y)"),
        ("out = model(x); loss = criterion(out, y); loss.backward(); out", "out, loss = forward_"),
        ("train_step(x, y)", "scores, loss = forward_and_loss(a, b)"),
        (
            "for a, b in [(x, y)] * 2:\n    out = model(a.float())\n    loss = criterion(out, b)\n"
            "    loss.backward()\nprint(out.shape)",
            "out, loss = forward_and_loss(",
        ),
    ],
    ids=["one line", "semicolons", "a function", "a loop"],
)
def test_the_loss_is_found_wherever_it_is_typed(shell, device, search, cell, line):
    shell.run(CLASSIFIER)
    shell.run("""
        model.insert(1, nn.Dropout(0.1))
        criterion = nn.CrossEntropyLoss()
        def train_step(a, b, scale=2.0):
            scores = model(a)
            loss = criterion(scores, b)
            (loss * scale).backward()
            return scores.argmax(1)
    """)
    report, trials = search(cell, start=with_rewrites(loss=True))
    assert report.variants[0].accuracy.passed, trials
    variant = report.variants[0]
    assert line in (variant.step or variant.snippet)
    shell.run(f"model.zero_grad()\n{variant.snippet}\n{variant.step or cell};")
    assert shell["model"][0].weight.grad.any()


def test_a_limit_on_memory_is_met_or_the_report_says_that_nothing_fits(shell, device, search):
    shell.run("""
        layers = [layer for _ in range(6) for layer in (nn.Linear(32, 32), nn.GELU())]
        model, x = nn.Sequential(*layers).to(device), torch.randn(20_000, 32, device=device)
    """)
    cell, rungs = "model(x).sum().backward()", ["memory budget"]
    assert not any("budget" in label for label in search(cell, only=rungs)[1])
    limit = "80%" if device == "cpu" else "99%"  # a GPU's peak includes its libraries' workspaces
    report, trials = search(cell, f"--max-memory {limit}", only=rungs)
    winner = report.variants[0]
    assert report.tuning.winner == winner.label
    assert winner.peak_memory_bytes < float(limit[:-1]) / 100 * report.eager.peak_memory_bytes
    assert "activation_budget" in winner.snippet
    assert trials["aot_eager"].outcome == "rejected"
    assert torch._functorch.config.activation_memory_budget == 1
    report, _ = search(cell, "--max-memory 1MB")
    assert report.summary.startswith("Nothing fits in 1.00 MB")


LANGUAGE_MODEL = """
    import transformers
    config = transformers.GPT2Config(
        n_layer=1, n_embd=32, n_head=2, vocab_size=4099, use_cache=False,
        resid_pdrop=0, embd_pdrop=0, attn_pdrop=0,
    )
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(config).to(device)
    opt, x = torch.optim.SGD(model.parameters(), 0.1), torch.randint(4099, (8, 128), device=device)
"""
LANGUAGE_STEP = "opt.zero_grad()\nloss = model(x, labels=x).loss\nloss.backward()\nopt.step()"


def trains_as_the_cell_does(shell, variant):
    shell.run(f"{LANGUAGE_MODEL}")
    shell.run(f"{LANGUAGE_STEP}\n{LANGUAGE_STEP}\nwant = loss")
    shell.run(LANGUAGE_MODEL)
    shell.run(f"{variant.snippet}\n{variant.step}\n{variant.step}")
    torch.testing.assert_close(shell["loss"], shell["want"])


def test_the_model_inside_a_compiled_loss_gets_its_masks_skipped_and_its_vocabulary_padded(
    shell, device, search
):
    shell.run(LANGUAGE_MODEL)
    start = with_rewrites("loss compiled", "masks skipped", "vocabulary padded")
    report, _ = search(LANGUAGE_STEP, start=start)
    variant = report.variants[0]
    assert report.step.description.startswith("Compiled `forward_and_loss`")
    assert (variant.status, variant.accuracy.passed) == ("ok", True)  # in one piece
    assert "fast.skip_masks(forward_and_loss, model)" in variant.snippet
    assert "fast.pad_vocabulary(model)" in variant.snippet
    trains_as_the_cell_does(shell, variant)


@pytest.mark.long
def test_a_loss_in_chunks_takes_less_memory(shell, device, search):
    if "auto_chunker.enable" not in known_options():
        pytest.skip("this torch has no chunker")
    shell.run(LANGUAGE_MODEL)
    start = with_rewrites("loss compiled", "masks skipped", start=Config())
    report, trials = search(LANGUAGE_STEP, "--max-memory 1MB", start=start, only=["loss in"])
    whole, chunked = (t.peak_memory_bytes for t in trials.values() if t.peak_memory_bytes)
    assert chunked < whole - 4e6
    assert "auto_chunker" in report.variants[0].snippet
    trains_as_the_cell_does(shell, report.variants[0])


def test_blocks_and_another_attention_kernel_go_together(shell, device, search):
    shell.run("""
        class Block(nn.Linear):
            def forward(self, x):
                return nn.functional.scaled_dot_product_attention(super().forward(x), x, x)
        model = nn.Sequential(*(Block(8, 8) for _ in range(4))).eval().to(device)
        x = torch.randn(1, 2, 16, 8, device=device)
        want = model(x).detach()
    """)
    report, trials = search(CALL, start=with_rewrites("unfused attention"), only=["blocks"])
    assert trials["blocks only, unfused attention"].outcome in ("slower", "winner")
    shell.run(f"{report.variants[0].snippet}\nwith torch.no_grad():\n    got = model(x)")
    torch.testing.assert_close(shell["got"], shell["want"])


def test_a_cpu_that_slows_down_after_the_search_is_profiled_again(shell, search, monkeypatch):
    shell.run("model, x = nn.Linear(512, 512).eval(), torch.randn(256, 512)")
    climb, sample = Search.climb, Clock.sample

    def then_slower(self):
        climb(self)
        monkeypatch.setattr(Clock, "sample", lambda *args: 4 * sample(*args))

    monkeypatch.setattr(Search, "climb", then_slower)
    profiled_at_s = []
    of_eager = profiles.of_eager
    monkeypatch.setattr(
        profiles, "of_eager", lambda *args: profiled_at_s.append(args[1]) or of_eager(*args)
    )
    report, _ = search(CALL, "--profile", start=Config())
    assert profiled_at_s[-1] == pytest.approx(report.eager.median_s, rel=0.11)


def hangs(graph, inputs):
    time.sleep(600)


def runs_out_of_memory(graph, inputs):
    raise torch.OutOfMemoryError("out of memory")


def test_in_this_process_a_trial_that_hangs_or_runs_out_of_memory_is_lost_alone(
    shell, device, search
):
    shell.run(CLASSIFIER)
    moves = [
        Move(
            name=name,
            apply=lambda config, b=backend, n=name: replace(config, backend=b, backend_name=n),
            gain=lambda shares, gain=gain: gain,
            evidence=lambda shares: "",
        )
        for backend, name, gain in (
            (hangs, "hangs", 0.9),
            (runs_out_of_memory, "full", 0.8),
            ("eager", "eager", 0.7),
        )
    ]
    _, trials = search(CALL, "--budget 30", more=moves)
    assert "stopped, unfinished" in trials["hangs"].reason
    assert trials["full"].outcome == "rejected"
    assert trials["eager"].outcome in ("slower", "winner")


@pytest.mark.parametrize(
    ("rewrites", "outside", "gone"),
    [
        ("fused optimizer", {"_fused_adam_", "_log_softmax"}, {"lerp_"}),
        ("compiled optimizer", {"_log_softmax"}, {"lerp_"}),
        ("loss compiled", {"lerp_"}, {"_log_softmax", "nll_loss_backward"}),
    ],
    ids=["fused", "compiled", "loss"],
)
def test_the_ops_listed_outside_the_graphs_are_the_rewritten_steps(
    shell, search, rewrites, outside, gone
):
    shell.run("device = 'cpu'")
    shell.run(CLASSIFIER)
    shell.run("opt = torch.optim.Adam(model.parameters())")
    report, _ = search(STEP, "--profile", start=with_rewrites(rewrites, start=Config()))
    names = {kernel.name.removeprefix("aten.") for kernel in report.variants[0].kernels}
    assert outside <= names
    assert not gone & names


def test_a_first_move_is_chosen_by_what_eagers_optimizer_takes(shell, search, monkeypatch):
    monkeypatch.setattr("compile_magic.tune.tuning._COMPILE_S_PER_OP", 1)
    shell.run("device = 'cpu'")
    shell.run(CLASSIFIER)
    shell.run("opt = torch.optim.Adam(model.parameters())")
    first = search(STEP, only=["fused"])[0].tuning.trials[0]
    assert first.label == "aot_eager, fused optimizer"


def test_a_trial_with_code_of_its_own_is_not_given_an_earlier_ones_compile_time(
    shell, search, each_trial_wins
):
    shell.run("device = 'cpu'")
    shell.run(CLASSIFIER)
    shell.run("opt = torch.optim.RMSprop(model.parameters())")
    report, _ = search(STEP, only=["compiled optimizer"], start=Config())
    winner = report.variants[0]
    assert winner.label == "inductor, compiled optimizer"
    notes = " ".join(note.text for note in winner.notes)
    assert "an earlier trial" not in notes
    assert "A cache served" in notes


@pytest.mark.parametrize("is_spent", [False, True])
def test_a_runner_up_is_shown_only_if_time_remains_to_check_several_steps(
    shell, search, monkeypatch, each_trial_wins, is_spent
):
    climb = Search.climb

    def then_late(self):
        climb(self)
        self._budget._start_s -= 180 * is_spent

    monkeypatch.setattr(Search, "climb", then_late)
    shell.run("device = 'cpu'")
    shell.run(CLASSIFIER)
    shell.run("opt = torch.optim.Adam(model.parameters())")
    report, trials = search(STEP, only=["fused"])
    assert len(report.variants) == (1 if is_spent else 2)
    assert all("4 steps" in variant.accuracy.reason for variant in report.variants)
    assert {"aot_eager", "fused optimizer"} <= trials.keys()


def test_inputs_that_vary_get_code_for_dynamic_shapes(shell, device, search):
    shell.run(CLASSIFIER)
    report, _ = search("with torch.no_grad():\n    for n in (4, 8, 12):\n        model(x[:n])")
    static, dynamic = sorted(report.variants, key=lambda variant: variant.label)
    assert "dynamic=True" in dynamic.snippet
    assert "varying sizes" in dynamic.holds_for
    assert "3 shapes" in static.holds_for
