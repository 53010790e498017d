"""Measure what was found in a running program, and add its loop, and a patch, to the report."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

from compile_magic.backends.config import Config
from compile_magic.benchmark.method import Result
from compile_magic.cell.plain_run import PlainRun
from compile_magic.compiler.features import Unavailable
from compile_magic.errors import StepError
from compile_magic.explain.benchmark import explain
from compile_magic.explain.loop import DATA_BOUND
from compile_magic.loop import loaders
from compile_magic.loop.account import account_of
from compile_magic.loop.finder import Found
from compile_magic.loop.homes import Home, home_of
from compile_magic.loop.patch import CannotPatch, patch_for
from compile_magic.loop.places import Scope
from compile_magic.loop.step import call_of, step_of
from compile_magic.loop.stream import stream_of
from compile_magic.measure.looped import Looped, NoPatch, Patched
from compile_magic.measure.measurements import Measurements
from compile_magic.report.files import writable
from compile_magic.running.dispatch import run_as_asked
from compile_magic.runtime.files import write_whole
from compile_magic.runtime.progress import Progress, RunStage, Update
from compile_magic.settings import Settings
from compile_magic.step.definition import Step, StepSource
from compile_magic.step.source import Source


@dataclass
class WholeRun:
    plain: PlainRun
    settings: Settings
    configs: Sequence[Config]
    progress: Progress
    folder: str | None
    """For a script, the folder in which it was started; None for a cell."""
    _source: Source | None = None

    def _measured(self, source: StepSource, shapes: Iterable[tuple[Any, ...]] = ()) -> Result:
        @contextlib.contextmanager
        def noted() -> Iterator[Step]:
            with source.as_given() as step:
                self._source = step.source
                yield replace(step, shapes_in_loop=frozenset(shapes))

        noting = replace(source, as_given=noted)
        return run_as_asked(noting, self.settings, self.configs, self.progress)

    def _of_a_pass(self, found: Found, as_a_cell: StepSource) -> Result:
        def measured(as_given: Callable[[], AbstractContextManager[Step]]) -> Result:
            shapes = found.watched.shapes if found.watched else ()
            return self._measured(replace(as_a_cell, as_given=as_given), shapes)

        if (kept := found.kept) is None:
            return self._measured(as_a_cell)
        try:
            return measured(lambda: step_of(kept, self.plain, found.only))
        except StepError as error:
            cause = error
        return measured(lambda: call_of(kept, self.plain, found.only, cause))

    def _account(self, found: Found, result: Result) -> Looped | None:
        watch, run = found.watched, result.measurements
        if watch is None or not watch.passes:
            return None
        timed = {line for filename, line in run.step.lines if filename == watch.loop.scope.filename}
        if found.kept is None and timed.isdisjoint(watch.plan.work):
            return None
        on_device = run.step.on_accelerator
        looped = account_of(watch, timed, evaluates=found.evaluates, on_accelerator=on_device)
        loader = loaders.main_one(watch)
        is_data_bound = looped.time_s("data") >= DATA_BOUND * looped.time_s()
        if self.settings.tune and loader is not None and is_data_bound:
            self.progress(Update(RunStage.TRYING_LOADERS))
            rest_s = looped.time_s() - looped.time_s("data")
            trials = loaders.trials_of(loader, rest_s, on_accelerator=on_device)
            looped = replace(looped, loader_trials=trials)
        if watch.is_stream and result.config and _why_not(run) is None:
            asked = result.config, self.settings, self.progress
            stream = stream_of(watch, self.plain, found.only, *asked)
            looped = replace(looped, stream=stream)
        return looped

    def _patched(self, path: str, run: Measurements, home: Home, scope: Scope) -> Patched:
        stream = run.loop.stream if run.loop else None
        problem = NoPatch.NOT_RIGHT if stream and stream.compiled is None else _why_not(run)
        if problem is not None:
            return Patched(path, problem)
        try:
            diff = patch_for(run.variants[0].code, home, scope, self._source, self.folder or ".")
        except CannotPatch as error:
            return Patched(path, error.reason)
        write_whole(writable(self._in_folder(path)), diff)
        return Patched(path)

    def _in_folder(self, path: str) -> str:
        return os.path.join(self.folder or "", os.path.expanduser(path))

    def _home_of_a_cell(self, run: Measurements) -> Home:
        cell = self.plain.cell
        scope = Scope(cell.filename, cell.source, cell.tree, cell.tree)
        lines = [line for name, line in run.step.lines if name == cell.filename]
        line = self._source.first_line if self._source else min(lines, default=0)
        return Home(scope, scope.starts.get(line, cell.tree.body[-1].lineno))

    def result(
        self, found: Found | None, as_a_cell: StepSource, lost: Sequence[Unavailable]
    ) -> Result:
        """``as_a_cell`` gives the step where no pass of a loop was kept."""
        result = self._of_a_pass(found, as_a_cell) if found else self._measured(as_a_cell)
        if result.report.sweep or not (found or lost or self.settings.patch):
            return result
        run = replace(result.measurements, loop=self._account(found, result) if found else None)
        run = replace(run, unavailable=(*run.unavailable, *lost))
        if found is not None and found.kept is not None:
            callers, lines = found.kept.callers, (n for v in run.variants for n in v.code.lines)
            home = home_of(lines, callers, runs_afresh=self.folder is not None)
            scope, run = callers[0].place.scope, _spelled_for(run, home)
            if self.folder is not None or home.scope.is_function:
                run = replace(run, code_before=(home.scope.filename, home.line))
        else:
            home = self._home_of_a_cell(run)
            scope = home.scope
        if self.settings.patch is not None and result.rank == 0:
            run = replace(run, patched=self._patched(self.settings.patch, run, home, scope))
        return replace(result, run=explain(run), measurements=run)


def _why_not(run: Measurements) -> NoPatch | None:
    """Why the first variant is not one to use, if it is not."""
    first = run.variants[0]
    if run.tuning is not None and run.tuning.winner is None:
        return NoPatch.NO_WINNER
    return NoPatch.NOT_RIGHT if not first.is_correct or first.hits_recompile_limit else None


def _spelled_for(run: Measurements, home: Home) -> Measurements:
    codes = (replace(v.code, lines=tuple(map(home.spelled, v.code.lines))) for v in run.variants)
    variants = tuple(replace(v, code=code) for v, code in zip(run.variants, codes, strict=True))
    return replace(run, variants=variants)
