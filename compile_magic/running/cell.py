"""A cell's whole benchmark, for a notebook and a script alike: run it once, and measure it."""

from __future__ import annotations

import ast
import collections
import contextlib
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from compile_magic.backends.choose import configs_of
from compile_magic.benchmark.method import Result
from compile_magic.benchmark.use import with_edits
from compile_magic.cell.plain_run import PlainRun
from compile_magic.cell.rerun import Reruns
from compile_magic.loop.finder import Finder, Found
from compile_magic.report.files import writable
from compile_magic.running.whole_run import WholeRun
from compile_magic.runtime.progress import Progress
from compile_magic.settings import Settings
from compile_magic.step.definition import Step, StepSource


def _defines(tree: ast.Module, name: str) -> bool:
    return any(
        name in (getattr(node, "name", None), getattr(node, "asname", None))
        or (isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Store))
        for node in ast.walk(tree)
    )


class Stopped(SystemExit):
    """Ends the program for ``--stop``. Its ``finally`` blocks run, as on any exit."""


class CellBench:
    """Making one refuses bad settings. Then call ``execute``, and then ``finish``.

    ``deliver`` gets the result as soon as it is known, which may be while the program runs.
    ``folder`` is where a script was started; a cell has none.
    """

    def __init__(
        self,
        plain: PlainRun,
        settings: Settings,
        local: dict[str, Any],
        progress: Callable[[], AbstractContextManager[Progress]],
        deliver: Callable[[Result], None],
        folder: str | None = None,
    ) -> None:
        self._plain, self._settings, self._folder = plain, settings, folder
        self._progress, self._deliver = progress, deliver
        self._lookup = collections.ChainMap(local, plain.namespace).get
        # A backend that the cell itself defines can be looked up only after it has run.
        configs_of(settings, lambda n: print if _defines(plain.cell.tree, n) else self._lookup(n))
        with_edits([], settings.use)
        if settings.patch is not None:
            writable(settings.patch)
        swept = settings.sweep
        self._reruns = Reruns(plain, swept, plain.namespace, local) if swept else None
        self._finder: Finder | None = None
        if not (swept or settings.inputs or settings.vs):
            self._finder = Finder(plain, settings.module, self._pause, is_script=folder is not None)
        self._streams = sys.stdout, sys.stderr
        self._is_done = False
        self._error: Exception | None = None

    def execute(self, flags: int = 0) -> None:
        """The one plain run. The cell's errors pass through."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(contextlib.suppress(Stopped))
            if self._finder is not None:
                stack.enter_context(self._finder.watching())
            (self._reruns.execute_plain if self._reruns else self._plain.execute)(flags)

    def finish(self) -> None:
        """Measure, unless that was done during the run. An error from then is raised now."""
        if self._error is not None:
            raise self._error
        if not self._is_done:
            self._measure(self._finder.at_the_end() if self._finder else None)

    def close(self) -> None:
        """Let go of the program's objects now, and not at the next collection of cycles."""
        if self._finder is not None:
            self._finder.forget()
        self._finder = self._error = None

    def _pause(self, found: Found) -> None:
        self._is_done = True
        try:
            with self._plain.paused():
                self._measure(found)
        except Exception as error:  # whatever we fail at, the program must go on
            self._error = error
        if self._settings.stop:
            raise Stopped

    def _measure(self, found: Found | None) -> None:
        settings, configs = self._settings, configs_of(self._settings, self._lookup)
        configs = with_edits(configs, settings.use)
        if self._reruns is not None:
            self._reruns.find_step(settings)
        source = StepSource(lambda: self._plain.step(settings), self._step_at)
        out, err = self._streams  # the program may have sent its own to a log
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            with self._progress() as progress:
                run = WholeRun(self._plain, settings, configs, progress, self._folder)
                result = run.result(found, source, self._finder.unavailable if self._finder else ())
            self._deliver(result)

    def _step_at(self, value: Any) -> AbstractContextManager[Step]:
        if self._reruns is None:
            raise ValueError("only a sweep reruns the cell")
        return self._reruns.step_at(value, self._settings)
