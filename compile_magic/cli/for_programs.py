"""``--json``: one object on standard output, and nothing else."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TextIO

_STDOUT, _STDERR = 1, 2


@dataclass(frozen=True)
class Answer:
    """What a command hands back once it has printed its text."""

    status: int = 0
    data: Mapping[str, Any] | None = None
    """The object for ``--json``."""


class ScriptFailed(Exception):
    """The user's script failed, and has said so as it would without us."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status

    @classmethod
    def by_exit(cls, stop: SystemExit) -> ScriptFailed:
        """Read a failing exit as Python does: what is no number is printed, and is status 1."""
        if isinstance(stop.code, int):
            return cls(f"The script exited with status {stop.code}.", stop.code)
        print(stop.code, file=sys.stderr)
        return cls(str(stop.code), 1)


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--json",
        action="store_true",
        help="Print one small JSON object. All other output goes to standard error.",
    )


def failure(kind: str, message: str, status: int) -> Answer:
    """The answer of a command that has no result."""
    data = {"summary": message, "error": message, "error_kind": kind}
    return Answer(status, {**data, "findings": [], "variants": []})


@contextlib.contextmanager
def output_kept_for_json(*, for_good: bool) -> Iterator[Callable[[Answer], None]]:
    """Send all output to standard error, and give the function that prints the one object.

    Child processes and native code are sent there too. ``for_good`` is for a process that ends
    with the command: a script's threads and exit handlers may print after the object.
    """
    sys.stdout.flush()
    before, kept = sys.stdout, os.dup(_STDOUT)
    with contextlib.ExitStack() as stack:
        stream: TextIO = stack.enter_context(open(kept, "w", encoding="ascii"))
        os.dup2(_STDERR, _STDOUT)
        sys.stdout = sys.stderr
        if not for_good:
            stack.callback(os.dup2, kept, _STDOUT)
            stack.callback(setattr, sys, "stdout", before)
            stream = before

        def show(answer: Answer) -> None:
            if answer.data is not None and os.environ.get("RANK", "0") == "0":
                print(json.dumps(answer.data, allow_nan=False), file=stream, flush=True)

        yield show
