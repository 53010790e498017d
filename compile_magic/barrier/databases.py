"""Handlers for sqlite. From its first write on, a repeat works on a copy of the database."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from compile_magic.barrier.attempt import GO_ON, Attempt, Barrier, leaving_out
from compile_magic.barrier.left_out import Effect
from compile_magic.barrier.stand_ins import Rule

_START = r"(?is)(\s|--[^\n]*|/\*.*?\*/)*"
_READS = re.compile(
    _START + r"(select|values|explain|pragma[^=]*$|with(?!.*\b(insert|update|delete|replace)\b))"
)
_OF_NO_ROW = re.compile(_START + r"(begin|commit|end|rollback|savepoint|release|vacuum|pragma|$)")
Write = tuple[str, str, Any]
"""A cursor's method, a statement and its parameters."""


class _Copy:
    """A database as the own run left it, to which any list of writes can be applied."""

    def __init__(self, real: Any) -> None:
        sqlite3 = sys.modules["sqlite3"]
        self.connection = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        if real.in_transaction:  # a backup would wait for its end
            with _plain_rows(real):
                self.connection.executescript("\n".join(real.iterdump()))
        else:
            real.backup(self.connection)
        self.connection.execute("savepoint start")
        self._applied: list[Write] = []

    def _is_at(self, writes: list[Write]) -> bool:
        return len(writes) == len(self._applied) and (not writes or writes[-1] is self._applied[-1])

    def bring_to(self, writes: list[Write]) -> None:
        if not self._is_at(writes):
            self.connection.execute("rollback to start")
            self._applied = []
            for write in writes:
                self.apply(write, self.connection.cursor())

    def apply(self, write: Write, cursor: Any) -> None:
        """Run a write on the copy. A row or table that the own run already made is no error."""
        sqlite3 = sys.modules["sqlite3"]
        self._applied.append(write)
        try:
            getattr(sqlite3.Cursor, write[0])(cursor, *write[1:])
        except (sqlite3.IntegrityError, sqlite3.OperationalError) as error:
            if not re.search("UNIQUE|already exists", str(error)):
                raise


@contextlib.contextmanager
def _plain_rows(connection: Any) -> Iterator[None]:
    factory, connection.row_factory = connection.row_factory, None
    try:
        yield
    finally:
        connection.row_factory = factory


class _Databases:
    def __init__(self, barrier: Barrier) -> None:
        self._barrier = barrier
        self._copies: dict[Hashable, _Copy] = {}
        self.homes: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        """Each cursor that a repeat has given a statement, and its own connection."""
        self.missing: dict[int, tuple[Any, str]] = {}
        """By its id, each connection that stands for a missing file, and that file's path."""
        barrier.undo.callback(self._close)

    def _close(self) -> None:
        for cursor, connection in list(self.homes.items()):
            if cursor.connection is connection:
                continue
            with contextlib.suppress(sys.modules["sqlite3"].Error):  # it has been closed
                _move(cursor, connection)
        for copy in self._copies.values():
            copy.connection.close()

    def _key(self, connection: Any) -> Hashable:
        if id(connection) in self.missing:
            return self.missing[id(connection)][1]
        cursor = connection.cursor()
        cursor.row_factory = None
        file: str = cursor.execute("pragma database_list").fetchone()[2]
        return file or id(connection)

    def run(self, attempt: Attempt, cursor: Any, write: Write) -> None:
        real = self.homes.setdefault(cursor, cursor.connection)
        key, is_read = self._key(real), bool(_READS.match(write[1]))
        if not is_read and _OF_NO_ROW.match(write[1]):
            return
        if is_read and key not in self._copies:
            cursor.execute(*write[1:])
            return
        copy = self._copies[key] = self._copies.get(key) or _Copy(real)
        copy.bring_to(self._barrier.changes.get(("rows", key), []))
        _move(cursor, copy.connection)
        if is_read:
            cursor.execute(*write[1:])
        else:
            attempt.leave_out(Effect.ROW)
            copy.apply(write, cursor)
            self._barrier.changes.changing(("rows", key), list[Write]).append(write)


