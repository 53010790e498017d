"""``compile-magic show``: a saved report as text, or as a page."""

from __future__ import annotations

import argparse

from compile_magic.cli.for_programs import Answer, add_json_flag
from compile_magic.render.brief import brief_of
from compile_magic.report.files import load

SUMMARY = "Print a saved report, or turn it into a page."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("report", metavar="REPORT.json")
    parser.add_argument("--full", action="store_true", help="Print the whole report.")
    parser.add_argument("--code", action="store_true", help="The same, with the kernels' code.")
    parser.add_argument("--save", metavar="PATH", help="Write it as .html or .json instead.")
    add_json_flag(parser)


def run(arguments: argparse.Namespace) -> Answer:
    from compile_magic.render.text import render_brief, render_text

    report = load(arguments.report)
    if arguments.save is not None:
        report.save(arguments.save)
    elif arguments.full or arguments.code:
        print(render_text(report, code=arguments.code or None))
    elif not arguments.json:
        print(render_brief(report))
    return Answer(0, brief_of(report))
