"""Trials in other processes: what reaches them, what a lost one costs, and what they leave."""

import ctypes
import os
import sys
import time
from dataclasses import replace

import psutil
import pytest
import torch._dynamo

from compile_magic.backends.config import Config
from compile_magic.report.units import seconds
from compile_magic.runtime.progress import RunStage
from compile_magic.tune.budget import Budget
from compile_magic.tune.moves.move import Move
from compile_magic.tune.search import Search
from compile_magic.tune.seats import InWorkers
from compile_magic.tune.trials import Trials

pytestmark = pytest.mark.slow
HELPERS = """
import pathlib
with pathlib.Path(__file__).with_name("imports").open("a") as file:
    file.write("once")
SCALE = 1
def scaled(x):
    return x.sin() * SCALE
"""


def hangs(graph, inputs):
    ctypes.PyDLL(None).sleep(600)  # with the interpreter's lock held, so that no signal is heard


def crashes(graph, inputs):
    ctypes.string_at(0)


def needs_all_memory(graph, inputs):
    siblings = psutil.Process().parent().children()
    if sum("workers.channel" in " ".join(own.cmdline()) for own in siblings) > 1:
        raise torch.OutOfMemoryError("CUDA out of memory.")
    return graph


def tells_how_threads_wait(graph, inputs):
    raise RuntimeError(f"They wait as {os.environ.get('OMP_WAIT_POLICY', 'USUAL')}.")


def tells_what_memory_is_kept(graph, inputs):
    kept = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    raise RuntimeError(f"It keeps {kept // 2**28} large blocks.")


def finish_without_eager(trials, *arguments):
    trials._experiment.profile_eager = lambda: None
    return Trials.finish(trials, *arguments)


def to(backend, gain):
    name = getattr(backend, "__name__", backend)
    return Move(
        name=name,
        apply=lambda config: replace(config, backend=backend, backend_name=name),
        gain=lambda shares: gain,
        evidence=lambda shares: "",
    )


def notes(report):
    return " ".join(note.text for note in report.notes)


def test_a_trial_that_crashes_or_hangs_is_lost_alone_and_the_budget_holds(
    shell, device, search, monkeypatch
):
    def skip_ahead_once_only_the_hang_is_left(self):
        has_more = hand_out(self)
        running = [(seat, own.config.label) for seat, (own, _) in self._running.items()]
        if not has_more and [label for _, label in running] == ["hangs"]:
            self._budget._start_s -= max(self._left_s(running[0][0]) - 5, 0)
        return has_more

    hand_out = Search._hand_out
    monkeypatch.setattr(Search, "_hand_out", skip_ahead_once_only_the_hang_is_left)
    shell.run("model, x = nn.Linear(4, 4).to(device), torch.ones(4, device=device)")
    before, start_s = psutil.Process().children(), time.monotonic()
    more = [to(crashes, 0.1), to("eager", 0.09), to(hangs, 0.08)]
    report, trials = search("model(x)", "--budget 400", more=more, in_workers=True)
    assert time.monotonic() - start_s < 120  # and not the 600 s of the hang
    assert "signal 11" in trials["crashes"].reason
    assert trials["eager"].outcome in ("slower", "winner")
    assert "stopped, unfinished" in trials["hangs"].reason
    assert report.variants[0].accuracy.passed
    assert set(psutil.Process().children()) <= set(before)


def test_eagers_time_is_not_that_of_its_first_call_in_a_worker(shell, search):
    shell.run("""
        import time

        class Lazy(nn.Linear):
            def forward(self, x):
                if not hasattr(time, "is_loaded"):
                    time.is_loaded = not time.sleep(1.5)
                return super().forward(x)

        model, x = Lazy(4, 4), torch.ones(4)
    """)
    start = Config(backend=tells_how_threads_wait, backend_name="fails")
    report, _ = search("model(x)", start=start, in_workers=True)
    del time.is_loaded
    assert "another process" not in notes(report)
    assert report.variants[0].status == "failed"
    assert len(report.eager.samples_s) > 1
    assert f"eager takes {seconds(report.eager.median_s)}" in report.summary


