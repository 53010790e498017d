"""Load and unload the extension. All that ``load`` adds to the shell, ``unload`` takes away."""

from __future__ import annotations

import contextlib
from typing import Any

from compile_magic.benchmark.history import HISTORY
from compile_magic.compiler import capture
from compile_magic.magics.cells import Cells
from compile_magic.magics.completion import matcher_for
from compile_magic.magics.lab import LabMagics
from compile_magic.magics.magics import CompileMagics
from compile_magic.runtime.notebook import Notebook

_LOADED: dict[int, contextlib.ExitStack] = {}
_REPORT = "compile_magic.report.model", "Report"


def _add_magics(shell: Any, cells: Cells, undo: contextlib.ExitStack) -> CompileMagics:
    magics = CompileMagics(shell, cells)
    lab = LabMagics(shell, cells, magics.deliver)
    undo.callback(lab.close)
    for group in (magics, lab):
        shell.register_magics(group)
        undo.callback(shell.configurables.remove, group)
        undo.callback(shell.magics_manager.registry.pop, type(group).__name__, None)
        for kind, table in group.magics.items():
            for name in table:
                undo.callback(shell.magics_manager.magics[kind].pop, name, None)
    if completer := getattr(shell, "Completer", None):
        completer.custom_matchers.append(matcher := matcher_for(completer))
        undo.callback(completer.custom_matchers.remove, matcher)
    return magics


def load(shell: Any) -> None:
    if id(shell) in _LOADED:
        return
    undo = _LOADED[id(shell)] = contextlib.ExitStack()
    cells = Cells(shell)
    magics = _add_magics(shell, cells, undo)

    def finished(result: Any) -> None:
        cells.finished()
        HISTORY.close_capture()
        magics.just_returned = None

    for event, callback in (("pre_run_cell", cells.started), ("post_run_cell", finished)):
        shell.events.register(event, callback)
        undo.callback(shell.events.unregister, event, callback)

    def bundle(report: Any) -> Any:
        return {} if report is magics.just_returned else report._repr_mimebundle_()

    formatter = shell.display_formatter.mimebundle_formatter
    formatter.for_type_by_name(*_REPORT, bundle)
    undo.callback(_forget_formatter, formatter)
    undo.callback(setattr, Notebook, "find", Notebook.find)
    Notebook.find = cells.find
    undo.enter_context(capture.listening(HISTORY.own_capture))


def _forget_formatter(formatter: Any) -> None:
    formatter.pop(".".join(_REPORT), None)


def unload(shell: Any) -> None:
    if undo := _LOADED.pop(id(shell), None):
        undo.close()
