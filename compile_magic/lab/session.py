"""The notebook's side of the lab: its worker, and the edits that were tried."""

from __future__ import annotations

import atexit
import collections
import functools
import itertools
import os
import shutil
import tempfile
from dataclasses import dataclass, field, replace
from typing import Any

from compile_magic.compiler.inductor.edits import Edit
from compile_magic.compiler.inductor.wrapper import Definition
from compile_magic.errors import SettingsError, StepError, unknown
from compile_magic.lab.arena import LEAST_GUARD
from compile_magic.lab.messages import Load, Started, Task, Try, Unable
from compile_magic.lab.subject import call_of
from compile_magic.lab.worker import serve
from compile_magic.measure import arguments
from compile_magic.measure.tried import Fault, Given, Harm, Inputs, Subject, Tried
from compile_magic.runtime.progress import Progress, RunStage, Update, silent
from compile_magic.settings.lab import TrySettings
from compile_magic.workers.worker import Lost, Worker

_STAGES = {
    Task.BUILDING: Update(RunStage.BUILDING, "the edit"),
    Task.LAUNCHING: Update(RunStage.CHECKING),
    Task.COMPARING: Update(RunStage.CHECKING),
    Task.TIMING: Update(RunStage.TIMING),
}


@dataclass(frozen=True)
class Attempt:
    subject: Subject
    edit: Edit
    tried: Tried


@dataclass
class _Loading:
    """A subject that was sent to the worker."""

    subject: Subject
    given: Given
    refused: set[Inputs] = field(default_factory=set)


def _spoils_the_worker(tried: Tried) -> bool:
    """Whether its memory, its GPU context or a stray thread could fail the next edit."""
    if tried.left_threads and tried.passed is False:
        return True
    if tried.fault is None or tried.fault.harm in (Harm.DOES_NOT_BUILD, Harm.CHANGES_INPUT):
        return False
    is_contained = abs(tried.fault.offset_bytes) < LEAST_GUARD // 2
    return not (tried.fault.harm is Harm.WRITES_OUTSIDE and is_contained)


