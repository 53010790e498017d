"""--tune: what it tries, what it refuses, and that its code gives what was measured."""

import copy
import os
import signal
import threading
import time

import pytest
import torch
from torch._inductor import config as inductor_config

from compile_magic.backends.config import Config
from compile_magic.benchmark.experiment import Experiment
from compile_magic.measure import arguments
from compile_magic.runtime import interrupts
from compile_magic.runtime.deadline import OutOfTime, deadline
from compile_magic.tune.attempts import best_of
from compile_magic.tune.search import Search
from compile_magic.tune.trials import Trials

CONVNET = """
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3)
    model = nn.Sequential(*layers).eval().to(device)
    x = torch.randn(1, 3, 8, 8, device=device)
"""
CALL = "with torch.no_grad():\n    model(x)"


def trials(report):
    return {trial.label: trial for trial in report.tuning.trials}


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

    assert not any("could not be sent" in note.text for note in report.notes)
    assert any(origin.file.startswith("In [") for k in winner.kernels for origin in k.origins)
    assert any(kept.wrappers for kept in arguments._RECORDINGS)  # for the lab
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
def test_an_interrupt_reports_what_the_search_has(shell, monkeypatch):
    shell["device"] = "cpu"
    shell.run(CONVNET)
    ended, has_stopped = Search._ended, []

    def then_interrupt(search, *args):
        ended(search, *args)
        if not has_stopped and best_of(search.attempts):
            has_stopped.append(os.kill(os.getpid(), signal.SIGINT))

    monkeypatch.setattr(Search, "_ended", then_interrupt)
    report = shell.bench(CALL, "--tune").report
    assert report.tuning.interrupted
    assert report.variants[0].speedup is not None
    assert report.variants[0].accuracy.passed
    assert any("interrupted" in t.reason for t in report.tuning.trials)
    assert shell.bench(CALL).variant.status == "ok"


def test_a_pause_after_a_compile_is_not_taken_off_its_time(shell, search, monkeypatch):
    paused_s, start = [0.0], Trials.__init__

    def pause(*_):
        time.sleep(1)
        paused_s[0] += 1

    def slow(graph, inputs):
        time.sleep(0.2)
        return graph

    monkeypatch.setattr(Experiment, "_notice_stray_writes", pause)
    monkeypatch.setattr(Trials, "__init__", lambda *own: start(*own, paused_s=lambda: paused_s[0]))
    shell.run("net, x = nn.Linear(4, 4), torch.ones(4)")
    _, trials = search("net(x)", start=Config(backend=slow, backend_name="slow"))
    assert trials["slow"].compile_s > 0.15
