"""A report as one offline HTML file, with the same viewer as the notebook's."""

from __future__ import annotations

import base64
import hashlib
import html
import json
import re
from pathlib import Path

from compile_magic.errors import ReportError
from compile_magic.render.text import render_text
from compile_magic.report.model import Report

BUNDLE_PATH = Path(__file__).parents[1] / "_static" / "viewer.js"

_STYLE = """
:root { color-scheme: light dark; }
html, body, main { height: 100%; margin: 0; }
noscript pre { margin: 16px; white-space: pre-wrap; }
"""

_PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<title>{title}</title>
<style>{style}</style>
</head>
<body>
<noscript><pre>{text}</pre></noscript>
<main id="viewer"></main>
<script id="report" type="application/json">{data}</script>
<script>{script}</script>
</body>
</html>
"""


def render_page(report: Report) -> str:
    """Return a page that is safe to send: it loads nothing, and names no home folder."""
    script = f"{_bundle()}compileMagic.showPage();"
    data = report.to_dict()
    for file in data["files"].values():
        file.pop("path", None)
    policy = f"default-src 'none'; script-src '{_hash(script)}'; style-src '{_hash(_STYLE)}'"
    return _PAGE.format(
        policy=policy,
        title=html.escape(_without_home(f"compile-magic: {report.name or report.summary}")),
        style=_STYLE,
        text=html.escape(_without_home(render_text(report))),
        # With no "<" in it, no text of the report can end the script element.
        data=json.dumps(_scrubbed(data), separators=(",", ":")).replace("<", "\\u003c"),
        script=script,
    )


def _bundle() -> str:
    try:
        return BUNDLE_PATH.read_text(encoding="utf-8")
    except FileNotFoundError:
        raise ReportError(
            "The viewer is not built, so no page can be written. Run `npm ci && npm run build` "
            "in compile-magic's checkout, or save the report as .json."
        ) from None


def _hash(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def _without_home(text: str) -> str:
    """Write home folders as ``~``: this user's, and that of whoever made the report."""
    homes = [r"/home/[^/\s]+", r"/Users/[^/\s]+", r"[A-Za-z]:\\+Users\\+[^\\\n]+?"]
    if len((own := Path.home()).parts) > 1:
        homes.insert(0, re.escape(str(own)))
    return re.sub(rf"(?<![\w.])(?:{'|'.join(homes)})(?=[/\\\"'\s]|$)", "~", text)


def _scrubbed(value: object) -> object:
    """Tracebacks and Inductor's comments name files too, so every string is cleaned."""
    if isinstance(value, str):
        return _without_home(value)
    if isinstance(value, list):
        return [_scrubbed(item) for item in value]
    if isinstance(value, dict):
        return {_without_home(key): _scrubbed(item) for key, item in value.items()}
    return value
