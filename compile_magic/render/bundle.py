"""The display bundle that carries a run: each front end picks the richest form that it knows."""

from __future__ import annotations

import sys
from typing import Any

from compile_magic.render.html import render_html
from compile_magic.render.page import render_frame
from compile_magic.render.text import render_text
from compile_magic.report.files import to_dict
from compile_magic.report.model import MIME_TYPE, Report


def _is_colab() -> bool:
    """Colab takes no extension, but runs an output's scripts. Its kernel is in this package."""
    return "google.colab" in sys.modules


def mime_bundle(report: Report) -> dict[str, Any]:
    """Return the report as text, as static HTML and as data for the viewer."""
    return {
        "text/plain": render_text(report),
        "text/html": render_frame(report) if _is_colab() else render_html(report),
        MIME_TYPE: to_dict(report),
    }
