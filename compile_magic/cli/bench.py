"""``compile-magic bench``: one named model, or a script."""

from __future__ import annotations

import argparse
import os
from typing import TYPE_CHECKING

from compile_magic.cli import flags
from compile_magic.cli.for_programs import Answer, ScriptFailed, add_json_flag
from compile_magic.cli.script import Program, bench_script
from compile_magic.errors import SettingsError
from compile_magic.models.spec import ModelSpec
from compile_magic.report.files import check_destination
from compile_magic.runtime.progress_line import load_compiler
from compile_magic.settings import Settings

if TYPE_CHECKING:
    from compile_magic.benchmark.method import Result

SUMMARY = "Time one model or script, eager against compiled, and check the answer."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "target",
        metavar="MODEL",
        help="timm:resnet50, torchvision:resnet18, hf:google-bert/bert-base-uncased or script.py",
    )
    parser.add_argument("-m", action="store_true", help="MODEL is a module, as for python -m.")
    flags.add_model_flags(parser)
    flags.add_settings(parser, without=("keep", "output", "use"))
    add_json_flag(parser)
    parser.epilog = (
        "Words after -- go to the script. The exit status is the script's if it fails, and else 1 "
        "if nothing compiled and gave eager's answer."
    )


def _of_a_model(arguments: argparse.Namespace, settings: Settings) -> Result:
    spec = ModelSpec.parse(arguments.target).sized(**flags.sizes_of(arguments))
    if settings.module or settings.inputs or settings.vs:
        raise SettingsError("--module, --inputs and --vs are for a script. Leave them out.")
    if settings.patch or settings.stop or arguments.rest:
        raise SettingsError("--patch, --stop and words after -- are for a script. Leave them out.")
    load_compiler(quiet=settings.quiet)
    from compile_magic.cli.named import bench_named

    return bench_named(spec, flags.setup_of(arguments), settings)


def run(arguments: argparse.Namespace) -> Answer:
    settings, target = Settings.parse(flags.typed_settings(arguments)), arguments.target
    # A script may change the working folder.
    saved = None
    if settings.save is not None:
        check_destination(saved := os.path.abspath(os.path.expanduser(settings.save)))
    answers: list[Answer] = []

    def deliver(result: Result) -> None:
        from compile_magic.render.brief import brief_of
        from compile_magic.render.text import render_brief

        report = result.report
        answers.append(Answer(int(report.variants[0].speedup is None), brief_of(report)))
        try:
            if not (settings.quiet or arguments.json) and result.rank == 0:
                print(report if settings.full else render_brief(report), flush=True)
        finally:
            if saved and result.rank == 0:
                report.save(saved)

    if not (arguments.m or target.lower().endswith((".py", ".ipynb")) or os.path.isfile(target)):
        deliver(_of_a_model(arguments, settings))
        return answers[0]
    if given := flags.model_flags_given(arguments):
        raise SettingsError(f"{given[0]} is for a named model. Give {target} its own after --.")
    try:
        bench_script(Program(target, arguments.rest, arguments.m), settings, deliver)
    except ScriptFailed as error:
        if not answers:
            raise
        data = {**(answers[0].data or {}), "error": str(error), "error_kind": "script"}
        return Answer(error.status, data)
    return answers[0]
