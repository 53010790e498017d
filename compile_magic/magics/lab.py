"""``%edit_kernel`` and ``%%try_kernel``: flags in, a display out. Torch is imported on use."""

from __future__ import annotations

import collections
import sys
from collections.abc import Mapping
from typing import Any

from IPython.core.magic import Magics, cell_magic, line_magic, magics_class, no_var_expand

from compile_magic.errors import SettingsError
from compile_magic.magics import help as helping
from compile_magic.magics.cells import Cells
from compile_magic.magics.flags import parse_line
from compile_magic.magics.tracebacks import our_errors
from compile_magic.settings.flags import flags_of, parse_values
from compile_magic.settings.lab import TrySettings

TRY_FLAGS = flags_of(TrySettings)

_TRY_KERNEL = """\
Build an edited kernel, check it against the original, and time the two.

    %%try_kernel NAME --replaces KERNEL
    ...the kernel's source, as %edit_kernel gives it...

It runs in a process of its own, on the arguments that the model gave the original and on random
ones. Then `%%compile_bench --use NAME` times the whole step with the edit in the original's place.
"""


@magics_class
class LabMagics(Magics):
    def __init__(self, shell: Any, cells: Cells, deliver: Any) -> None:
        super().__init__(shell)
        self._ipython, self._deliver = shell, deliver

    def _names(self) -> Mapping[str, Any]:
        return collections.ChainMap(self._ipython.user_ns, self._ipython.user_global_ns)

    def _typed(self) -> str:
        """The running cell, as the editor shows it."""
        return str(self._ipython.history_manager.input_hist_raw[-1])

    @line_magic
    @no_var_expand
    def edit_kernel(self, line: str) -> None:
        """Open a generated kernel in a cell, under a ``%%try_kernel`` line.

            %edit_kernel KERNEL        from the latest run that has it; a part of its name will do
            %edit_kernel KERNEL RUN    a label, a number or a Report

        Where a run has two kernels of one name, the second is KERNEL:2.
        """
        with our_errors():
            words = parse_line(line, {}, self._names(), takes_code=False).words
            if not 1 <= len(words) <= 2:
                raise SettingsError(
                    "%edit_kernel takes a kernel's name, and perhaps a run: %edit_kernel KERNEL "
                    "[RUN]. `%show_kernels --list` lists the kernels."
                )
            from compile_magic.magics.edits import offer

            text, remark = offer(words[0], words[1] if words[1:] else None, self._names())
            if remark is not None:
                print(remark)
            is_alone = self._typed().split() == ["%edit_kernel", *line.split()]
            self._ipython.set_next_input(text, replace=is_alone)

    @cell_magic
    @no_var_expand
    def try_kernel(self, line: str, cell: str) -> Any:
        with our_errors():
            parsed = parse_line(line, TRY_FLAGS, self._names(), takes_code=False)
            settings = TrySettings(**parse_values(TRY_FLAGS, parsed.values))
            if len(parsed.words) != 1 or settings.replaces is None:
                raise SettingsError(
                    "Give the edit one name, and say what it replaces: %%try_kernel NAME "
                    "--replaces KERNEL. `%edit_kernel KERNEL` writes such a cell."
                )
            name = str(parsed.words[0])
            if not name.replace("-", "_").isidentifier():
                raise SettingsError(f"{name!r} cannot name an edit. Use a word, such as faster.")
            from compile_magic.magics.edits import try_cell

            above, found, _ = self._typed().partition(f"%%try_kernel {line}".strip())
            first_line = 2 + (above.count("\n") if found and not above.strip() else 0)
            report = try_cell(self._ipython, name, cell, settings, first_line)
            value = self._deliver(report, settings, None)
            if settings.save is not None:
                report.save(settings.save)
            return value

    try_kernel.__doc__ = helping.docstring(_TRY_KERNEL, TRY_FLAGS)

    def close(self) -> None:
        """Close the kernel lab, if it was ever used. ``%unload_ext`` calls this."""
        if session := sys.modules.get("compile_magic.lab.session"):
            session.LAB.close()
