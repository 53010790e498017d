"""The errors that a user can mend. Each message names the cause and the fix."""

from __future__ import annotations

import difflib
import linecache
from collections.abc import Iterable


class CompileMagicError(Exception):
    """Shown as a message, with no traceback, by the magics and the command line."""


class SettingsError(CompileMagicError, ValueError):
    """A flag or setting is unknown, or has a value that cannot be used."""


class StepError(CompileMagicError, ValueError):
    """There is no step to time, or no way to choose one."""


class EffectError(StepError):
    """A repeat cannot go on without changing something outside the process."""

    def __init__(self, position: tuple[str, int], cause: str = "") -> None:
        super().__init__(position, cause)
        self.position, self.cause = position, cause

    def __str__(self) -> str:
        line = linecache.getline(*self.position).strip()[:200] or "{}, line {}".format(
            *self.position
        )
        cause = f" ({self.cause})" if self.cause else ""
        return (
            "The step cannot be repeated without this line, and the line must not be repeated, "
            f"since it reaches outside the process{cause}:\n\n    {line}\n\n"
            "Move it out of the step, and pass in what it gives as an argument."
        )


class ReadBackError(EffectError):
    """A repeat reads what was dropped as never read. From now on it is kept."""


class ReportError(CompileMagicError, ValueError):
    """A report cannot be found, read or written."""


class RankError(CompileMagicError, RuntimeError):
    """Another process of a distributed run failed, or went silent."""


def unknown(kind: str, name: str, valid: Iterable[str]) -> str:
    """Say that there is no such name, and give the nearest valid one."""
    names = sorted(valid)
    if nearest := difflib.get_close_matches(name, names, n=1, cutoff=0.6):
        return f"No {kind} {name!r}. Did you mean {nearest[0]!r}?"
    choices = f" Choose from: {', '.join(names)}." if 0 < len(names) <= 30 else ""
    return f"No {kind} {name!r}.{choices}"


def first_line(error: BaseException) -> str:
    """An error's type and the start of its message."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__


def add_note(error: BaseException, text: str) -> None:
    """``error.add_note``, which Python 3.10 lacks. The magics and the command show the notes."""
    vars(error).setdefault("__notes__", []).append(text)
