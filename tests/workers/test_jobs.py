"""Jobs run side by side, but only one is awake while it times."""

import os
import sys
from pathlib import Path

import pytest

import compile_magic
from compile_magic.workers.jobs import run_jobs

pytestmark = pytest.mark.skipif(os.name != "posix", reason="pausing needs SIGSTOP")

ENV = {"PYTHONPATH": str(Path(compile_magic.__file__).parents[1])}
WORKER = """
import os, pathlib, subprocess, sys, time
from compile_magic.workers.turns import Turns

turns = Turns()
role, folder = turns.request
beats, done = pathlib.Path(folder, "beats"), pathlib.Path(folder, "done")
print("a library's chatter")
BEAT = f'''
import os, time
while not os.path.exists({str(done)!r}):
    with open({str(beats)!r}, "a") as file: file.write(".")
    time.sleep(0.005)
'''

def beats_during_a_turn():
    while not beats.exists():
        time.sleep(0.01)
    turns.take()
    if role == "dies":
        done.touch()
        os.kill(os.getpid(), 9)
    before = beats.stat().st_size
    time.sleep(0.3)
    during = beats.stat().st_size - before
    done.touch()
    return during

if role == "compiles":  # in a child, as a C++ compiler is
    turns.finish(lambda: subprocess.run([sys.executable, "-c", BEAT]).returncode)
elif role == "pid":
    turns.finish(os.getpid)
else:
    turns.finish(beats_during_a_turn)
"""


def jobs(folder, *roles, **options):
    requests = [[role, str(folder)] for role in roles]
    options = {"at_once": 2, "timeout_s": 60, "env": ENV} | options
    return run_jobs([sys.executable, "-c", WORKER], requests, **options)


def test_a_jobs_children_are_paused_while_another_times(tmp_path):
    done = {job.request[0]: job for job in jobs(tmp_path, "compiles", "times")}
    assert (done["times"].result, done["compiles"].result) == (0, 0)
    ((start_s, end_s),) = done["compiles"].pauses
    assert done["compiles"].active_s(start_s - 1, end_s + 1) == pytest.approx(2)


def test_a_job_that_dies_in_its_turn_frees_the_others(tmp_path):
    done = {job.request[0]: job for job in jobs(tmp_path, "compiles", "dies")}
    assert "signal 9" in done["dies"].error
    assert (done["compiles"].result, done["compiles"].error) == (0, None)


def test_stopping_early_leaves_no_process(tmp_path):
    psutil = pytest.importorskip("psutil")
    before = psutil.Process().children()
    running = jobs(tmp_path, "compiles", "pid")
    assert next(running).result != os.getpid()
    assert psutil.Process().children() != before
    running.close()
    assert psutil.Process().children() == before
