"""The settings of ``%show_kernels``."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from compile_magic.settings.flags import setting
from compile_magic.settings.values import STAGES, parse_stages, parse_text


@dataclass(frozen=True, kw_only=True)
class ShowSettings:
    """What ``%show_kernels`` is asked to do."""

    kernel: str | None = setting(
        None,
        "Only the kernels whose name or ops hold this text or match this glob.",
        parse_text,
        metavar="PATTERN",
    )
    variant: str | None = setting(
        None,
        "The configuration to show, by its label or a part of it. Default: the first with kernels.",
        parse_text,
        metavar="LABEL",
    )
    list: bool = setting(False, "Only the table, without code.")
    diff: Any = setting(  # noqa: RUF009 (it returns a field)
        None, "Kernels added, gone and changed since another run.", lambda run: run, metavar="OTHER"
    )
    stage: tuple[str, ...] = setting(
        (),
        "Add these stages of the code.",
        parse_stages,
        metavar="NAME",
        choices=STAGES,
        repeatable=True,
    )
    save: str | None = setting(
        None, "Write each kernel as a file that runs by itself.", parse_text, metavar="DIR"
    )
    output: bool = setting(False, "Return the Report.", short="o")
    quiet: bool = setting(False, "Display nothing.", short="q")
