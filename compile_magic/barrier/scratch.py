"""The file system as the repeats see it: the real one, under what they have done to it."""

from __future__ import annotations

import contextlib
import errno
import functools
import itertools
import os
import shutil
import stat
import tempfile
from typing import Any

from compile_magic.barrier.attempt import Attempt, Barrier, free
from compile_magic.barrier.left_out import Effect, Outcome
from compile_magic.compiler.captured import Position
from compile_magic.errors import ReadBackError

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_FILES, _NEW = "files", "files that no earlier moment holds"
_PREFIX = "compile-magic-scratch-"
_ANONYMOUS = getattr(os, "O_TMPFILE", -1)


class _Content:
    """Where the content of a file or folder is."""

    writer: Position | None = None
    is_dropped = False
    start: tuple[str, int] | None = None
    """The real file that this starts with, and its size. Until read, the copy has a hole there."""

    def __init__(self, location: str) -> None:
        self.location = location


class _Copy(_Content):
    """A file in the scratch folder, which lasts as long as some moment holds it."""

    def __init__(self, location: str, inodes: set[tuple[int, int]], writer: Position) -> None:
        super().__init__(location)
        self.writer, self._inodes, self._process = writer, inodes, os.getpid()
        descriptor = os.open(location, os.O_RDWR | os.O_CREAT, 0o600)
        self._inode = _inode(os.fstat(descriptor))
        os.close(descriptor)
        inodes.add(self._inode)

    def __del__(self) -> None:
        if os.getpid() == self._process:  # and not a loader's worker
            with free(), contextlib.suppress(OSError, AttributeError):
                self._inodes.discard(self._inode)
                os.remove(self.location)


class _Fresh(set[_Content]):
    """The copies that may be written in place. A later moment starts with none."""

    def __copy__(self) -> _Fresh:
        return _Fresh()


