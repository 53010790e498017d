"""Handlers for child processes, and for what the process hands down to them."""

from __future__ import annotations

import io
import os
import subprocess
from collections.abc import Callable
from typing import Any

from compile_magic.barrier.attempt import Attempt, Barrier, leaving_out, refusing
from compile_magic.barrier.changes import Moment
from compile_magic.barrier.left_out import Effect
from compile_magic.barrier.own_run import OwnRun
from compile_magic.barrier.stand_ins import Rule
from compile_magic.compiler.captured import Position

_FOLDER, _SETTINGS = None, "settings"


def _note_output(own_run: OwnRun, at: Position, result: Any, process: Any, *_: Any) -> None:
    if own_run.has_room(sum(len(part or "") for part in result)):
        own_run.add(("command", at), (*result, process.returncode))


class _NeverStarted(subprocess.Popen[Any]):
    """A process that has already ended, with the output that its line got in the own run."""

    def communicate(self, input: Any = None, timeout: float | None = None) -> tuple[Any, Any]:
        return self.stdout and self.stdout.read(), self.stderr and self.stderr.read()

    def wait(self, timeout: float | None = None) -> int:
        return self.poll()

    def poll(self) -> int:
        return int(self.returncode)

    def send_signal(self, sig: int) -> None:
        """Do nothing: there is no process to take the signal."""


def _popen(attempt: Attempt, process: Any, args: Any, *_: Any, **options: Any) -> None:
    attempt.leave_out(Effect.PROCESS)
    source, out, error, status = ("command", attempt.position), None, None, 0
    if attempt.barrier.own_run.answers.get(source):
        out, error, status = attempt.next_answer(source, Effect.PROCESS)
    is_text = any(map(options.get, ("text", "universal_newlines", "encoding", "errors")))
    stream: Callable[..., Any] = io.StringIO if is_text else io.BytesIO
    process.__class__ = _NeverStarted
    vars(process).update(args=args, pid=None, returncode=status)
    for name, content in (("stdin", None), ("stdout", out), ("stderr", error)):
        is_piped = options.get(name) == subprocess.PIPE
        setattr(process, name, (stream(content) if content else stream()) if is_piped else None)


def _start(attempt: Attempt, process: Any) -> None:
    """Start no ``multiprocessing.Process``, but give it an ended ``Popen`` to ask for status."""
    process._popen = subprocess.Popen.__new__(subprocess.Popen)
    _popen(attempt, process._popen, ())


class Settings:
    """The environment and the working folder. Native code reads them, so they really change."""

    def __init__(self, barrier: Barrier) -> None:
        self._changes = barrier.changes
        self._first: dict[str | None, str | None] = {}
        self._latest: dict[str | None, str | None] = {}
        barrier.undo.callback(self.follow, {})

    @staticmethod
    def _read(name: str | None) -> str | None:
        return os.getcwd() if name is _FOLDER else os.environ.get(name)

    def change(self, name: str | None, make: Callable[[], object]) -> None:
        self._first.setdefault(name, self._read(name))
        make()
        own = self._changes.changing(_SETTINGS, dict[str | None, str | None])
        own[name] = self._latest[name] = self._read(name)

    def follow(self, moment: Moment) -> None:
        """Restore the settings of a moment, except those that another thread has set since."""
        for name, value in (self._first | moment.get(_SETTINGS, {})).items():
            if value != self._latest[name] == self._read(name):
                self._latest[name] = value
                if name is _FOLDER:
                    os.chdir(value or ".")
                elif value is None:
                    del os.environ[name]
                else:
                    os.environ[name] = value


def _set_variable(attempt: Attempt, environ: Any, name: Any, *value: Any) -> None:
    settings = attempt.barrier.tool(Settings)
    settings.change(os.fsdecode(name), lambda: attempt.original(environ, name, *value))


def _change_folder(attempt: Attempt, path: Any) -> None:
    attempt.barrier.tool(Settings).change(_FOLDER, lambda: attempt.original(path))


def _signal(attempt: Attempt, target: int, number: int) -> None:
    if target == os.getpid():
        attempt.original(target, number)
    else:
        attempt.leave_out(Effect.PROCESS)


def _at_exit(attempt: Attempt, function: Any, /, *_: Any, **__: Any) -> Any:
    return function


_SHELLS = (
    "IPython.core.interactiveshell:InteractiveShell",
    "ipykernel.zmqshell:ZMQInteractiveShell",
)
"""The shells whose ``system`` method runs a cell's ``!`` lines."""
OWN_RUN_RULES = (Rule("subprocess:Popen", "communicate", _note_output),)
RULES = (
    Rule("subprocess:Popen", "__init__", _popen),
    Rule("multiprocessing.process:BaseProcess", "start", _start),
    Rule("multiprocessing.managers:BaseManager", "start", refusing(Effect.PROCESS)),
    Rule("os", "fork forkpty execv execve posix_spawn posix_spawnp", refusing(Effect.PROCESS)),
    Rule("os", "system", leaving_out(Effect.PROCESS, 0)),
    *(Rule(shell, "system", leaving_out(Effect.PROCESS)) for shell in _SHELLS),
    Rule("os", "kill killpg", _signal),
    Rule("os:_Environ", "__setitem__ __delitem__", _set_variable),
    Rule("os", "chdir", _change_folder),
    Rule("atexit", "register", _at_exit),
)
