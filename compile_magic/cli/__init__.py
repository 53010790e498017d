"""The ``compile-magic`` command. Only the commands that need torch import it."""

from __future__ import annotations

import argparse
import io
import itertools
import os
import re
import shlex
import sys
from collections.abc import Sequence
from typing import NoReturn

from compile_magic import __version__
from compile_magic.cli import bench, compare, doctor, install, show, suite
from compile_magic.cli.for_programs import Answer, ScriptFailed, failure, output_kept_for_json
from compile_magic.errors import CompileMagicError, SettingsError, first_line, unknown

USAGE_ERROR = 2
INTERRUPTED = 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.print_usage(sys.stderr)
        raise SettingsError(message)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="compile-magic",
        description="Does torch.compile make this model faster, and is the answer still right?",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in (bench, show, compare, suite, doctor, install):
        name, summary = command.__name__.rpartition(".")[2], command.SUMMARY
        own = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.add_arguments(own)
        own.set_defaults(run=command.run, usage=own.format_usage)
    return parser


def _not_understood(word: str, flags: list[str]) -> str:
    if word.startswith("-"):
        return unknown("flag", word.partition("=")[0], flags)
    return f"{word!r} is one word too many. Put quotes around a value with spaces."


def _refused(kind: str, message: str, status: int) -> Answer:
    print(f"compile-magic: {message}", file=sys.stderr)
    return failure(kind, message, status)


def _answer(words: list[str]) -> Answer:
    try:
        end = words.index("--") if words[:1] == ["bench"] and "--" in words else len(words)
        arguments, extra = _parser().parse_known_args(words[:end])
        arguments.rest = words[end + 1 :]
        if extra:
            message = _not_understood(extra[0], re.findall(r"--[\w-]+", arguments.usage()))
            if words[0] == "bench" and (arguments.m or arguments.target.endswith(".py")):
                message += f" The script's own arguments go after --, as in: -- {shlex.join(extra)}"
            raise SettingsError(message)
        answer: Answer = arguments.run(arguments)
    except CompileMagicError as error:
        return _refused("input", str(error), USAGE_ERROR)
    except ScriptFailed as error:
        return failure("script", str(error), error.status)
    except KeyboardInterrupt:
        return _refused("interrupted", "interrupted.", INTERRUPTED)
    return answer


def _answer_in_json(words: list[str], *, ends_the_process: bool) -> Answer:
    with output_kept_for_json(for_good=ends_the_process) as show:
        try:
            answer = _answer(words)
        except Exception as error:
            show(failure("internal", first_line(error), 1))
            raise
        show(answer)
    return answer


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. The exit status is 0 for success, 1 for a bad result and 2 for bad input."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a Windows pipe has no code for an arrow
        sys.stdout.reconfigure(errors="replace")
    words = list(sys.argv[1:] if argv is None else argv)
    own = set(itertools.takewhile("--".__ne__, words))
    try:
        if "--json" in own and not own & {"-h", "--help"}:
            return _answer_in_json(words, ends_the_process=argv is None).status
        status = _answer(words).status
        sys.stdout.flush()
    except BrokenPipeError:  # as under `| head`; Python would complain again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return status
