"""What ``%edit_kernel`` and ``%%try_kernel`` do once their flags are read."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from compile_magic.benchmark.history import HISTORY
from compile_magic.compiler.inductor.editable import cell_text
from compile_magic.explain.lab import explain_try
from compile_magic.explain.run import Run
from compile_magic.lab.session import LAB
from compile_magic.lab.subject import find, names_in, subject_in
from compile_magic.measure.tried import Subject
from compile_magic.report.files import check_destination
from compile_magic.report.model import Report
from compile_magic.runtime.progress_line import progress_line
from compile_magic.settings.lab import TrySettings


def _runs(wanted: Any, variables: Mapping[str, Any]) -> Iterator[Run]:
    """Yield the run that is named, or else every run, the latest first."""
    is_variable = isinstance(wanted, str) and wanted not in HISTORY.names()
    held = variables.get(wanted) if is_variable else None
    yield HISTORY.find(held if isinstance(held, Report) else wanted)
    if wanted is None:
        numbers = sorted({int(name) for name in HISTORY.names() if name.isdecimal()})
        yield from map(HISTORY.find, reversed(numbers[:-1]))


def _opened(run: Run, name: str) -> tuple[Subject, str, str]:
    """Return the original kernel, an edit's name and its text. ``--use``'s opens as its edit."""
    subject = subject_in(run, name)
    if (attempt := LAB.behind(subject)) is not None:
        return attempt.subject, attempt.edit.name, attempt.edit.text
    return subject, LAB.free_name(subject), cell_text(subject.original)


def offer(kernel: Any, wanted: Any, variables: Mapping[str, Any]) -> tuple[str, str | None]:
    """Return a ``%%try_kernel`` cell for a kernel, and a remark if others have the same name."""
    run, name = find(str(getattr(kernel, "name", kernel)), _runs(wanted, variables))
    subject, label, text = _opened(run, name)
    LAB.warm(subject)
    latest, _ = find(name, _runs(None, variables))
    pinned = f" --run {run.report.number}" if latest.report.number != run.report.number else ""
    others = [other for other in names_in(run) if other.startswith(f"{name}:")]
    remark = f"This is the first kernel of that name. For another, give {' or '.join(others)}."
    return f"%%try_kernel {label} --replaces {name}{pinned}\n{text}", remark if others else None


def try_cell(shell: Any, name: str, text: str, settings: TrySettings, first_line: int) -> Report:
    if settings.save is not None:
        check_destination(settings.save)
    subject, *_ = _opened(*find(settings.replaces or "", _runs(settings.run, shell.user_ns)))
    with progress_line(shell, quiet=settings.quiet) as progress:
        attempt = LAB.attempt(name, subject, text, settings, progress)
    return explain_try(name, subject, text, attempt.tried, first_line)
