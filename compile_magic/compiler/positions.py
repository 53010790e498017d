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
def folder_of(package: str) -> str:
    spec = importlib.util.find_spec(package)
    return os.path.join(os.path.dirname(spec.origin) if spec and spec.origin else package, "")


def is_plumbing(filename: str) -> bool:
    """Whether a file is torch's, Triton's, IPython's or ours, so that its caller says more."""
    ours = folder_of("torch"), folder_of("triton") + "runtime", OUR_FOLDER
    return filename.startswith(ours) or _IPYTHON in filename


def position_in(traceback: str) -> Position | None:
    """The innermost line outside torch."""
    frames = [(file, int(line)) for file, line in _FRAME.findall(traceback)]
    return next((frame for frame in reversed(frames) if not is_plumbing(frame[0])), None)


def user_position_in(message: str) -> Position | None:
    """The line that one of Dynamo's errors blames."""
    return position_in(
        re.split(r"from user code:|User stack:", message)[-1].partition("Framework")[0]
    )
