"""The ``compile-magic`` command. Only the commands that need torch import it."""

from __future__ import annotations

import argparse
import io
import os
import re
import sys
from collections.abc import Sequence

from compile_magic import __version__
from compile_magic.cli import bench, compare, doctor, install, show, suite
from compile_magic.errors import CompileMagicError, SettingsError, unknown

USAGE_ERROR = 2
INTERRUPTED = 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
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


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. The exit status is 0 for success, 1 for a bad result and 2 for bad input."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a Windows pipe has no code for an arrow
        sys.stdout.reconfigure(errors="replace")
    arguments, extra = _parser().parse_known_args(argv)
    try:
        if extra:
            known = re.findall(r"--[\w-]+", arguments.usage())
            raise SettingsError(_not_understood(extra[0], known))
        status: int = arguments.run(arguments)
        sys.stdout.flush()
    except CompileMagicError as error:
        print(f"compile-magic: {error}", file=sys.stderr)
        return USAGE_ERROR
    except KeyboardInterrupt:
        print("compile-magic: interrupted.", file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:  # as under `| head`; Python would complain again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return status
