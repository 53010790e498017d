"""What ``%%compile_bench`` does once its flags are read."""

from __future__ import annotations

import ast
import contextlib
import functools
from collections.abc import Callable
from typing import Any

from compile_magic.benchmark.history import HISTORY
from compile_magic.benchmark.method import Result
from compile_magic.cell.plain_run import PlainRun
from compile_magic.cell.unused import EXAMPLE
from compile_magic.errors import StepError
from compile_magic.magics.cells import Source
from compile_magic.magics.tracebacks import users_errors
from compile_magic.report.files import check_destination
from compile_magic.report.model import Report
from compile_magic.running.cell import CellBench
from compile_magic.runtime.asked import Asked
from compile_magic.runtime.progress_line import progress_line
from compile_magic.settings import Settings


def bench_cell(
    shell: Any,
    source: Source,
    settings: Settings,
    local: dict[str, Any],
    show: Callable[[Report], None],
) -> tuple[Report, Any]:
    """Refuse bad flags, then run and benchmark a cell. Return the report and the cell's value.

    ``show`` gets the report as soon as it is known.
    """
    reports: list[Report] = []

    def deliver(result: Result) -> None:
        if settings.keep is not None and result.kept is not None:
            shell.user_ns[settings.keep] = result.kept
        reports.append(HISTORY.add(result.run).report)
        show(reports[0])
        if settings.save is not None:
            reports[0].save(settings.save)

    with users_errors(shell, source.filename):
        tree = shell.transform_ast(ast.parse(source.text, source.filename))
        plain = PlainRun(
            source.text, source.filename, shell.user_global_ns, local, tree, source.timed
        )
    progress = functools.partial(progress_line, shell, quiet=settings.quiet)
    with contextlib.closing(CellBench(plain, settings, local, progress, deliver)) as bench:
        if settings.save is not None:
            check_destination(settings.save)
        if not tree.body and settings.inputs is None:
            example = Asked.example(EXAMPLE)
            raise StepError(f"There is no code to time. A cell that works:\n\n{example}")
        with users_errors(shell, source.filename):
            bench.execute(shell.compile.flags)
        bench.finish()
    return reports[0], plain.value
