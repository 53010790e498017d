"""Tab on a magic's line completes its flags and their values."""

from __future__ import annotations

import re
from typing import Any

from IPython.core import completer as ipython

from compile_magic.benchmark.history import HISTORY
from compile_magic.magics.help import completions
from compile_magic.magics.magics import BENCH_FLAGS, SHOW_FLAGS
from compile_magic.settings.flags import flags_of
from compile_magic.settings.lab import TrySettings

_FLAGS = {
    "compile_bench": BENCH_FLAGS,
    "show_kernels": SHOW_FLAGS,
    "try_kernel": flags_of(TrySettings),
}


def _words(line: str) -> list[str]:
    if not (found := re.search(rf"%({'|'.join(_FLAGS)}) (.*)", line)):
        return []
    runs = HISTORY.names() if found[1] == "show_kernels" else []
    return completions(found[2], _FLAGS[found[1]], runs)


def _match(context: Any) -> dict[str, Any]:
    line = context.text_until_cursor
    texts = _words(line)
    # The front end replaces only the token, which IPython may have cut at a hyphen or a comma.
    typed = re.split(r"[\s,=]", line)[-1]
    return {
        "completions": [ipython.SimpleCompletion(text, type="param") for text in texts],
        "matched_fragment": typed if texts else context.token,
        "suppress": bool(texts),
    }


def matcher_for(completer: Any) -> Any:
    """Make the Tab matcher. IPython 7 gives it only the token, and adds its own words to ours."""
    if hasattr(ipython, "context_matcher"):
        return ipython.context_matcher()(_match)
    return lambda token: _words(completer.text_until_cursor)
