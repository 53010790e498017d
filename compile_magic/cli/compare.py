"""``compile-magic compare``: has the compiled model got worse since an earlier report?"""

from __future__ import annotations

import argparse
import math
from collections.abc import Iterator

from compile_magic.errors import ReportError
from compile_magic.render.budget import printable
from compile_magic.render.results import duration, is_unchecked, is_valid, result_text
from compile_magic.report import labels
from compile_magic.report.files import load
from compile_magic.report.model import Report, SweepResult, Variant

SUMMARY = "Compare two saved reports, and fail on a regression."

Measured = Variant | SweepResult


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
        help="The compiled time, its ratio to eager's, or both. Default: both on the same "
        "hardware, else speedup.",
    )
    parser.epilog = "The exit status is 1 for a regression, and 2 if a report cannot be used."


def _results(report: Report) -> dict[str, Measured]:
    if report.sweep is None:
        return {variant.label: variant for variant in report.variants}
    return {
        f"{result.label} at {report.sweep.name}={point.value}": result
        for point in report.sweep.points
        for result in point.results
    }


def _pairs(old: Report, new: Report) -> dict[str, tuple[Measured, Measured | None]]:
    """Pair results by label. Two searches, or two runs with no label in common, pair their best."""
    before, after = _results(old), _results(new)
    if (old.tuning and new.tuning) or not (before.keys() & after.keys() or old.sweep or new.sweep):
        first, second = old.variants[0], new.variants[0]
        return {" → ".join(dict.fromkeys([first.label, second.label])): (first, second)}
    if not before.keys() & after.keys():
        raise ReportError("The reports have no point in common. Give both the same --sweep.")
    return {label: (result, after.get(label)) for label, result in before.items()}


def regressions(old: Measured, new: Measured | None, metric: str, percent: float) -> Iterator[str]:
    """Yield each way in which a result got worse. One that did not work before cannot regress."""
    if not is_valid(old):
        return
    if new is None or not is_valid(new):
        yield "it is missing" if new is None else "it no longer works"
        return
    if is_unchecked(new) and not is_unchecked(old):
        yield "its answer is no longer checked"
    if metric != "speedup" and old.median_s and new.median_s:
        if (rise := 100 * (new.median_s / old.median_s - 1)) > percent:
            yield f"its time rose by {rise:.1f}%"
    if metric != "time" and old.speedup and new.speedup:
        if (fall := 100 * (1 - new.speedup / old.speedup)) > percent:
            yield f"its speed-up fell by {fall:.1f}%"


def _timed(path: str) -> Report:
    report = load(path)
    if report.eager is None or not report.variants:
        raise ReportError(f"{path} has no timings. Make it with: compile-magic bench --save")
    return report


def _described(result: Measured | None) -> str:
    if result is None:
        return "absent"
    return ", ".join(filter(None, [duration(result.median_s), result_text(result)]))


def _hardware(report: Report) -> str:
    place = report.environment
    return place.device_name + (f", {place.threads} threads" if place.device == "cpu" else "")


def run(arguments: argparse.Namespace) -> int:
    old, new = _timed(arguments.old), _timed(arguments.new)
    alike = _hardware(old) == _hardware(new)
    metric, lines, worse = arguments.metric or ("both" if alike else "speedup"), [], 0
    if old.baseline != new.baseline:
        first, second = (labels.BASELINE[report.baseline] for report in (old, new))
        apart = f"The speed-ups have different baselines: {first}, then {second}."
        if metric == "speedup":
            raise ReportError(f"{apart} Compare their times, with --metric time.")
        metric = "time"
        lines.append(apart)
    for label, (before, after) in _pairs(old, new).items():
        found = list(regressions(before, after, metric, arguments.threshold))
        worse += bool(found)
        lines.append(f"{label}: {'REGRESSION, ' + ' and '.join(found) if found else 'ok'}")
        lines += [f"  old  {_described(before)}", f"  new  {_described(after)}"]
    if not alike:
        lines.append(f"The hardware differs: {_hardware(old)}, then {_hardware(new)}.")
    if old.environment.torch != new.environment.torch:
        lines.append(f"Torch differs: {old.environment.torch}, then {new.environment.torch}.")
    by = {"both": "time or speed-up", "speedup": "speed-up", "time": "time"}[metric]
    lines.append(f"{'A' if worse else 'No'} regression, at {arguments.threshold:g}% of {by}.")
    print(printable("\n".join(lines)))
    return 1 if worse else 0
