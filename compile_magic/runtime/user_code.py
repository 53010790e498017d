"""Tell the user's own code from an installed library's, and from ours."""

from __future__ import annotations

import functools
import os
import sys
import sysconfig
from typing import Any

_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")
OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


def is_users(filename: str) -> bool:
    """Whether code from this file is the user's own, not an installed library's."""
    return not (
        "site-packages" in filename
        or "dist-packages" in filename
        or filename.startswith((*_LIBRARY_FOLDERS, OUR_FOLDER))
    )


@functools.lru_cache(maxsize=4096)
def is_users_module(name: str) -> bool:
    if name.partition(".")[0] in sys.stdlib_module_names:
        return False
    return name == "__main__" or is_users(getattr(sys.modules.get(name), "__file__", None) or "")


def is_users_class(value: Any) -> bool:
    return isinstance(value, type) and is_users_module(value.__module__)
