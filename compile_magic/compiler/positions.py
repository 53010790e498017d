"""Find the user's line in a stack, past torch's frames and ours."""

from __future__ import annotations

import functools
import importlib.util
import os
import re

from compile_magic.compiler.captured import Position
from compile_magic.runtime.user_code import OUR_FOLDER

_FRAME = re.compile(r'File "(.+?)", line (\d+)')
_IPYTHON = f"{os.sep}IPython{os.sep}core{os.sep}"


@functools.cache
def _torch_folder() -> str:
    spec = importlib.util.find_spec("torch")
    return os.path.dirname((spec and spec.origin) or "torch") + os.sep


def is_plumbing(filename: str) -> bool:
    """Whether a file is torch's, IPython's or ours, so that a line of its caller says more."""
    return filename.startswith((_torch_folder(), OUR_FOLDER, "<forward>")) or _IPYTHON in filename


def position_in(traceback: str) -> Position | None:
    """The innermost line outside torch."""
    frames = [(file, int(line)) for file, line in _FRAME.findall(traceback)]
    return next((frame for frame in reversed(frames) if not is_plumbing(frame[0])), None)


def user_position_in(message: str) -> Position | None:
    """The line that one of Dynamo's errors blames."""
    return position_in(
        re.split(r"from user code:|User stack:", message)[-1].partition("Framework")[0]
    )
