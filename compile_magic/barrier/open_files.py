"""Handlers for files that were open before the repeats began. Their buffers are never touched."""

from __future__ import annotations

import contextlib
import gc
import io
import os
import stat
from typing import Any

from compile_magic.barrier.attempt import (
    GO_ON,
    Attempt,
    Barrier,
    leaving_out,
    noting_made,
    unless_made,
)
from compile_magic.barrier.left_out import Effect
from compile_magic.barrier.scratch import Scratch
from compile_magic.barrier.stand_ins import Rule

_WRITES = ("write", "truncate")
_FILES = (io.TextIOWrapper, io.BufferedRandom, io.FileIO)
_CONSOLE = (1, 2)


def _users_descriptor(attempt: Attempt, file: Any) -> int | None:
    """The descriptor of a user's file; None if it is in memory, closed, or a scratch file."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        descriptor: int = file.fileno()
        return None if attempt.barrier.tool(Scratch).is_own(descriptor) else descriptor
    return None


def _path_of(file: Any, descriptor: int) -> str:
    with contextlib.suppress(OSError, TypeError, AttributeError):
        if os.path.samestat(os.stat(os.fspath(file.name)), os.fstat(descriptor)):
            return os.fsdecode(file.name)
    return f"/dev/fd/{descriptor}"  # it has been moved or deleted


def _on_copy(attempt: Attempt, file: Any, descriptor: int, *args: Any) -> Any:
    """Call the method on the file's scratch copy, from where the repeats have got to."""
    scratch, name = attempt.barrier.tool(Scratch), attempt.original.__name__
    path, is_text = _path_of(file, descriptor), isinstance(file, io.TextIOBase)
    if name == "write" and not file.readable():
        attempt.barrier.tool(_Files).logs[id(file)] = file, path
        if scratch.drops(attempt, path):
            return len(args[0])
    if file.readable():
        file.flush()  # the copy must hold what the own run wrote
    appends = "a" in str(getattr(file, "mode", "")) or (is_text and not file.readable())
    if name in (*_WRITES, "fileno"):
        location = scratch.to_write(attempt, path, os.O_APPEND if appends else os.O_RDWR)
    else:
        location = scratch.to_read(path, content=name.startswith("read"))
    mode = ("r+" if name in (*_WRITES, "fileno") else "r") + ("" if is_text else "b")
    if name == "fileno":  # for native code to write to; it lasts until the next call
        held = attempt.barrier.tool(_Files).for_native_code
        held[id(file)] = open(location, "ab")  # noqa: SIM115
        return held[id(file)].fileno()
    positions = attempt.barrier.changes.changing("positions", dict[int, int])
    with open(location, mode, encoding=file.encoding if is_text else None) as copy:
        if appends and (name == "write" or id(file) not in positions):
            copy.seek(0, os.SEEK_END)
        else:
            copy.seek(positions[id(file)] if id(file) in positions else file.tell())
        result = getattr(copy, name)(*args)
        positions[id(file)] = copy.tell()
    return result


class _Files:
    """What the barrier keeps for each of the user's open files, by the file's id."""

    def __init__(self, barrier: Barrier) -> None:
        self.logs: dict[int, tuple[Any, str]] = {}
        """Each file that is only written to, and its path."""
        self.for_native_code: dict[int, Any] = {}
        barrier.undo.callback(self.for_native_code.clear)


def _method(attempt: Attempt, file: Any, /, *args: Any) -> Any:
    name = attempt.original.__name__
    if getattr(file, "_finalizing", False):  # garbage, which may hold the own run's last lines
        return attempt.original(file, *args)
    scratch = attempt.barrier.tool(Scratch)
    if known := attempt.barrier.tool(_Files).logs.get(id(file)):
        if name == "flush":
            return None
        if name == "write" and scratch.drops(attempt, known[1]):
            return len(args[0])
    if file.closed and name in ("write", "flush"):  # the cell closed it after its step
        attempt.leave_out(Effect.FILE)
        return len(args[0]) if args else None
    if (descriptor := _users_descriptor(attempt, file)) is None:
        return GO_ON
    mode = os.fstat(descriptor).st_mode
    if name == "flush" or (name == "close" and file.writable()):
        return None
    if stat.S_ISREG(mode) and file.writable() and descriptor not in _CONSOLE:
        return _on_copy(attempt, file, descriptor, *args)
    if name == "write":
        if descriptor not in _CONSOLE:
            attempt.leave_out(Effect.MESSAGE)
        return len(args[0])
    if name.startswith("read") and stat.S_ISFIFO(mode):  # no answer would ever come
        attempt.refuse(Effect.MESSAGE)
    return attempt.original(file, *args) if stat.S_ISREG(mode) else GO_ON


def _write(attempt: Attempt, descriptor: int, data: Any, /, *_: Any) -> Any:
    if attempt.barrier.tool(Scratch).is_own(descriptor):
        return GO_ON
    if descriptor not in _CONSOLE:
        attempt.leave_out(Effect.FILE)
    return sum(map(len, data)) if isinstance(data, list | tuple) else len(data)


def _cut(attempt: Attempt, descriptor: int, length: int) -> None:
    if attempt.barrier.tool(Scratch).is_own(descriptor):
        attempt.original(descriptor, length)
    else:
        attempt.leave_out(Effect.FILE)


def _csv_rows(attempt: Attempt, writer: Any, rows: Any) -> Any:
    """Write CSV rows through the barrier, with a new writer: the old holds the real ``write``."""
    import csv

    write = next(
        item for item in gc.get_referents(writer) if getattr(item, "__name__", "") == "write"
    )
    file = getattr(write, "__self__", None)
    if not isinstance(file, _FILES) or not (file.closed or _users_descriptor(attempt, file)):
        return GO_ON
    text = io.StringIO()
    attempt.original(csv.writer(text, writer.dialect), rows)
    return _method(Attempt(attempt.barrier, attempt.position, write), file, text.getvalue())


def _compressed(attempt: Attempt, file: Any, data: Any = b"", /, *_: Any) -> Any:
    """Leave out writes to a compressed file: the compressor would no longer match its content."""
    if not file.closed and not file.writable():
        return GO_ON
    attempt.leave_out(Effect.FILE)
    return len(data) if attempt.original.__name__ == "write" else None


def _close_archive(attempt: Attempt, archive: Any) -> Any:
    return GO_ON if archive.mode == "r" else None


_METHODS = "write truncate flush close seek tell fileno read readline readinto"
_LEFT_OUT = unless_made(leaving_out(Effect.FILE))
_COMPRESSED = ("gzip:GzipFile", "bz2:BZ2File", "lzma:LZMAFile")
_ARCHIVES = ("zipfile:ZipFile", "tarfile:TarFile")
RULES = (
    *(Rule(f"_io:{kind.__name__}", _METHODS, _method) for kind in _FILES),
    Rule("io:BufferedWriter", "write truncate flush close seek tell fileno", _method),
    Rule("os", "write pwrite writev", _write),
    Rule("os", "ftruncate", _cut),
    Rule("_csv:Writer", "writerow writerows", _csv_rows),
    *(Rule(kind, "__init__", noting_made) for kind in (*_COMPRESSED, *_ARCHIVES, "shelve:Shelf")),
    *(Rule(kind, "write flush close", unless_made(_compressed)) for kind in _COMPRESSED),
    *(Rule(kind, "write writestr mkdir addfile", _LEFT_OUT) for kind in _ARCHIVES),
    *(Rule(kind, "close", unless_made(_close_archive)) for kind in _ARCHIVES),
    Rule("shelve:Shelf", "__setitem__ __delitem__ sync", _LEFT_OUT),
)
