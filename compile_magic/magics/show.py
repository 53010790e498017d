"""What ``%show_kernels`` does once its flags are read."""

from __future__ import annotations

import ast
import contextlib
from dataclasses import replace
from typing import Any

from compile_magic.benchmark.history import HISTORY
from compile_magic.compiler import capture, own_triton
from compile_magic.compiler.captured import Capture, Graph
from compile_magic.compiler.features import optional
from compile_magic.compiler.inductor.probe import wrappers_called
from compile_magic.errors import ReportError
from compile_magic.explain.selection import selected
from compile_magic.magics.cells import Source
from compile_magic.magics.kernel_files import write_kernels
from compile_magic.magics.tracebacks import users_errors
from compile_magic.report.diff import diff_reports
from compile_magic.report.model import Report
from compile_magic.settings import ShowSettings


def _execute(shell: Any, source: Source, local: dict[str, Any]) -> Any:
    """Run a cell as IPython does, and return its value."""
    tree = shell.transform_ast(ast.parse(source.text, source.filename))
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    exec(shell.compile(tree, source.filename, "exec"), shell.user_global_ns, local)
    if last is None:
        return None
    code = shell.compile(ast.Expression(last.value), source.filename, "eval")
    return eval(code, shell.user_global_ns, local)


def _that_ran(made: Capture, keys: list[str]) -> list[Graph]:
    """The graphs whose wrappers were called, also those that an earlier cell compiled."""
    earlier = [graph for past in HISTORY.own_captures() for graph in past.graphs]
    waiting, graphs = set(keys), []
    for graph in [*made.graphs, *reversed(earlier)]:
        called = [replace(w, ahead_of_use=False) for w in graph.wrappers if w.key in waiting]
        waiting -= {wrapper.key for wrapper in called}
        if called or (not graph.wrappers and any(graph is new for new in made.graphs)):
            graphs.append(replace(graph, wrappers=called))
    return graphs


def run_cell(shell: Any, source: Source, local: dict[str, Any]) -> Any:
    """Run a cell, make what it compiled the latest run, and return the cell's value."""
    made, keys, watched = Capture(), list[str](), False
    try:
        with contextlib.ExitStack() as stack:
            with optional("Evidence of which kernels ran", made.unavailable):
                stack.enter_context(wrappers_called(keys))
                watched = True
            timer = stack.enter_context(own_triton.by_first_launch(made.unavailable))
            note = made.own_launches.append
            stack.enter_context(own_triton.watching(note, timer, made.unavailable))
            stack.enter_context(capture.into(made))
            stack.enter_context(users_errors(shell, source.filename))
            value = _execute(shell, source, local)
    finally:
        made.graphs = _that_ran(made, keys) if watched else made.graphs
        HISTORY.add_own(made)
    if made.is_empty:
        raise ReportError(
            "The cell ran, but compiled nothing and launched no Triton kernel. Call the compiled "
            "function in it, as in torch.compile(model)(x), or use %%compile_bench, which "
            "always compiles afresh."
        )
    return value


def kernels_report(run: Any, settings: ShowSettings) -> tuple[Report, str | None]:
    """The report to show, and a sentence on the files that were written."""
    shown, message = HISTORY.find(run), None
    report = selected(shown, settings).report
    if settings.diff is not None:
        other = selected(HISTORY.find(settings.diff), settings).report
        report = diff_reports(other, report)
    if settings.save is not None:
        whole = selected(shown, replace(settings, list=False, stage=()))
        written, *warnings = write_kernels(whole, settings.save)
        report, message = replace(report, notes=[*report.notes, *warnings]), written.text
    return report, message