class Lab:
    def __init__(self) -> None:
        self._folder: str | None = None
        self._worker: Worker | None = None
        self._current: _Loading | None = None
        self._unanswered: collections.deque[_Loading] = collections.deque()
        self._started = Started(Task.PREPARING)
        self._by_name: dict[str, Attempt] = {}
        self._by_source: dict[str, Attempt] = {}
        self._offered: dict[str, Definition] = {}

    @property
    def folder(self) -> str:
        if self._folder is None:
            self._folder = tempfile.mkdtemp(prefix="compile-magic-lab-")
            atexit.register(self._close_in, os.getpid())
        return self._folder

    def warm(self, subject: Subject) -> None:
        """Have the worker get ready for edits of this kernel. It does not wait for that."""
        if self._worker is not None and not self._worker.is_alive and not self._unanswered:
            self._stop()  # it was idle for long
        known = (
            self._current if self._current and self._current.subject.is_same_as(subject) else None
        )
        if known is not None and self._worker is not None:
            return
        call = call_of(subject)
        given = Given(
            is_recorded=call.is_recorded,
            sampled=[buffer.name for buffer in call.buffers if buffer.is_sampled],
            has_integers=any("int" in buffer.dtype for buffer in call.buffers),
        )
        self._current = _Loading(subject, given, known.refused if known else set())
        self._worker = self._worker or Worker(functools.partial(serve, self.folder))
        self._unanswered.append(self._current)
        self._worker.send(
            Load(
                original=subject.original,
                call=call,
                threads=subject.environment.threads,
                refused=frozenset(self._current.refused),
            )
        )

    def _stop(self) -> None:
        if self._worker is not None:
            self._worker.stop()
        self._worker = None
        self._unanswered.clear()

    def _answer(self, progress: Progress) -> Any:
        """Wait for the worker's answer. On Lost, ``_started`` says what the worker was doing."""
        self._started = Started(Task.PREPARING)
        while self._worker is not None:
            message = self._worker.receive(self._started.limit_s)
            if not isinstance(message, Started):
                return message
            self._started = message
            progress(_STAGES.get(message.task, Update(RunStage.BUILDING, "the original")))
        raise ValueError("there is no worker")

    def _ready(self, subject: Subject, progress: Progress) -> _Loading:
        """Wait until the worker has this kernel, starting it again as often as that takes."""
        while True:
            self.warm(subject)
            if not self._unanswered and self._current is not None:
                return self._current
            loading, reason = self._unanswered[0], None
            try:
                answer = self._answer(progress)
                self._unanswered.popleft()
                reason = answer.reason if isinstance(answer, Unable) else None
            except Lost as lost:
                self._stop()
                if self._started.inputs in (None, Inputs.GIVEN):
                    ended = "gave no answer" if lost.timed_out else f"ended with {lost.how}"
                    reason = f"its process {ended}. {lost.last_words}".strip()
                elif self._started.inputs is not None:
                    loading.refused.add(self._started.inputs)
            if reason is not None and loading is self._current:
                advice = "" if loading.given.is_recorded else " Run it under %%compile_bench first."
                raise StepError(
                    f"The original {subject.kernel.name} does not run by itself, so no edit can be "
                    f"tried: {reason.rstrip('.')}.{advice}"
                )

    def _fault_of(self, lost: Lost) -> Fault:
        started, said = self._started, f"{lost.how}. {lost.last_words}".strip()
        if started.task is Task.BUILDING:
            message = "It took too long" if lost.timed_out else f"Its process ended with {said}"
            return Fault(harm=Harm.DOES_NOT_BUILD, message=message, detail=lost.log)
        if lost.timed_out:
            return Fault(harm=Harm.NEVER_ENDS, inputs=started.inputs, limit_s=started.limit_s)
        return Fault(harm=Harm.CRASHES, message=said, detail=lost.log, inputs=started.inputs)

    def _tried(self, subject: Subject, request: Try, progress: Progress) -> Tried:
        loading = self._ready(subject, progress)
        try:
            if self._worker is not None:
                self._worker.send(request)
            answer = self._answer(progress)
        except Lost as lost:
            self._stop()
            answer = Tried(fault=self._fault_of(lost))
        if not isinstance(answer, Tried):
            raise StepError(f"The edit could not be tried. {answer.reason}")
        return replace(answer, given=loading.given)

    def attempt(
        self,
        name: str,
        subject: Subject,
        text: str,
        settings: TrySettings,
        progress: Progress = silent,
    ) -> Attempt:
        """Build, check and time an edit, and keep it under its name for ``--use``."""
        last = self._by_name.pop(name, None)
        try:
            tried = self._tried(subject, Try(text, settings), progress)
        except BaseException:
            self._stop()
            raise
        if _spoils_the_worker(tried):
            self._stop()
        self.warm(subject)
        if last and last.subject.kernel.name == subject.kernel.name and settings.run is None:
            is_other = not last.edit.replaces(subject.original.definition)
            tried = replace(tried, earlier_run=last.subject.run if is_other else None)
        edit = Edit(name=name, original=subject.original, text=text, folder=self.folder)
        self._by_name[name] = attempt = Attempt(subject, edit, tried)
        if not tried.may_do_harm:
            self._by_source[edit.source] = attempt
        return attempt

    def behind(self, subject: Subject) -> Attempt | None:
        """The edit that a run's kernel is, if ``--use`` put it there."""
        return self._by_source.get(subject.original.definition.source)

    def free_name(self, subject: Subject) -> str:
        """A name that no edit has, and that no cell was offered for another kernel."""
        definition = subject.original.definition
        names = (f"edit{number if number > 1 else ''}" for number in itertools.count(1))
        unused = (name for name in names if name not in self._by_name)
        return next(n for n in unused if self._offered.setdefault(n, definition) == definition)

    def named(self, name: str) -> Attempt:
        if not self._by_name:
            raise SettingsError(
                f"No edit {name!r}. Open a kernel with `%edit_kernel KERNEL`, and run that cell."
            )
        if name not in self._by_name:
            raise SettingsError(unknown("edit", name, self._by_name))
        return self._by_name[name]

    def _close_in(self, process: int) -> None:
        if os.getpid() == process:  # not in a fork, such as a data loader's
            self.close()

    def close(self) -> None:
        self._stop()
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)
            atexit.unregister(self._close_in)
        self._folder = self._current = None
        self._by_name, self._by_source, self._offered = {}, {}, {}
        arguments.forget()


LAB = Lab()
