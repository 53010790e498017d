"""A report as plain text, for a terminal."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from dataclasses import replace

from compile_magic.render import blocks
from compile_magic.render.budget import Budget, fit, printable
from compile_magic.render.outline import bare_outline, outline
from compile_magic.render.results import duration, listed
from compile_magic.report.model import Report
from compile_magic.report.units import count

MAX_TEXT_BYTES = 20_000
SCREEN_LINES = 24

_WIDTH = 100
_CELL_WIDTH = 56
_BAR_WIDTH = 28


def render_text(report: Report, *, code: bool | None = None) -> str:
    """Return the report as text. ``code`` adds the kernels' code, as ``%show_kernels`` does."""
    if code is None:
        code = report.kind == "kernels"
    kernels = 60 if report.kind == "kernels" or code else 10
    full = Budget(
        rows=24 if report.sweep else 8, kernels=kernels, code_chars=14_000, show_code=code
    )
    view = fit(lambda budget: _draw_all(outline(report, budget)), full, MAX_TEXT_BYTES)
    return view or _draw_all(bare_outline(report))


def render_brief(report: Report) -> str:
    """Return the answer for a terminal: all that HTML shows unfolded, in one screen if it fits.

    The timings' bars go first, and then findings. Warnings and the code to paste never do.
    """
    if report.kind == "kernels":  # the code is what was asked for
        return render_text(report)
    budget = Budget(rows=24, kernels=0, code_chars=0, show_code=False)
    text = ""
    most = len(report.findings)
    fewer = [(findings, False) for findings in range(most - 1, 0, -1)]
    for findings, has_bars in [(most, True), (most, False), *fewer]:
        hidden = () if has_bars else (blocks.Distributions,)
        every = outline(replace(report, findings=report.findings[:findings]), budget)
        shown = [block for block in every if not isinstance(block, (blocks.Fold, *hidden))]
        more = most - findings
        what = f"{count(more, 'more finding')}, the" if more else "the"
        text = f"{_draw_all(shown)}\n\n`--full` adds {what} kernels and the details."
        if text.count("\n") < SCREEN_LINES:
            break
    return text


def _draw_all(items: Sequence[blocks.Block]) -> str:
    pieces: list[str] = []
    for block in items:
        try:
            piece = _draw(block)
        except Exception as error:  # The other blocks still show.
            piece = _draw(blocks.failure("a part of the report", error))
        apart = isinstance(block, blocks.Fold | blocks.Distributions) or (
            isinstance(block, blocks.Code) and block.caption
        )
        if piece:
            pieces.append(f"\n{piece}" if apart and pieces else piece)
    return "\n".join(pieces)


def _draw(block: blocks.Block) -> str:
    match block:
        case blocks.Headline():
            return _one_line(listed(block.lead, *block.rest), 600)
        case blocks.Paragraph():
            lines = printable(listed(block.label, block.text, separator=" "), 1500).splitlines()
            return "\n".join(_wrapped(line) for line in lines)
        case blocks.Code():
            caption = block.caption and f"{_one_line(block.caption, _WIDTH)}:"
            return listed(caption, textwrap.indent(printable(block.text), "    "), separator="\n")
        case blocks.Table():
            return _table(block)
        case blocks.Fold():
            title = _one_line(listed(block.title, block.hint, separator=": "), 300)
            return f"{title}\n{textwrap.indent(_draw_all(block.blocks), '  ')}"
        case blocks.Distributions():
            return _bars(block)
        case blocks.Curves():
            return ""  # The table under it has the same figures.


def _wrapped(line: str) -> str:
    return textwrap.fill(
        line, _WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )


def _one_line(text: str, limit: int) -> str:
    return printable(text.replace("\n", " ").replace("\t", " "), limit)


def _aligned(rows: Sequence[Sequence[str]], right: Sequence[bool]) -> str:
    cells = [[_one_line(cell, _CELL_WIDTH) for cell in row[:-1]] for row in rows]
    cells = [[*start, _one_line(row[-1], 1000)] for start, row in zip(cells, rows, strict=True)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            cell.rjust(width) if is_right else cell.ljust(width)
            for cell, width, is_right in zip(row, widths, right, strict=True)
        ).rstrip()
        for row in cells
    )


def _table(block: blocks.Table) -> str:
    right = [column.kind == "number" for column in block.columns]
    text = _aligned([[column.title for column in block.columns], *block.rows], right)
    details = [
        blocks.Fold(" ".join(row[:2]), "", detail)
        for row, detail in zip(block.rows, block.details, strict=False)
        if detail
    ]
    return f"{text}\n\n{_draw_all(details)}\n" if details else text


def _bars(block: blocks.Distributions) -> str:
    longest_s = max(series.median_s or 0 for series in block.series) or 1
    rows = []
    for series in block.series:
        length = max(1, round(_BAR_WIDTH * series.median_s / longest_s)) if series.median_s else 0
        bar = ("░" if series.tone == "error" else "█") * length
        rows.append([series.label, bar, duration(series.median_s), series.result])
    return _aligned(rows, [False, False, True, False])
