"""The display bundle that carries a run: each front end picks the richest form that it knows."""

from __future__ import annotations

import sys
from typing import Any

from compile_magic.render.budget import stored_bytes
from compile_magic.render.html import render_html
from compile_magic.render.page import render_frame
from compile_magic.render.text import render_text
from compile_magic.report.files import to_dict
from compile_magic.report.model import MIME_TYPE, Report
from compile_magic.report.packing import packed

_MOST_STORED_BYTES = 295_000
"""The most that an output may store, so that with its cell it adds under 300 kB to a notebook."""


def _is_colab() -> bool:
    """Whether this is Colab's kernel. Colab takes no extension, but runs an output's scripts."""
    return "google.colab" in sys.modules


def mime_bundle(report: Report) -> dict[str, Any]:
    """Return the report as text, as static HTML and as data for the viewer."""
    text, html = render_text(report), render_html(report)
    room_bytes = _MOST_STORED_BYTES - stored_bytes(text) - stored_bytes(html)
    return {
        "text/plain": text,
        "text/html": render_frame(report) if _is_colab() else html,
        MIME_TYPE: packed(to_dict(report), room_bytes),
    }
