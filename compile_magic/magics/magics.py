"""The two magics: flags in, a display out. Torch is imported only when one is used."""

from __future__ import annotations

import collections
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import traitlets
from IPython.core.magic import (
    Magics,
    line_cell_magic,
    magics_class,
    needs_local_scope,
    no_var_expand,
)

from compile_magic.benchmark.history import HISTORY
from compile_magic.errors import SettingsError
from compile_magic.magics import help as helping
from compile_magic.magics.cells import Cells
from compile_magic.magics.flags import parse_line
from compile_magic.magics.old_ipython import output_can_be_silenced
from compile_magic.magics.tracebacks import our_errors
from compile_magic.runtime.progress_line import load_compiler
from compile_magic.settings import Settings, ShowSettings
from compile_magic.settings.flags import flags_of, parse_values

if TYPE_CHECKING:
    from compile_magic.report.model import Report

BENCH_FLAGS, SHOW_FLAGS = flags_of(Settings), flags_of(ShowSettings)
_DEFAULTS = [name for name, flag in BENCH_FLAGS.items() if not flag.one_run]


class _Default(traitlets.Any):
    """A setting's default, checked when ``%config`` sets it."""

    def validate(self, obj: Any, value: Any) -> Any:
        try:
            parse_values(BENCH_FLAGS, {self.name or "": value})
        except SettingsError as error:
            raise traitlets.TraitError(str(error)) from None
        return value


_Configurable: Any = type(
    "Defaults",
    (Magics,),
    {name: _Default(None, help=BENCH_FLAGS[name].help).tag(config=True) for name in _DEFAULTS},
)


@magics_class
class CompileMagics(_Configurable):  # type: ignore[misc]
    """``%config CompileMagics.mode = "reduce-overhead"`` sets a flag's default."""

    def __init__(self, shell: Any, cells: Cells) -> None:
        super().__init__(shell)
        self._cells = cells
        self.just_returned: Report | None = None
        """A report that is about to be the cell's value, and must not be drawn a second time."""

    def _names(self, local: dict[str, Any]) -> Mapping[str, Any]:
        return collections.ChainMap(local, self.shell.user_global_ns)

    def _show(self, report: Report, settings: Settings | ShowSettings) -> None:
        from IPython.display import display
        from IPython.terminal.interactiveshell import TerminalInteractiveShell

        from compile_magic.render.bundle import mime_bundle
        from compile_magic.render.text import render_brief

        if not settings.quiet:
            bundle = mime_bundle(report)
            if isinstance(self.shell, TerminalInteractiveShell) and not getattr(
                settings, "full", True
            ):
                bundle["text/plain"] = render_brief(report)
            display(bundle, raw=True)

    def deliver(self, report: Report, settings: Settings | ShowSettings, value: Any) -> Any:
        self._show(report, settings)
        return self._value(report, settings, value)

    def _value(self, report: Report, settings: Settings | ShowSettings, value: Any) -> Any:
        if not settings.output:
            return value
        self.just_returned = report if self._cells.ends_with_magic else None
        return report

    @line_cell_magic
    @needs_local_scope
    @no_var_expand
    @output_can_be_silenced
    def compile_bench(self, line: str, cell: str | None = None, local_ns: Any = None) -> Any:
        with our_errors():
            local = self.shell.user_ns if local_ns is None else local_ns
            parsed = parse_line(line, BENCH_FLAGS, self._names(local), takes_code=cell is None)
            if parsed.words:
                raise SettingsError(
                    f"{parsed.words[0]!r} is not a flag. Under %%compile_bench, the code starts "
                    "on the second line."
                )
            defaults = {name: getattr(self, name) for name in _DEFAULTS}
            settings = Settings.parse(defaults | parsed.values)
            source = self._cells.source(cell or parsed.code, is_cell=cell is not None, untime=True)
            is_first = self._cells.starts_with(("%%compile_bench", "%compile_bench"))
            load_compiler(self.shell, quiet=settings.quiet, may_clear=is_first)
            from compile_magic.magics.bench import bench_cell

            show = functools.partial(self._show, settings=settings)
            report, value = bench_cell(self.shell, source, settings, local, show)
            return self._value(report, settings, value)

    @line_cell_magic
    @needs_local_scope
    @no_var_expand
    @output_can_be_silenced
    def show_kernels(self, line: str, cell: str | None = None, local_ns: Any = None) -> Any:
        with our_errors():
            local = self.shell.user_ns if local_ns is None else local_ns
            names = self._names(local)
            parsed = parse_line(line, SHOW_FLAGS, names, takes_code=False)
            if len(parsed.words) > (cell is None):
                raise SettingsError(
                    f"{parsed.words[-1]!r} is one word too many: %show_kernels takes one run, and "
                    "%%show_kernels none. Put quotes around a label with spaces."
                )
            if "diff" in parsed.values:
                parsed.values["diff"] = _run_named(parsed.values["diff"], names)
            settings = ShowSettings(**parse_values(SHOW_FLAGS, parsed.values))
            from compile_magic.magics import show

            value = None
            if cell is not None:
                value = show.run_cell(self.shell, self._cells.source(cell, is_cell=True), local)
            run = _run_named(parsed.words[0], names) if parsed.words else None
            report, message = show.kernels_report(run, settings)
            if message is not None and not settings.quiet:
                print(message)
            return self.deliver(report, settings, value)

    compile_bench.__doc__ = helping.docstring(helping.COMPILE_BENCH, BENCH_FLAGS)
    show_kernels.__doc__ = helping.docstring(helping.SHOW_KERNELS, SHOW_FLAGS)


def _run_named(word: Any, names: Mapping[str, Any]) -> Any:
    """The Report in the variable that a word names, unless it is a run's name; else the word."""
    from compile_magic.report.model import Report

    is_free = isinstance(word, str) and word not in HISTORY.names()
    return names[word] if is_free and isinstance(names.get(word), Report) else word