def test_idle_threads_sleep_only_beside_an_accelerator(shell, device, search, monkeypatch):
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    shell.run("model, x = nn.Linear(4, 4).to(device), torch.ones(4, device=device)")
    _, trials = search("model(x)", more=[to(tells_how_threads_wait, 0.1)], in_workers=True)
    assert ("USUAL" if device == "cpu" else "PASSIVE") in trials["tells_how_threads_wait"].reason


@pytest.mark.gpu
def test_a_worker_keeps_no_unused_memory_while_it_compiles(shell, search):
    shell.run("model, x = lambda x: x.repeat(2**28).sum(), torch.ones(1, device='cuda')")
    _, trials = search("model(x)", more=[to(tells_what_memory_is_kept, 0.1)], in_workers=True)
    assert "keeps 0 large" in trials["tells_what_memory_is_kept"].reason


def test_a_trial_that_runs_out_of_memory_beside_others_is_made_again_with_fewer(shell, search):
    shell.run("model, x = nn.Linear(4, 4), torch.ones(4)")
    _, trials = search("model(x)", more=[to(needs_all_memory, 0.1)], in_workers=True)
    assert trials["needs_all_memory"].outcome in ("slower", "winner")


@torch._dynamo.config.patch(capture_scalar_outputs=True)
def test_a_step_with_files_modules_and_settings_of_its_own_is_sent_whole(
    shell, search, tmp_path, monkeypatch
):
    (tmp_path / "helpers.py").write_text(HELPERS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    shell.run("""
        import helpers, queue, sqlite3
        helpers.SCALE = 3
        log, rows, outbox = open("log", "w"), sqlite3.connect("rows"), queue.Queue()
        rows.execute("create table t (a)")
        class Net(nn.Linear):
            def forward(self, x):
                return helpers.scaled(super().forward(x)) * x.sum().item()
        model, x = Net(4, 4), torch.ones(4)
        opt = torch.optim.Adam(model.parameters())
        scheduler = torch.optim.lr_scheduler.StepLR(opt, 2)
        def train_step():
            opt.zero_grad()
            loss = model(x).sum()
            loss.backward()
            opt.step(), scheduler.step()
            print(loss.item(), file=log, flush=True)
            rows.execute("insert into t values (1)")
            outbox.put(1)
            torch.save(model.state_dict(), f"{scheduler.last_epoch}.pt")
    """)
    report, _ = search("train_step()", only=["fused"], in_workers=True)
    del sys.modules["helpers"]
    assert "could not be sent" not in notes(report)
    assert (report.variants[0].status, report.variants[0].accuracy.passed) == ("ok", True)
    assert "4 steps" in report.variants[0].accuracy.reason
    assert (tmp_path / "imports").read_text() == "once"
    assert len((tmp_path / "log").read_text().splitlines()) == shell["outbox"].qsize() == 1
    assert [file.name for file in tmp_path.glob("*.pt")] == ["1.pt"]
    again, trials = search("train_step()", only=["fused"], in_workers=True)
    assert sum("earlier search" in trial.reason for trial in trials.values()) == 1
    assert again.variants[0].accuracy.passed


def test_a_step_that_is_another_there_is_tuned_here(shell, search, monkeypatch):
    monkeypatch.setattr("torch.nn.functional.silu", lambda x, inplace: x.cos())
    shell.run("model, x = nn.Sequential(nn.Linear(4, 4), nn.SiLU()), torch.ones(4)")
    report, _ = search("model(x)", in_workers=True)
    assert "its answer there is another" in notes(report)
    assert report.variants[0].accuracy.passed


def test_the_winner_of_a_search_in_workers_is_exported_as_a_module(shell, search, tmp_path):
    shell.run("model, x = nn.Linear(4, 4), torch.ones(4)")
    report, _ = search("model(x)", f"--export {tmp_path}/speedups.py", in_workers=True)
    assert "speedups.compile(model" in report.export.snippet


def test_another_worker_makes_the_second_compile_of_a_random_step(shell, search, monkeypatch):
    asked, submit, fill = [], InWorkers.submit, InWorkers.fill

    def noting(self, seat, request):
        asked.append((request.args[0].__name__, seat))
        submit(self, seat, request)

    def fill_and_wait(self, count=None):
        """So small a trial could otherwise be over before the second worker has started."""
        fill(self, count)
        while not all(seat.is_ready for seat in self.seats):
            self.event()

    monkeypatch.setattr(InWorkers, "fill", fill_and_wait)
    monkeypatch.setattr(InWorkers, "submit", noting)
    monkeypatch.setattr("compile_magic.tune.tuning._COMPILE_S_PER_OP", 1)  # so time seems short
    shell.run("""
        model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 4))
        x, opt = torch.ones(8, 4), torch.optim.Adam(model.parameters())
    """)
    cell = "opt.zero_grad()\nloss = model(x).square().mean()\nloss.backward()\nopt.step()"
    report, _ = search(cell, only=["loss", "fused"], in_workers=True)
    assert [name for name, _ in asked[:2]] == ["attempt", "compile_for_check"]
    assert asked[0][1] is not asked[1][1]
    assert report.variants[0].accuracy.passed


def test_eagers_first_profile_stands_where_a_worker_has_no_time_for_another(
    shell, search, monkeypatch
):
    shell.run("model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.ones(4)")
    monkeypatch.setattr("compile_magic.tune.search.Trials.finish", finish_without_eager)
    report, _ = search("model(x)", "--profile", start=Config(), in_workers=True)
    assert report.eager.split.launches
    assert any(
        row.module.endswith(("0", "[0]")) and row.eager_s for row in report.variants[0].by_module
    )


def test_a_trial_that_is_being_timed_may_end_in_the_time_kept_for_profiles(
    shell, search, monkeypatch
):
    event, for_trials_s, stages = InWorkers.event, Budget.for_trials_s, set()

    def noting(self, *arguments):
        found = event(self, *arguments)
        stages.update(seat.stage for seat in self.seats)
        return found

    def spent_once_timing(self, *, with_profiles=True, **_):
        return -1 if with_profiles and RunStage.TIMING in stages else for_trials_s(self)

    monkeypatch.setattr(InWorkers, "event", noting)
    monkeypatch.setattr(Budget, "for_trials_s", spent_once_timing)
    shell.run("model, x = nn.Linear(4, 4), torch.ones(4)")
    report, trials = search("model(x)", in_workers=True)
    assert trials["aot_eager"].outcome in ("slower", "winner")
    assert report.variants[0].accuracy.passed


@pytest.mark.parametrize("cores", [1, 2], ids=["where the best is held", "beside another"])
def test_a_trial_of_all_moves_at_once_may_end_in_the_time_kept_for_a_long_timing(
    shell, search, monkeypatch, cores
):
    start, for_trials_s, started = Search._start, Budget.for_trials_s, []

    def noting(self, seat, candidate):
        start(self, seat, candidate)
        started.extend([candidate] if candidate.is_all_at_once else [])

    def spent_once_started(self, *, with_long_timing=True, **_):
        return -1 if with_long_timing and started else for_trials_s(self)

    monkeypatch.setattr(Search, "_start", noting)
    monkeypatch.setattr(Budget, "for_trials_s", spent_once_started)
    monkeypatch.setattr("compile_magic.tune.tuning.cores", lambda: cores)
    shell.run("model, x = nn.Linear(4, 4), torch.ones(4)")
    customary = [replace(to(name, 0.1), is_customary=True) for name in ("aot_eager", "eager")]
    _, trials = search("model(x)", more=customary, in_workers=True)
    assert trials["eager"].outcome in ("slower", "winner")


def test_a_trial_of_all_moves_at_once_may_be_checked_in_the_time_kept_for_profiles(
    shell, search, monkeypatch
):
    overtime, for_trials_s, checked = Search._in_overtime, Budget.for_trials_s, []

    def noting(self):
        running = (seat for seat, (own, _) in self._running.items() if own.is_all_at_once)
        checked.extend(seat for seat in running if seat.stage is RunStage.CHECKING)
        return overtime(self)

    def spent_once_checked(self, *, with_profiles=True, **_):
        return -1 if with_profiles and checked else for_trials_s(self)

    monkeypatch.setattr(Search, "_in_overtime", noting)
    monkeypatch.setattr(Budget, "for_trials_s", spent_once_checked)
    shell.run("model, x = nn.Linear(4, 4), torch.ones(4)")
    customary = [replace(to(name, 0.1), is_customary=True) for name in ("aot_eager", "eager")]
    _, trials = search("model(x)", more=customary, in_workers=True)
    assert checked
    assert trials["eager"].outcome in ("slower", "winner")
