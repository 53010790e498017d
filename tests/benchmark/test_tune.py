"""--tune: what it tries, what it refuses, and that its code gives what was measured."""

import copy
import os
import signal
import threading
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch._inductor import config as inductor_config

from compile_magic.backends.config import Config
from compile_magic.benchmark import candidates
from compile_magic.benchmark.generation_moves import STATIC_CACHE
from compile_magic.benchmark.ladder import Ladder
from compile_magic.benchmark.moves import MOVES
from compile_magic.benchmark.shares import Shares, of_eager
from compile_magic.compiler.observed import Span, TracedOp
from compile_magic.runtime import interrupts
from compile_magic.runtime.deadline import OutOfTime, deadline
from compile_magic.settings import Settings

CONVNET = """
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3)
    model = nn.Sequential(*layers).eval().to(device)
    x = torch.randn(1, 3, 8, 8, device=device)
"""
CALL = "with torch.no_grad():\n    model(x)"


def trials(report):
    return {trial.label: trial for trial in report.tuning.trials}


def every_candidate(start, moves):
    found = [start]
    for config in found:  # it grows as we go
        made = filter(None, (move.apply(config) for move in moves))
        found += [new for new in made if new not in found]
    return found


def test_every_candidate_is_distinct_and_torch_accepts_it():
    candidates = every_candidate(Config(), MOVES)
    labels = [config.label for config in candidates]
    assert len(set(labels)) == len(labels)
    assert labels[:2] == ["inductor", "inductor, reduce-overhead"]
    assert "inductor, max-autotune-no-cudagraphs, freezing, blocks only" in labels
    assert not any(c.wants_cuda_graphs and "cpp_wrapper" in c.options for c in candidates)
    for config in candidates:
        torch.compile(torch.sin, **config.arguments())


@pytest.mark.parametrize(
    ("shares", "first"),
    [
        (Shares(overhead=0.8, matmul=0.1, convolution=0, fusible=0.1), "CUDA graphs"),
        (Shares(overhead=0.02, matmul=0.9, convolution=0, fusible=0.08), "freezing"),
        (Shares(overhead=0.02, matmul=0, convolution=0, fusible=0.98), "coordinate descent"),
    ],
)
def test_the_profile_decides_what_comes_first(shares, first):
    assert max(MOVES, key=lambda move: move.worth(shares)).name == first


def test_autotuning_many_shapes_comes_after_coordinate_descent():
    shares = Shares(overhead=0, matmul=0.5, convolution=0, fusible=0.4)
    costly = [move for move in MOVES if move.name in ("max-autotune", "coordinate descent")]
    for count, first in ((0, "max-autotune"), (5, "coordinate descent")):
        known = replace(shares, product_shapes=count)
        assert max(costly, key=lambda move: move.worth(known)).name == first


@pytest.mark.parametrize(
    ("is_short", "loss", "needs_room", "first"),
    [
        (False, 0.2, True, "inductor"),
        (True, 0.2, False, "inductor, loss compiled"),
        (True, 0.0, True, "inductor, loss compiled"),
        (True, 0.0, False, "inductor, fused optimizer"),
    ],
)
def test_where_time_is_short_the_first_compile_makes_the_move_that_is_needed(
    monkeypatch, is_short, loss, needs_room, first
):
    names = ("loss compiled", "fused optimizer")
    anywhere = {"is_listed": lambda *_: True, "obstacle": lambda *_: None}
    moves = [replace(m, **anywhere) for m in candidates.REWRITING_MOVES if m.name in names]
    monkeypatch.setattr(candidates, "MOVES", ())
    monkeypatch.setattr(candidates, "REWRITING_MOVES", moves)
    step = SimpleNamespace(kind="training")
    order = candidates.Candidates(step, Settings(), [Config()], Ladder())
    order.shares, order.is_short_of_time = Shares(loss=loss), is_short
    assert order.after(None, is_refused=False, needs_room=needs_room).config.label == first


