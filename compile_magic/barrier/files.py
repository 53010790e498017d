"""Handlers for the functions that take a path. They act on the scratch file system."""

from __future__ import annotations

import contextlib
import functools
import io
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from compile_magic.barrier.attempt import GO_ON, Attempt, Handler, free, leaving_out
from compile_magic.barrier.left_out import Effect
from compile_magic.barrier.own_run import OwnRun
from compile_magic.barrier.scratch import WRITING, Scratch
from compile_magic.barrier.stand_ins import Rule

_FOR_A_LOG = ("a", "at", "w", "wt")
"""The modes whose writes may be dropped. A writer of bytes may seek, or use native code on it."""
_FOLDER_ARGUMENTS = ("dir_fd", "src_dir_fd", "dst_dir_fd")


def is_path(value: Any) -> bool:
    return isinstance(value, str | bytes | os.PathLike)


def _by_path(handler: Handler) -> Handler:
    """Give a handler the scratch. Refuse changes made by descriptor, whose path is unknown."""

    def chosen(attempt: Attempt, /, *args: Any, **kwargs: Any) -> Any:
        first = args[0] if args else next(iter(kwargs.values()), ".")
        if is_path(first) and not (kwargs and any(map(kwargs.get, _FOLDER_ARGUMENTS))):
            return handler(attempt, attempt.barrier.tool(Scratch), *args, **kwargs)
        is_opening = handler is _os_open and not [*args[1:], kwargs.get("flags", 0)][0] & WRITING
        if is_opening or handler in (_open, _file_io, _look, _access, _listdir, _scandir):
            return GO_ON
        attempt.refuse(Effect.FILE)

    return chosen


class _Dropped(io.TextIOBase):
    """A text file that nobody reads back. It is quicker than any real one."""

    encoding = "utf-8"

    def __init__(self, name: Any, mode: str) -> None:
        self.name, self.mode = name, mode

    def write(self, text: str) -> int:
        return len(text)

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return 0

    def fileno(self) -> int:
        """A descriptor that no call accepts, and that ``os.fsync``'s stand-in ignores."""
        return -1


def _open(
    attempt: Attempt, scratch: Scratch, file: Any, mode: str = "r", *args: Any, **kw: Any
) -> Any:
    """Handle ``open`` through an opener, so that the file keeps the name that the step gave."""
    own = kw.pop("opener", None)
    if mode in _FOR_A_LOG and own is None and scratch.drops(attempt, file):
        return _Dropped(file, mode)

    def opener(path: Any, flags: int) -> int:
        if own is not None:
            with free(False):
                return own(path, flags)  # type: ignore[no-any-return]
        return scratch.open(attempt, path, flags)

    return attempt.original(file, mode, *args, **kw, opener=opener)


def _file_io(attempt: Attempt, scratch: Scratch, file: Any, *args: Any, **kwargs: Any) -> Any:
    kwargs.setdefault("opener", functools.partial(scratch.open, attempt))
    return attempt.original(file, *args, **kwargs)


def _os_open(attempt: Attempt, scratch: Scratch, path: Any, flags: int, *_: Any, **__: Any) -> int:
    return scratch.open(attempt, path, flags)


def _look(attempt: Attempt, scratch: Scratch, path: Any, *args: Any, **kwargs: Any) -> Any:
    follow = attempt.original.__name__ != "lstat" and kwargs.get("follow_symlinks", True)
    return attempt.original(scratch.to_read(path, follow=follow, content=False), *args, **kwargs)


def _access(attempt: Attempt, *args: Any, **kwargs: Any) -> Any:
    with contextlib.suppress(FileNotFoundError):
        return _look(attempt, *args, **kwargs)
    return False


def _listdir(attempt: Attempt, scratch: Scratch, path: Any = ".") -> Any:
    if (names := scratch.names_in(path)) is None:
        return GO_ON
    return list(map(os.fsencode, names)) if isinstance(path, bytes) else names


class _Entry:
    """An ``os.DirEntry`` in a folder that the repeats have changed."""

    def __init__(self, scratch: Scratch, folder: Any, name: Any) -> None:
        self._scratch, self.name, self.path = scratch, name, os.path.join(folder, name)

    def __fspath__(self) -> Any:
        return self.path

    def is_dir(self, **_: Any) -> bool:
        with free(), contextlib.suppress(OSError):
            return self._scratch.is_folder(self.path)
        return False

    def is_file(self, **_: Any) -> bool:
        return not self.is_dir()

    def is_symlink(self) -> bool:
        return False

    is_junction = is_symlink

    def stat(self, **kwargs: Any) -> os.stat_result:
        return os.stat(self.path, **kwargs)


