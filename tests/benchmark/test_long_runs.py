"""A compile that hangs or is stopped, and a step that is slow."""

import os
import subprocess
import sys
import textwrap

import pytest

from tests.training.models import EAGER


@pytest.mark.slow
def test_a_compile_that_hangs_is_stopped_and_its_phase_named(shell):
    shell.run("import time\ndef hangs(graph, inputs): time.sleep(600)\nx = torch.ones(3)")
    report = shell.bench(
        "x.sin() + 1", "--backend hangs,eager --compile-timeout 2 --repeat 2"
    ).report
    working, stopped = report.variants
    assert (working.status, stopped.status) == ("ok", "failed")
    assert "at its time limit, in the backend" in stopped.error
    assert "--compile-timeout" in stopped.error


@pytest.mark.slow
def test_a_slow_step_is_announced_and_called_little(shell):
    shell.run("""
        import io, time
        calls = io.StringIO()
        @torch.compiler.disable
        def wait():
            time.sleep(1.0)
            calls.write(".")
        def f(x):
            wait()
            if not torch.compiler.is_compiling():
                time.sleep(0.25)
            return x.sin()
    """)
    ran = shell.bench("f(torch.ones(3))", "--backend eager")
    assert ran.variant.verdict == "faster"
    assert "One step takes 1.2" in ran.text
    assert "--no-profile" in ran.text
    assert shell["calls"].tell() <= 19


def test_a_quick_step_has_no_forecast(shell):
    assert "One step takes" not in shell.bench("torch.ones(3).sin() + 1", EAGER).text


STOPPED = """
import contextlib, os, signal, sys, threading, time, psutil, torch, compile_magic

def stop_at(name):
    while True:
        time.sleep(0.02)
        with contextlib.suppress(psutil.Error):
            if any(name in " ".join(p.cmdline()) for p in psutil.Process().children(True)):
                return os.killpg(os.getpid(), signal.SIGINT)

device, helper = sys.argv[1], {"cpu": "cc1plus", "cuda": "compile_worker"}[sys.argv[1]]
x, quick = torch.ones(8, 8, device=device), {"repeat": 2, "profile": False}
def f(x): return (x.tanh() + 2).amin(0).exp(), (x @ x).cos().sum(1)
if device == "cpu":
    compile_magic.bench(torch.cos, x, **quick)  # the next g++ then builds a kernel
threading.Thread(target=stop_at, args=[helper], daemon=True).start()
try:
    compile_magic.bench(f, x, **quick)
except KeyboardInterrupt:
    print("stopped")
print(compile_magic.bench(f, x, **quick).variants[0].status)
"""


@pytest.mark.slow
def test_a_stop_that_also_kills_the_compiler_leaves_the_next_run_working(device, tmp_path):
    (script := tmp_path / "stopped.py").write_text(textwrap.dedent(STOPPED))
    done = subprocess.run(
        [sys.executable, script, device],
        env=os.environ
        | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "TORCHINDUCTOR_COMPILE_THREADS": "2"},
        start_new_session=True,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.stdout.split() == ["stopped", "ok"], done.stderr[-3000:]
