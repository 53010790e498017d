"""On a CPU, make each compiled graph's first call in a fork first, where a crash does no harm.

The compile itself stays in this process, so its time and its cache hits are the user's own.
"""

from __future__ import annotations

import contextlib
import faulthandler
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator

import torch

from compile_magic.backends.protocol import CompiledRunner
from compile_magic.barrier.attempt import THREAD
from compile_magic.compiler.features import optional
from compile_magic.compiler.inductor import first_call
from compile_magic.state.modes import Modes
from compile_magic.workers.worker import Lost


class Crash(RuntimeError):
    """Compiled code ended the fork in which it was tried."""


def _as_the_fork(work: Callable[[], object], log: int) -> None:
    import resource

    modes, barrier = Modes.current(), THREAD.barrier

    def run() -> None:
        THREAD.barrier = barrier
        with contextlib.suppress(BaseException), modes.applied():  # the real call will raise it
            torch.set_num_threads(modes.values["threads"])
            with torch.compiler.set_stance("force_eager"):  # a fork must not start to compile
                work()

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.disable()
    os.dup2(log, 1)
    os.dup2(log, 2)
    # In the thread that forked, OpenMP would wait for a team that was left in the parent.
    (thread := threading.Thread(target=run)).start()
    thread.join()


def _crash_of(work: Callable[[], object], limit_s: float) -> Lost | None:
    """None also if that cannot be told: there is no memory for a fork, or it hangs on a lock."""
    with tempfile.TemporaryFile() as log:
        try:
            child = os.fork()
        except OSError:
            return None
        if child == 0:
            try:
                _as_the_fork(work, log.fileno())
            finally:
                os._exit(0)
        end_s, ended, status = time.monotonic() + limit_s, 0, 0
        try:
            while not ended and time.monotonic() < end_s:
                time.sleep(0.002)
                ended, status = os.waitpid(child, os.WNOHANG)
        finally:
            if not ended:
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
        log.seek(0)
        lines = log.read(2**16).decode(errors="replace").splitlines()
    said = next((line for line in lines if "what():" in line), "".join(lines[-1:]))
    code = os.waitstatus_to_exitcode(status)
    return None if code in (0, -signal.SIGKILL, -signal.SIGINT) else Lost(code, said)


class Rehearsal:
    """``step_s`` is what the eager step takes."""

    def __init__(self, runner: CompiledRunner, step_s: float) -> None:
        self._runner, self._limit_s = runner, 5 + 5 * step_s
        self.spent_s = 0.0

    def _rehearse(self, call: Callable[[], object]) -> None:
        start_s = time.perf_counter()
        crash = _crash_of(call, self._limit_s)
        self.spent_s += time.perf_counter() - start_s
        if crash and not _crash_of(lambda: torch.ones(2**16).sin(), self._limit_s):
            said = crash.last_words.removeprefix("what():").strip()
            raise Crash(f"The compiled code would end the process with {crash.how}. {said}".strip())

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        prepared, config = self._runner.prepared, self._runner.config
        is_alone = prepared.ranks.size == 1 and not prepared.eager_run.has_collective
        with contextlib.ExitStack() as stack:
            if sys.platform == "linux" and is_alone and not prepared.accelerators:
                with optional("Outliving a crash", self._runner.capture.unavailable):
                    stack.enter_context(first_call.of_inductors_graphs(self._rehearse))
                    if config.backend not in ("inductor", "eager", "aot_eager"):
                        stack.enter_context(first_call.of_any_backends_graphs(self._rehearse))
            yield
