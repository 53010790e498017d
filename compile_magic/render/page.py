"""A report with the viewer itself: as one offline HTML file, or in the frame of Colab's output."""

from __future__ import annotations

import base64
import functools
import gzip
import hashlib
import html
import json
import re
import secrets
from pathlib import Path

from compile_magic.errors import ReportError
from compile_magic.render.html import render_html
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

# The static view stays until the viewer has drawn, and wherever scripts do not run.
_FRAME = """<div id="{id}">{static}</div><script>
(async () => {{
  const still = document.getElementById('{id}');
  const unpack = async (text) => {{
    const bytes = Uint8Array.from(atob(text), (each) => each.charCodeAt(0));
    const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream('gzip'));
    return new Response(stream).text();
  }};
  const [viewer, data] = await Promise.all(['{viewer}', '{data}'].map(unpack));
  const view = document.createElement('div');
  still.after(view);
  new Function(viewer + 'return compileMagic')().showInColab(view, data);
  still.remove();
}})();
</script>"""


def render_frame(report: Report) -> str:
    """Return an output that brings the viewer with it, for a host that runs scripts."""
    static = render_html(report)
    if not BUNDLE_PATH.exists():
        return static
    data = _compressed(json.dumps(report.to_dict(), separators=(",", ":")))
    name = f"compile-magic-{secrets.token_hex(8)}"
    return _FRAME.format(id=name, static=static, viewer=_compressed_bundle(), data=data)


def _compressed(text: str) -> str:
    return base64.b64encode(gzip.compress(text.encode(), mtime=0)).decode()


@functools.cache
def _compressed_bundle() -> str:
    return _compressed(_bundle())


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
    """Write home folders as ``~`` in every string: tracebacks and comments name files too."""
    if isinstance(value, str):
        return _without_home(value)
    if isinstance(value, list):
        return [_scrubbed(item) for item in value]
    if isinstance(value, dict):
        return {_without_home(key): _scrubbed(item) for key, item in value.items()}
    return value