def _move(cursor: Any, connection: Any) -> None:
    factory = cursor.row_factory
    sys.modules["sqlite3"].Cursor.__init__(cursor, connection)
    cursor.row_factory = factory


def _statements(script: str) -> Iterator[str]:
    statement = ""
    for part in script.split(";"):
        statement += f"{part};"
        if sys.modules["sqlite3"].complete_statement(statement):
            yield statement.rstrip(";")
            statement = ""


def _is_closed(connection: Any) -> bool:
    try:
        return connection.total_changes is None
    except sys.modules["sqlite3"].ProgrammingError:
        return True


def _cursor(attempt: Attempt, connection: Any, /, *_: Any) -> Any:
    """Handle ``cursor()``: a closed connection gives an empty cursor that counts as closed."""
    if not _is_closed(connection := getattr(connection, "connection", connection)):
        return GO_ON
    return _ClosedCursor(connection)


class _ClosedCursor:
    lastrowid, rowcount = None, 1

    def __init__(self, connection: Any) -> None:
        self.connection = connection

    def __getattr__(self, name: str) -> Any:
        return getattr(self.connection, name)


def _executing(cursor_of: Callable[[Any], Any]) -> Callable[..., Any]:
    def handler(attempt: Attempt, owner: Any, sql: str, parameters: Any = (), /) -> Any:
        if _is_closed(getattr(owner, "connection", owner)):  # by the cell, after its step
            if _READS.match(sql):
                attempt.refuse(Effect.ROW)
            attempt.leave_out(Effect.ROW)
            return _cursor(attempt, owner)
        name, cursor = attempt.original.__name__, cursor_of(owner)
        writes: list[Write] = [
            (name, sql, list(parameters) if name == "executemany" else parameters)
        ]
        if name == "executescript":
            writes = [("execute", statement, ()) for statement in _statements(sql)]
        for write in writes:
            attempt.barrier.tool(_Databases).run(attempt, cursor, write)
        return cursor

    return handler


def _connect(attempt: Attempt, database: Any, *args: Any, **kwargs: Any) -> Any:
    """Connect as usual, but in memory if the file is missing: connecting would create it."""
    path = re.sub(r"^file:(//)?|\?.*", "", os.fsdecode(database))
    is_missing = path not in ("", ":memory:") and not os.path.exists(path)
    connection = attempt.original(":memory:" if is_missing else database, *args, **kwargs)
    if is_missing:
        attempt.barrier.tool(_Databases).missing[id(connection)] = (
            connection,
            os.path.realpath(path),
        )
    attempt.barrier.note_made(connection)
    return connection


def _fetch(attempt: Attempt, cursor: Any, /, *_: Any, **__: Any) -> Any:
    """Refuse to fetch the rows of a query from before the repeats: they would be used up."""
    return GO_ON if cursor in attempt.barrier.tool(_Databases).homes else attempt.refuse(Effect.ROW)


def _ending(attempt: Attempt, connection: Any, /, *_: Any) -> Any:
    """Commit, roll back or close only a repeat's connection: the own run's transaction stays."""
    return GO_ON if attempt.barrier.has_made(connection) else None


_EXECUTE = "execute executemany executescript"
RULES = (
    Rule("sqlite3", "connect", _connect),
    Rule("sqlite3:Connection", _EXECUTE, _executing(lambda connection: connection.cursor())),
    Rule("sqlite3:Cursor", _EXECUTE, _executing(lambda cursor: cursor)),
    Rule("sqlite3:Connection", "commit rollback close __exit__", _ending),
    Rule("sqlite3:Cursor", "fetchone fetchmany fetchall", _fetch),
    Rule("sqlite3:Connection", "cursor", _cursor),
    Rule("sqlite3:Connection", "__enter__", lambda attempt, connection: connection),
    Rule("sqlite3:Connection", "backup", leaving_out(Effect.ROW)),
)
