"""``compile-magic bench``: one named model, or a script that is read as a cell."""

from __future__ import annotations

import argparse
import os

from compile_magic.cli import flags
from compile_magic.cli.for_programs import Answer, add_json_flag
from compile_magic.errors import SettingsError
from compile_magic.models.spec import ModelSpec
from compile_magic.report.files import check_destination
from compile_magic.runtime.progress_line import load_compiler
from compile_magic.settings import Settings

SUMMARY = "Time one model or script, eager against compiled, and check the answer."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "target",
        metavar="MODEL",
        help="timm:resnet50, torchvision:resnet18, hf:google-bert/bert-base-uncased or script.py",
    )
    flags.add_model_flags(parser)
    flags.add_settings(parser, without=("keep", "output", "use"))
    add_json_flag(parser)
    parser.epilog = "The exit status is 1 if nothing compiled and gave eager's answer."


def run(arguments: argparse.Namespace) -> Answer:
    settings, target = Settings.parse(flags.typed_settings(arguments)), arguments.target
    if settings.save is not None:
        check_destination(settings.save)
    if target.lower().endswith((".py", ".ipynb")) or os.path.isfile(target):
        if given := flags.model_flags_given(arguments):
            raise SettingsError(f"{given[0]} is for a named model. Set it in {target} itself.")
        from compile_magic.cli.script import bench_script

        result = bench_script(target, settings)
    else:
        spec = ModelSpec.parse(target).sized(**flags.sizes_of(arguments))
        if settings.module or settings.inputs or settings.vs:
            raise SettingsError("--module, --inputs and --vs are for a script. Leave them out.")
        load_compiler(quiet=settings.quiet)
        from compile_magic.cli.named import bench_named

        result = bench_named(spec, flags.setup_of(arguments), settings)
    from compile_magic.render.brief import brief_of
    from compile_magic.render.text import render_brief

    report = result.report
    try:
        if not (settings.quiet or arguments.json) and result.rank == 0:
            print(report if settings.full else render_brief(report))
    finally:
        if settings.save is not None and result.rank == 0:
            report.save(settings.save)
    return Answer(0 if report.variants[0].speedup is not None else 1, brief_of(report))
