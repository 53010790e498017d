"""A report as static HTML, for GitHub, Colab, nbconvert and editors without the viewer."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from importlib import resources
from typing import Any

import jinja2
from markupsafe import Markup, escape

from compile_magic.render import blocks, charts, colours
from compile_magic.render.budget import Budget, excerpt, fit, printable
from compile_magic.render.outline import bare_outline, outline
from compile_magic.render.results import duration
from compile_magic.render.text import render_text
from compile_magic.report.model import Report

MAX_HTML_BYTES = 60_000
_PLAIN_CHARS = 6_000


def render_html(report: Report) -> str:
    """Return a fragment with no script and no style sheet, which suits any theme."""
    full = Budget(rows=24, kernels=48, code_chars=32_000)
    plain = excerpt(render_text(report, code=False), "text", room=_PLAIN_CHARS)
    view = fit(lambda budget: _fragment(outline(report, budget), plain), full, MAX_HTML_BYTES)
    return view or _fragment(bare_outline(report), bare_outline(report))


def _fragment(items: Sequence[blocks.Block], plain: Sequence[blocks.Block]) -> str:
    return str(_macros().report(items, plain))


def _draw(items: Sequence[blocks.Block]) -> Markup:
    pieces = []
    for block in items:
        try:
            pieces.append(getattr(_macros(), type(block).__name__.lower())(block))
        except Exception as error:  # The other blocks still show.
            pieces.append(_macros().paragraph(blocks.failure("a part of the report", error)))
    return Markup().join(pieces)


def _sentence(text: str) -> Markup:
    """Escape a sentence, keeping its lines, and set what is between backticks as code."""
    parts = re.split(r"`([^`\n]+)`", printable(text, 1500))
    marked = (_macros().mono(part) if i % 2 else escape(part) for i, part in enumerate(parts))
    return Markup().join(marked).replace("\n", Markup("<br>"))


@functools.cache
def _macros() -> Any:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.globals.update(draw=_draw, charts=charts, colours=colours, zip=zip)
    environment.filters.update(
        sentence=_sentence,
        short=lambda text, limit=200: printable(text, limit),
        coloured=lambda text, language: colours.coloured(printable(text), language),
        duration=duration,
    )
    source = resources.files(__package__).joinpath("static.html.jinja").read_text("utf-8")
    # The template's own indents and line ends would cost a notebook more than its content does.
    return environment.from_string(re.sub(r"\n\s*", "", source)).module