def _inode(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _resolved(start: str, name: str) -> tuple[str, str]:
    """A path with its folders' links followed, and with its own followed too."""
    folder, last = os.path.split(os.path.abspath(os.path.join(start, name)))
    link = os.path.join(os.path.realpath(folder), last)
    return link, link if folder.startswith("/dev") else os.path.realpath(link)


def is_scratch(path: Any) -> bool:
    return os.sep + _PREFIX in os.fsdecode(path)


def _missing(path: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)


class Scratch:
    """The repeats' view of the files. Use it inside a handler, with the step's own paths."""

    def __init__(self, barrier: Barrier) -> None:
        self._barrier, self._changes = barrier, barrier.changes
        self.folder = tempfile.mkdtemp(prefix=_PREFIX)
        barrier.undo.callback(shutil.rmtree, self.folder, ignore_errors=True)
        self._numbers = itertools.count()
        self._inodes = {_inode(os.stat(os.devnull))}
        self._resolved = functools.lru_cache(2**14)(_resolved)
        self._written_once: set[Position] = set()
        self._empty = self._new_location()
        os.mkdir(self._empty)
        self._nothing = self._new_location()
        os.close(os.open(self._nothing, os.O_CREAT, 0o600))

    def _new_location(self) -> str:
        return os.path.join(self.folder, f"{os.getpid()}-{next(self._numbers)}")

    def put_back(self, path: str, content: bytes) -> None:
        """Let a file that the own run used up be there again."""
        with open(location := self._new_location(), "wb") as stream:
            stream.write(content)
        self._set(self._key(path), _Content(location))

    def _key(self, path: Any, *, follow: bool = True) -> str:
        name = os.fsdecode(path)
        link, target = self._resolved("" if os.path.isabs(name) else os.getcwd(), name)
        return target if follow and link not in self._entries else link

    @property
    def _entries(self) -> dict[str, _Content | None]:
        """What the repeats have changed, by absolute path; None for what has been deleted."""
        return self._changes.get(_FILES, {})

    def _set(self, key: str, content: _Content | None) -> None:
        self._changes.changing(_FILES, dict[str, _Content | None])[key] = content

    def _find(self, key: str) -> _Content | None:
        entries, folder = self._entries, key
        while entries and folder not in entries and (above := os.path.dirname(folder)) != folder:
            folder = above
        if folder not in entries:
            return _Content(key)
        found = entries[folder]
        return (
            found
            if found is None or folder == key
            else _Content(found.location + key[len(folder) :])
        )

    def is_own(self, descriptor: int) -> bool:
        """Whether writing to a descriptor changes nothing of the user's."""
        return _inode(os.fstat(descriptor)) in self._inodes

    def to_read(self, path: Any, *, follow: bool = True, content: bool = True) -> Any:
        """Where a path's content is, or without ``content``, its size and kind."""
        if not self._entries or is_scratch(path):
            return path
        found = self._find(key := self._key(path, follow=follow))
        if found is None:
            raise _missing(os.fspath(path))
        if found.writer is not None:
            self._barrier.met[Effect.FILE, found.writer] = Outcome.SCRATCH_COPY
            if found.is_dropped:
                raise ReadBackError(found.writer)
        if content:
            self._fill(found)
        return path if found.location == key else found.location

    @staticmethod
    def _fill(copy: _Content) -> None:
        if copy.start is not None:
            with open(copy.start[0], "rb") as source, open(copy.location, "r+b") as target:
                for done in range(0, copy.start[1], 2**20):
                    target.write(source.read(min(2**20, copy.start[1] - done)))
            copy.start = None

    def drops(self, attempt: Attempt, path: Any) -> bool:
        """Let a write vanish, and say so, if its line is known never to be read back."""
        if is_scratch(path):
            return False
        attempt.leave_out(Effect.FILE)
        if self._barrier.on_new_path:
            self._written_once.add(attempt.position)
            return False
        is_read = self._barrier.met[Effect.FILE, attempt.position] is Outcome.SCRATCH_COPY
        if is_read or attempt.position not in self._written_once:
            return False
        dropped = _Content(self._nothing)
        dropped.writer, dropped.is_dropped = attempt.position, True
        self._set(self._key(path), dropped)
        return True

    def to_write(self, attempt: Attempt, path: Any, flags: int = os.O_TRUNC) -> str:
        """A scratch file that stands for the path, with its content unless that is to be cut."""
        attempt.leave_out(Effect.FILE)
        key = self._key(path)
        fresh, old = self._changes.changing(_NEW, _Fresh), self._find(key)
        keeps = old is not None and not flags & (os.O_TRUNC | os.O_EXCL)
        if old is not None and keeps and old.is_dropped:
            self.to_read(path)
        if old is None or old not in fresh or not keeps:
            copy = _Copy(self._new_location(), self._inodes, attempt.position)
            if old is not None and keeps:
                self._take_over(old, copy)
            fresh.discard(old)
            fresh.add(old := copy)
            self._set(key, copy)
        if not flags & os.O_APPEND or flags & os.O_RDWR:
            self._fill(old)
        return old.location

    @staticmethod
    def _take_over(old: _Content, copy: _Copy) -> None:
        if not os.path.isfile(old.location):
            return
        is_copy = isinstance(old, _Copy)
        copy.start = old.start if is_copy else (old.location, os.path.getsize(old.location))
        size = copy.start[1] if copy.start else 0
        with open(old.location, "rb") as source, open(copy.location, "r+b") as target:
            target.truncate(size)
            if is_copy:
                shutil.copyfileobj(_at(source, size), _at(target, size))

    def open(self, attempt: Attempt, path: Any, flags: int) -> int:
        """Stand in for ``os.open``. A file that the own run made can be created again."""
        if not flags & WRITING or is_scratch(path):
            return os.open(self.to_read(path), flags)
        if flags & _ANONYMOUS == _ANONYMOUS:
            path, flags = self._new_location(), flags & ~_ANONYMOUS | os.O_CREAT
        if not flags & os.O_CREAT:
            os.stat(self.to_read(path, content=False))
        return os.open(self.to_write(attempt, path, flags), flags & ~os.O_EXCL)

    def remove(self, path: Any) -> None:
        """Delete a file, or a folder with all in it, from the repeats' view."""
        self._take(self._key(path, follow=False))

    def _take(self, key: str) -> dict[str, _Content | None]:
        """Delete a path. Gives what it and all under it held, by the rest of their paths."""
        taken = {"": self._find(key)}
        entries = self._changes.changing(_FILES, dict[str, _Content | None])
        for inside in [other for other in entries if other.startswith(key + os.sep)]:
            taken[inside[len(key) :]] = entries.pop(inside)
        entries[key] = None
        return taken

    def move(self, source: Any, target: Any) -> None:
        """Rename a path. If it is missing, the own run moved it, so the target stays as it is."""
        found = self._find(key := self._key(source, follow=False))
        if found is not None and os.path.lexists(found.location):
            taken = self._take(key)
            self._take(key := self._key(target, follow=False))
            for rest, content in taken.items():
                self._set(key + rest, content)

    def link(self, source: Any, target: Any) -> None:
        self._set(self._key(target, follow=False), self._find(self._key(source)))

    def make_folder(self, path: Any) -> bool:
        """Make a folder in the repeats' view. Returns False if there is one already."""
        found = self._find(key := self._key(path))
        if found is not None and os.path.isdir(found.location):
            return False
        self._set(key, _Content(self._empty))
        return True

    def names_in(self, path: Any) -> list[str] | None:
        """The names that the repeats see in a folder; None if they are the real ones."""
        key, entries = self._key(path), self._entries
        own = {os.path.basename(k): v for k, v in entries.items() if os.path.dirname(k) == key}
        location = self.to_read(path)
        if not own and location is path:
            return None
        real = [name for name in os.listdir(location) if name not in own]
        return real + [name for name, content in own.items() if content is not None]

    def is_folder(self, path: Any) -> bool:
        """Whether a path is a folder. Unlike ``os.stat``, this does not count as reading back."""
        found = self._find(self._key(path))
        return found is not None and stat.S_ISDIR(os.stat(found.location).st_mode)


def _at(stream: Any, position: int) -> Any:
    stream.seek(position)
    return stream