def test_a_generation_under_cuda_graphs_tunes_its_products_before_any_plain_mode(monkeypatch):
    anywhere = [replace(move, obstacle=lambda *_: None) for move in MOVES]
    monkeypatch.setattr(candidates, "MOVES", anywhere)
    monkeypatch.setattr(candidates, "REWRITING_MOVES", ())
    step = SimpleNamespace(kind="generation")
    order = candidates.Candidates(step, Settings(), [Config()], Ladder())
    order.shares = Shares(overhead=0.46, matmul=0.39, convolution=0, fusible=0.13, decodes=True)
    best = Config(mode="reduce-overhead").rewritten(static_cache=True)
    names = []
    while candidate := order.after(best, is_refused=False, needs_room=False):
        names.append(candidate.name)
        order._ladder.skip(candidate.config.label, "It lost.")
    assert names[0] == "coordinate descent"
    assert "inductor" in names
    assert "blocks only" not in names


def test_a_generation_on_a_gpu_starts_with_all_that_a_static_cache_allows(monkeypatch):
    monkeypatch.setattr(candidates, "MOVES", ())
    monkeypatch.setattr(candidates, "REWRITING_MOVES", ())
    order = candidates.Candidates(
        SimpleNamespace(kind="generation"), Settings(), [Config()], Ladder()
    )
    order._moves = [candidates.CUDA_GRAPHS, candidates.STATIC_CACHE, *candidates.ON_OUR_CACHE]
    labels = []
    for _ in range(3):
        labels.append(order.after(None, is_refused=False, needs_room=False).config.label)
        order._ladder.skip(labels[-1], "It failed.")
    assert labels == [
        "inductor, reduce-overhead, static cache, mask compiled, deferred stop",
        "inductor, reduce-overhead, static cache",
        "inductor, static cache",
    ]


def test_no_move_that_the_best_has_is_listed_as_skipped(monkeypatch):
    monkeypatch.setattr(candidates, "MOVES", ())
    monkeypatch.setattr(candidates, "REWRITING_MOVES", ())
    ladder = Ladder()
    order = candidates.Candidates(
        SimpleNamespace(kind="generation"), Settings(), [Config()], ladder
    )
    order._moves = [candidates.CUDA_GRAPHS, STATIC_CACHE, *candidates.ON_OUR_CACHE]
    best = Config(mode="reduce-overhead").rewritten(static_cache=True, mask=True)
    order.skip_the_rest(best, interrupted=True)
    assert [t.label for t in ladder.trials({}, None, won=False)] == ["inductor", "deferred stop"]


def test_a_deadline_stops_blocked_work_and_leaves_nothing_pending():
    with interrupts.deferred():
        with pytest.raises(OutOfTime), deadline(0.01):
            interrupts.allowed(lambda: threading.Event().wait(60))
        with deadline(0.01):
            time.sleep(0.1)  # too late to stop anything
        assert interrupts.allowed(lambda: "goes on") == "goes on"


def test_a_budget_too_small_for_one_compile_says_so(shell):
    shell["device"] = "cpu"
    shell.run(CONVNET)
    report = shell.bench(CALL, "--tune --budget 0.01").report
    assert report.tuning.winner is None
    assert report.summary.startswith("No clear winner")
    assert "Raise --budget" in report.variants[0].error
    assert {trial.outcome for trial in report.tuning.trials} == {"skipped"}
    assert "fp16" not in trials(report)
    assert "CUDA GPU" in trials(report)["CUDA graphs"].reason


@pytest.mark.parametrize(
    ("cell", "flags", "words"),
    [
        (CALL, "--train", "inference only"),
        ("model(x)", "", "torch.no_grad()"),
        ("model.train()\n" + CALL, "", ".eval()"),
    ],
)
def test_freezing_is_only_for_weights_that_stay_as_they_are(shell, cell, flags, words):
    shell["device"] = "cpu"
    shell.run(CONVNET)
    report = shell.bench(cell, f"--tune --budget 0.01 {flags}").report
    assert words in trials(report)["freezing"].reason


