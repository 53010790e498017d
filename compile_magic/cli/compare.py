"""``compile-magic compare``: has the compiled model got worse since an earlier report?"""

from __future__ import annotations

import argparse
import math

from compile_magic.cli.for_programs import Answer, add_json_flag
from compile_magic.errors import ReportError
from compile_magic.render.budget import printable
from compile_magic.render.comparison import Comparison, comparison_data, comparison_text
from compile_magic.report import labels
from compile_magic.report.files import load
from compile_magic.report.model import Report
from compile_magic.report.regressions import Metric, compared

SUMMARY = "Compare two saved reports, and fail on a regression."


def _percent(text: str) -> float:
    try:
        value = float(text.strip().removesuffix("%"))
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise argparse.ArgumentTypeError(f"it takes a percentage, such as 5 or 5%, not {text!r}")
    return value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", metavar="OLD.json")
    parser.add_argument("new", metavar="NEW.json")
    parser.add_argument(
        "--threshold",
        type=_percent,
        default=5.0,
        metavar="PERCENT",
        help="How much worse is still no regression. Default: 5.",
    )
    parser.add_argument(
        "--metric",
        choices=("time", "speedup", "both"),
        help="The speed-up over eager, the compiled time, or both. Default: speedup, since the "
        "times of two runs are comparable only on a quiet machine.",
    )
    add_json_flag(parser)
    parser.epilog = (
        "The exit status is 1 for a regression, 2 if a report cannot be used, and else 0: also "
        "where the runs are too noisy to tell."
    )


def _timed(path: str) -> Report:
    report = load(path)
    if report.eager is None or not report.variants:
        raise ReportError(f"{path} has no timings. Make it with: compile-magic bench --save")
    return report


def _metric(asked: Metric | None, old: Report, new: Report) -> Metric:
    """Speed-ups over different baselines are never compared."""
    if old.baseline == new.baseline:
        return asked or "speedup"
    if asked in ("time", "both"):
        return "time"
    first, second = labels.BASELINE[old.baseline], labels.BASELINE[new.baseline]
    raise ReportError(
        f"The speed-ups have different baselines: {first}, then {second}. Compare their times, "
        "with --metric time."
    )


def run(arguments: argparse.Namespace) -> Answer:
    old, new = _timed(arguments.old), _timed(arguments.new)
    metric, percent = _metric(arguments.metric, old, new), arguments.threshold
    comparison = Comparison(old, new, compared(old, new, metric, percent), metric, percent)
    if not arguments.json:
        print(printable(comparison_text(comparison)))
    return Answer(int(comparison.outcome == "regression"), comparison_data(comparison))
