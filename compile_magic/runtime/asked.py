"""How the run was asked for, so that an error can show the way to ask that works."""

from __future__ import annotations

import shlex
import textwrap
from collections.abc import Sequence


class Asked:
    command: str | None = None
    """While a script is benchmarked, the command up to its flags. None for a cell."""

    @classmethod
    def subject(cls) -> str:
        return "cell" if cls.command is None else "script"

    @classmethod
    def example(cls, code: str = "", *, flags: Sequence[str] = (), before: str = "") -> str:
        """A cell with this code, or the script's lines and its command.

        ``before`` is code that the user has already, and only a cell needs to show.
        """
        if cls.command is None:
            lines = [" ".join(["%%compile_bench", *flags]), before, code]
        else:
            lines = [code, f"$ {cls.command} {shlex.join(flags)}" if flags else ""]
        return textwrap.indent("\n".join(filter(None, lines)), "    ")
