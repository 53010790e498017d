"""Tell the user's own code from a library's, and from ours."""

from __future__ import annotations

import functools
import os
import sys
import sysconfig
import types
from importlib import metadata
from pathlib import PurePath
from typing import Any

_STANDARD = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
_LIBRARIES = (
    *("torch", "functorch", "triton", "torchvision", "torchaudio", "torchao", "torchmetrics"),
    *("transformers", "accelerate", "diffusers", "peft", "timm", "lightning", "pytorch_lightning"),
    *("numpy", "IPython", "ipykernel"),
)
"""Packages that count as libraries wherever they lie, even in a source tree."""
OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


@functools.cache
def _installed_in(folder: str) -> frozenset[str]:
    """The top-level names that pip put in a folder, as with ``--target``; not editable ones."""
    records = (found.read_text("RECORD") or "" for found in metadata.distributions(path=[folder]))
    lines = (line for record in records for line in record.splitlines())
    return frozenset(line.partition(",")[0].partition("/")[0] for line in lines)


def library_root(filename: str) -> str | None:
    """The folder from which a library's file is imported; None for any other file."""
    path = PurePath(filename)
    for inner, folder in zip((path, *path.parents), path.parents, strict=False):
        if folder.name in _PACKAGE_FOLDERS:
            return str(folder)
        module = sys.modules.get(inner.name) if inner.name in _LIBRARIES else None
        if str(inner) in vars(module).get("__path__", ()) if module else False:
            return str(folder)
        if str(folder) in map(os.path.abspath, sys.path) and inner.name in _installed_in(
            str(folder)
        ):
            return str(folder)
    return None


@functools.lru_cache(maxsize=16384)
def is_users(filename: str) -> bool:
    """Whether code from this file is the user's own."""
    return not filename.startswith((*_STANDARD, OUR_FOLDER)) and library_root(filename) is None


@functools.lru_cache(maxsize=4096)
def is_users_module(name: str) -> bool:
    package = name.partition(".")[0]
    if package in sys.stdlib_module_names:
        return False
    files = (getattr(sys.modules.get(part), "__file__", None) for part in (name, package))
    return name == "__main__" or is_users(next(filter(None, files), ""))


def home_of(kind: type) -> str:
    """The name of a class's module. Cython's classes have something else in its place."""
    name = getattr(kind, "__module__", None)
    return name if isinstance(name, str) else "builtins"


def is_users_class(value: Any) -> bool:
    return isinstance(value, type) and is_users_module(home_of(value))


def drop_our_frames(frames: types.TracebackType | None) -> None:
    """Take our own frames out of a traceback, where the user's program has run through them."""
    while frames is not None:
        while frames.tb_next and frames.tb_next.tb_frame.f_code.co_filename.startswith(OUR_FOLDER):
            frames.tb_next = frames.tb_next.tb_next
        frames = frames.tb_next
