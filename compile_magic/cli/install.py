"""``compile-magic install vscode``."""

from __future__ import annotations

import argparse

from compile_magic.cli import vscode
from compile_magic.cli.for_programs import Answer

SUMMARY = "Install the VS Code extension that ships in this package."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("what", choices=["vscode"])
    parser.add_argument(
        "--editor",
        metavar="COMMAND",
        help=f"The editor's command. Default: the first found of {', '.join(vscode.EDITORS)}.",
    )


def run(arguments: argparse.Namespace) -> Answer:
    print(vscode.install(arguments.editor))
    return Answer()