class _Entries(contextlib.AbstractContextManager["_Entries"]):
    """What ``os.scandir`` gives."""

    def __init__(self, entries: Iterable[_Entry]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Iterator[_Entry]:
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)

    def close(self, *_: object) -> None:
        """Do nothing: there is no descriptor to close."""

    __exit__ = close


def _scandir(attempt: Attempt, scratch: Scratch, path: Any = ".") -> Any:
    names = _listdir(attempt, scratch, path)
    return names if names is GO_ON else _Entries(_Entry(scratch, path, name) for name in names)


def _changing(change: Callable[..., object], *names: str) -> Handler:
    """A handler that calls ``change(scratch, *paths)``; ``names`` are the path parameters."""

    def handler(attempt: Attempt, scratch: Scratch, /, *args: Any, **kwargs: Any) -> None:
        paths = [*args, *(kwargs[name] for name in names[len(args) :])][: len(names)]
        if change(scratch, *paths) is not False:
            attempt.leave_out(Effect.FILE)

    return _by_path(handler)


def _symlink(scratch: Scratch, source: Any, target: Any) -> None:
    scratch.link(os.path.join(os.path.dirname(os.fsdecode(target)), os.fsdecode(source)), target)


def _truncate(attempt: Attempt, scratch: Scratch, path: Any, length: int) -> None:
    attempt.original(scratch.to_write(attempt, path, os.O_RDWR), length)


def _at_path(place: int | str, choose: Callable[[Attempt, Scratch, Any], Any]) -> Handler:
    """A handler for native code: ``choose`` gives the path to use, or None to skip the call."""

    def handler(attempt: Attempt, /, *args: Any, **kwargs: Any) -> Any:
        given: dict[Any, Any] = dict(enumerate(args)) | kwargs
        key = place if place in given else next((k for k in kwargs if is_path(kwargs[k])), None)
        if key is None or not is_path(given[key]):
            return GO_ON
        given[key] = choose(attempt, attempt.barrier.tool(Scratch), given[key])
        if given[key] is None:
            return None
        positional = [given.pop(index) for index in range(len(args))]
        with free(False):  # pickling, for one, runs the user's code
            return attempt.original(*positional, **given)

    return handler


def saving(place: int) -> Handler:
    """A handler for native code that writes a whole file, whose path is argument ``place``."""

    def choose(attempt: Attempt, scratch: Scratch, path: Any) -> str | None:
        return None if scratch.drops(attempt, path) else scratch.to_write(attempt, path)

    return _at_path(place, choose)


def loading(place: int) -> Handler:
    """A handler for native code that reads a file, whose path is argument ``place``."""
    return _at_path(place, lambda attempt, scratch, path: scratch.to_read(path))


def _ignored(attempt: Attempt, /, *_: Any, **__: Any) -> None:
    """Skip a sync: no scratch file needs to reach the disk."""


OWN_RUN_RULES = (Rule("os", "remove unlink rename replace", OwnRun.before_removal),)
RULES = (
    Rule("io", "FileIO", _by_path(_file_io)),
    Rule("builtins", "open", _by_path(_open)),
    Rule("os", "open", _by_path(_os_open)),
    Rule("os", "stat lstat listxattr getxattr statvfs", _by_path(_look)),
    Rule("os", "access", _by_path(_access)),
    Rule("os", "listdir", _by_path(_listdir)),
    Rule("os", "scandir", _by_path(_scandir)),
    Rule("os", "remove unlink rmdir", _changing(Scratch.remove, "path")),
    Rule("shutil", "rmtree", _changing(Scratch.remove, "path")),
    Rule("os", "rename replace", _changing(Scratch.move, "src", "dst")),
    Rule("os", "link", _changing(Scratch.link, "src", "dst")),
    Rule("os", "symlink", _changing(_symlink, "src", "dst")),
    Rule("os", "mkdir", _changing(Scratch.make_folder, "path")),
    Rule("os", "truncate", _by_path(_truncate)),
    Rule(
        "os", "chmod fchmod chown utime setxattr removexattr mkfifo mknod", leaving_out(Effect.FILE)
    ),
    Rule("os", "fsync fdatasync sync", _ignored),
)
