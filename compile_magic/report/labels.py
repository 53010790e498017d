"""The words for a report's enums. The viewer is built from the same ``labels.json``."""

from __future__ import annotations

import json
from importlib import resources

_ALL: dict[str, dict[str, str]] = json.loads(
    resources.files(__package__).joinpath("labels.json").read_text("utf-8")
)
STATUS, LANGUAGE, BASELINE, STAY, FIGURE = (
    _ALL[key] for key in ("status", "language", "baseline", "stay", "figure")
)
PART, RECOMPILE = _ALL["part"], _ALL["recompile"]
OUTCOME, OTHER_LINES = _ALL["outcome"], _ALL["rest"]["lines"]
TRADED = _ALL["check"]["traded"]
CHECK = {
    True: _ALL["check"]["passed"],
    False: _ALL["check"]["failed"],
    None: _ALL["check"]["unchecked"],
}
NEW_STEP = _ALL["code"]["new_step"]
NOT_LASTING = _ALL["gain"]["not_lasting"]
NO_BACKEND = "none"
"""The backend of a variant that compiles nothing: another implementation, or a move alone."""


def without_winner(baseline: str, *, is_unclear: bool) -> str:
    """The words for the outcome of a search in which nothing was shown to be faster."""
    return "no clear winner" if is_unclear else STAY[baseline]