def test_tune_refuses_another_backend(shell):
    assert "Leave out --backend" in shell.refusal("torch.ones(2).sin()", "--tune --backend eager")


@pytest.mark.slow
def test_the_winners_code_runs_the_kernels_that_were_timed(shell, device):
    """A slow Python forward makes sure that something beats eager."""
    shell.run(CONVNET)
    shell.run("""
        @torch.compiler.assume_constant_result
        def scale():
            return sum(range(200_000)) * 0 + 2
        class Slow(nn.Module):
            def __init__(self, inner):
                super().__init__()
                self.inner = inner
            def forward(self, x):
                return self.inner(x) * scale()
        model = Slow(model)
    """)
    before = copy.deepcopy(shell["model"].state_dict())
    # Without these, the search would be free to spend the whole budget.
    rest = "cpp_wrapper", "coordinate_descent_tuning", "max_autotune"
    flags = " ".join(f"--option {name}=False" for name in rest)
    report = shell.bench(CALL, f"--tune --budget 150 {flags}").report
    winner = report.variants[0]
    assert report.tuning.winner == winner.label
    assert trials(report)[winner.label].outcome == "winner"
    assert trials(report)[winner.label].speedup == winner.speedup
    assert (winner.accuracy.passed, winner.verdict) == (True, "faster")
    assert any("freezing" in t.label and t.outcome != "skipped" for t in report.tuning.trials)
    assert any(v.mode is None and "freezing" not in v.label for v in report.variants)
    assert not inductor_config.freezing
    after = shell["model"].state_dict()
    assert all(after[k].equal(v) and after[k].stride() == v.stride() for k, v in before.items())

    with inductor_config.patch(freezing=False):
        shell.run(winner.snippet)
        pasted = shell.run(f"%%show_kernels\n{CALL}").variant
    assert {k.code_hash for k in pasted.kernels if k.language != "extern"} == {
        k.code_hash for k in winner.kernels if k.language != "extern"
    }
    torch.compiler.reset()


@pytest.mark.slow
def test_a_wrong_answer_never_wins(shell):
    shell.run("""
        def model(x):
            return x.sin() + (1 if torch.compiler.is_compiling() else sum(range(100_000)) * 0)
        x = torch.randn(8)
    """)
    report = shell.bench(CALL, "--tune").report
    assert report.tuning.winner is None
    assert trials(report)["inductor"].outcome == "rejected"
    assert (report.variants[0].status, report.variants[0].speedup) == ("mismatch", None)


@pytest.mark.slow
def test_an_interrupt_reports_what_the_search_has(shell):
    shell["device"] = "cpu"
    shell.run(CONVNET)
    compiles = []

    def interrupt_the_second(_):
        compiles.append(1)
        if len(compiles) == 2:
            os.kill(os.getpid(), signal.SIGINT)

    torch._dynamo.callback_handler.register_start_callback(interrupt_the_second)
    try:
        report = shell.bench(CALL, "--tune").report
    finally:
        torch._dynamo.callback_handler.remove_start_callback(interrupt_the_second)
    assert report.tuning.interrupted
    assert report.variants[0].speedup is not None
    assert report.variants[0].accuracy.passed
    assert any("interrupted as it compiled" in t.reason for t in report.tuning.trials)
    assert shell.bench(CALL).variant.status == "ok"


def test_a_static_cache_is_never_frozen():
    freezing = next(move for move in MOVES if move.name == "freezing")
    assert freezing.apply(STATIC_CACHE.apply(Config())) is None
    assert STATIC_CACHE.apply(freezing.apply(Config())) is None


def test_the_loss_is_what_lies_between_the_model_and_the_optimizer():
    places = [
        (False, False),
        (True, False),
        (False, False),
        (False, True),
        (True, True),
        (False, False),
    ]
    ops = [TracedOp("add", None, None, *place, Span(1.0)) for place in places]
    assert of_eager(ops, 10.0).loss == pytest.approx(0.2)
