"""A cell's whole benchmark, for a notebook and a script alike: run it once, then measure it."""

from __future__ import annotations

import ast
import collections
from contextlib import AbstractContextManager
from typing import Any

from compile_magic.backends.choose import configs_of
from compile_magic.benchmark.method import Result
from compile_magic.benchmark.use import with_edits
from compile_magic.cell.plain_run import PlainRun
from compile_magic.cell.rerun import Reruns
from compile_magic.running.dispatch import run_as_asked
from compile_magic.runtime.progress import Progress
from compile_magic.settings import Settings
from compile_magic.step.definition import Step, StepSource


def _defines(tree: ast.Module, name: str) -> bool:
    return any(
        name in (getattr(node, "name", None), getattr(node, "asname", None))
        or (isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Store))
        for node in ast.walk(tree)
    )


class CellBench:
    """Making one refuses bad settings. Then call ``execute``, and then ``measure``."""

    def __init__(
        self, plain: PlainRun, settings: Settings, namespace: dict[str, Any], local: dict[str, Any]
    ) -> None:
        self._plain, self._settings = plain, settings
        self._lookup = collections.ChainMap(local, namespace).get
        # A backend that the cell itself defines can be looked up only after it has run.
        configs_of(settings, lambda n: print if _defines(plain.cell.tree, n) else self._lookup(n))
        with_edits([], settings.use)
        self._reruns = Reruns(plain, settings.sweep, namespace, local) if settings.sweep else None

    def execute(self, flags: int = 0) -> None:
        """The one plain run. The cell's errors pass through."""
        (self._reruns.execute_plain if self._reruns else self._plain.execute)(flags)

    def measure(self, progress: Progress) -> Result:
        settings, configs = self._settings, configs_of(self._settings, self._lookup)
        configs = with_edits(configs, settings.use)
        if self._reruns is not None:
            self._reruns.find_step(settings)
        source = StepSource(lambda: self._plain.step(settings), self._step_at)
        return run_as_asked(source, settings, configs, progress)

    def _step_at(self, value: Any) -> AbstractContextManager[Step]:
        if self._reruns is None:
            raise ValueError("only a sweep reruns the cell")
        return self._reruns.step_at(value, self._settings)
