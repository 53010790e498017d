"""The settings of ``%%try_kernel``."""

from __future__ import annotations

from dataclasses import dataclass

from compile_magic.settings.flags import setting
from compile_magic.settings.values import parse_count, parse_number, parse_text


@dataclass(frozen=True, kw_only=True)
class TrySettings:
    """What ``%%try_kernel`` is asked to do."""

    replaces: str | None = setting(
        None, "The generated kernel that the cell stands in for.", parse_text, metavar="KERNEL"
    )
    run: str | None = setting(
        None,
        "The run that has that kernel. By default, the latest that does.",
        parse_text,
        metavar="RUN",
    )
    repeat: int | None = setting(None, "Timed samples of each.", parse_count(1), metavar="N")
    time: float | None = setting(
        None, "The most time to spend on timing.", parse_number(zero=False), metavar="SECONDS"
    )
    rtol: float | None = setting(
        None, "The check's relative tolerance.", parse_number(zero=True), metavar="X"
    )
    atol: float | None = setting(
        None, "The check's absolute tolerance.", parse_number(zero=True), metavar="X"
    )
    timeout: float = setting(
        10.0,
        "How long one launch may take before it is stopped.",
        parse_number(zero=False),
        metavar="SECONDS",
    )
    save: str | None = setting(
        None, "Write the report as .json or .html.", parse_text, metavar="PATH"
    )
    output: bool = setting(False, "Return the Report.", short="o")
    quiet: bool = setting(False, "Display nothing.", short="q")
