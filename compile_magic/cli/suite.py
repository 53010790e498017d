"""``compile-magic suite``: many models, for inference and training."""

from __future__ import annotations

import argparse
import os
import signal
import sys
import time
from pathlib import Path

from compile_magic.cli import flags
from compile_magic.cli.for_programs import Answer
from compile_magic.errors import SettingsError
from compile_magic.models.spec import ModelSpec
from compile_magic.settings import Settings
from compile_magic.settings.flags import flags_of
from compile_magic.suite.listing import SHIPPED, read_list
from compile_magic.suite.results import STEPS, Row
from compile_magic.suite.tables import as_text, result_cell

SUMMARY = "Benchmark a list of models, and write a page, JSON and CSV."

MAX_JOBS = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "models",
        nargs="*",
        metavar="MODEL_OR_LIST",
        help="Names, or files with one name a line. Default: the list that ships.",
    )
    parser.add_argument(
        "--out", default="compile-magic-suite", metavar="FOLDER", help="Default: %(default)s."
    )
    parser.add_argument("--only", choices=STEPS, help="Leave the other kind of step out.")
    parser.add_argument(
        "--jobs",
        type=int,
        default=1,
        metavar="N",
        help="Compile N models at once. Each is timed while the others are paused.",
    )
    parser.add_argument(
        "--model-timeout",
        type=float,
        default=1800,
        metavar="SECONDS",
        help="Give up on one model's step after this long. Default: %(default)s.",
    )
    parser.add_argument("--restart", action="store_true", help="Replace the folder's results.")
    parser.add_argument("--list", action="store_true", help="Print the models, and run nothing.")
    flags.add_model_flags(parser)
    one_run = [name for name, flag in flags_of(Settings).items() if flag.one_run]
    flags.add_settings(parser, without=(*one_run, "budget", "full", "profile", "stage", "timeout"))
    parser.epilog = "Run it again to resume. The exit status is 1 if any model does not pass."


def _specs(arguments: argparse.Namespace) -> list[ModelSpec]:
    specs: list[ModelSpec] = []
    for word in arguments.models or [str(SHIPPED)]:
        is_name = ":" in word and not os.path.exists(word) and not os.path.isabs(word)
        specs += [ModelSpec.parse(word)] if is_name else read_list(word)
    return list(dict.fromkeys(spec.or_sized(**flags.sizes_of(arguments)) for spec in specs))


def _interrupt_once(number: int, frame: object) -> None:
    """Raise KeyboardInterrupt only once: ``timeout`` signals twice, which would stop clean-up."""
    signal.signal(number, lambda *_: None)
    raise KeyboardInterrupt


def run(arguments: argparse.Namespace) -> Answer:
    typed, specs = flags.typed_settings(arguments), _specs(arguments)
    Settings.parse(typed)
    if not 1 <= arguments.jobs <= MAX_JOBS:
        raise SettingsError(f"--jobs takes a number from 1 to {MAX_JOBS}, not {arguments.jobs}.")
    if not arguments.model_timeout > 0:
        raise SettingsError(
            f"--model-timeout takes seconds above 0, not {arguments.model_timeout}."
        )
    if arguments.list:
        print("\n".join(spec.as_line() for spec in specs))
        return Answer()
    from compile_magic.suite.run import Suite

    folder, start_s = Path(arguments.out).expanduser(), time.monotonic()
    suite = Suite(folder, typed, flags.setup_of(arguments), restart=arguments.restart)
    tasks = [(spec, step) for spec in specs for step in STEPS if arguments.only in (None, step)]

    def announce(rows: list[Row]) -> None:
        results = "; ".join(result_cell(row).text for row in rows)
        done = f"{len(tasks) - suite.results.missing}/{len(tasks)}"
        lead = f"[{done}, {time.monotonic() - start_s:.0f} s] {rows[0].model}, {rows[0].step}"
        print(f"{lead}: {results}", file=sys.stderr, flush=True)

    # `timeout` and job schedulers send this, and the workers must not outlive us.
    before = signal.signal(signal.SIGTERM, _interrupt_once)
    try:
        suite.run(
            tasks, at_once=arguments.jobs, timeout_s=arguments.model_timeout, on_rows=announce
        )
    except KeyboardInterrupt:
        print(as_text(suite.results), flush=True)
        raise
    finally:
        signal.signal(signal.SIGTERM, before)
    print(f"{as_text(suite.results)}\n\nWrote suite.html, suite.json and suite.csv in {folder}.")
    return Answer(0 if all(row.passed for row in suite.results.rows) else 1)
