"""A worker answers in order, its death or silence is an error, and only one at a time times."""

import functools
import os
import subprocess
import sys
import time

import psutil
import pytest

from compile_magic.workers.pool import run_jobs
from compile_magic.workers.worker import Lost, Worker

JOBS = """
import os, subprocess, sys, time

def lengths(line):
    while True:
        request = line.receive()
        print("noise", flush=True)
        if request == "die":
            print("last words", file=sys.stderr, flush=True)
            os._exit(3)
        time.sleep(60 * (request == "hang"))
        line.send(len(request))

def compiles(folder, line):  # in a child, as a C++ compiler is
    beats = f"while [ ! -e {folder}/done ]; do echo >> {folder}/beats; sleep 0.005; done"
    return subprocess.run(["sh", "-c", beats]).returncode

def times(folder, line, dies=False):
    while not (folder / "beats").exists():
        time.sleep(0.01)
    with line.alone():
        before = (folder / "beats").stat().st_size
        time.sleep(0.3)
        during = (folder / "beats").stat().st_size - before
        (folder / "done").touch()
        if dies:
            os.kill(os.getpid(), 9)
    return during

def pid(line):
    return os.getpid()
"""
needs_pausing = pytest.mark.skipif(os.name != "posix", reason="pausing needs SIGSTOP")


@pytest.fixture
def jobs(tmp_path, monkeypatch):
    (tmp_path / "some_jobs.py").write_text(JOBS)
    monkeypatch.syspath_prepend(tmp_path)
    yield __import__("some_jobs")
    del sys.modules["some_jobs"]


def test_it_answers_in_order_until_it_dies(jobs):
    worker = Worker(jobs.lengths)
    for request in (bytes(2**20), "ab", "die"):
        worker.send(request)
    assert [worker.receive(60), worker.receive(60)] == [2**20, 2]
    with pytest.raises(Lost) as caught:
        worker.receive(60)
    lost = caught.value
    assert (lost.how, lost.log, lost.timed_out) == ("status 3", "last words", False)


def test_a_silent_one_is_ended(jobs):
    (worker := Worker(jobs.lengths)).send("hang")
    with pytest.raises(Lost) as caught:
        worker.receive(0.05)
    assert (caught.value.timed_out, worker.is_alive) == (True, False)


@needs_pausing
def test_a_jobs_children_are_paused_while_another_times(jobs, tmp_path):
    both = [functools.partial(job, tmp_path) for job in (jobs.compiles, jobs.times)]
    compiles, times = sorted(run_jobs(both, at_once=2, timeout_s=60), key=lambda done: done.index)
    ((start_s, end_s),) = compiles.worker.pauses
    assert (times.result, compiles.result) == (0, 0)
    assert compiles.worker.active_s(start_s - 1, end_s + 1) == pytest.approx(2)


@needs_pausing
def test_a_job_that_dies_in_its_turn_frees_the_others(jobs, tmp_path):
    both = (
        functools.partial(jobs.compiles, tmp_path),
        functools.partial(jobs.times, tmp_path, dies=True),
    )
    results = {done.index: done.result for done in run_jobs(both, at_once=2, timeout_s=60)}
    assert (results[0], results[1].was_killed) == (0, True)


@needs_pausing
def test_stopping_early_leaves_no_process(jobs, tmp_path):
    before = psutil.Process().children()
    running = run_jobs([functools.partial(jobs.compiles, tmp_path), jobs.pid], at_once=2)
    assert next(running).result != os.getpid()
    assert psutil.Process().children() != before
    running.close()
    assert psutil.Process().children() == before


@needs_pausing
def test_a_worker_ends_with_the_process_that_started_it(jobs, tmp_path):
    code = (
        "import os, some_jobs\nfrom compile_magic.workers.worker import Worker\n"
        "(worker := Worker(some_jobs.lengths)).send('a'); worker.receive(); worker.send('hang')\n"
        "print(worker._process.pid, flush=True); os._exit(0)"
    )
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    pid = int(subprocess.check_output([sys.executable, "-c", code], env=env))
    for _ in range(600):
        if not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
            return
        time.sleep(0.05)
    pytest.fail("the worker lives on")
