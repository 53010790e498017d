"""Native code that we do not know. Linux counts what each thread writes, but only afterwards.

So each such function that the user's code names is watched. One that is seen to write, in the own
run or in a repeat, is left out from then on, and gives the results that it gave.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.machinery
import inspect
import itertools
import os
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from compile_magic.barrier.attempt import THREAD, Attempt, Handler, free
from compile_magic.barrier.callers import COMPILERS, step_line
from compile_magic.barrier.files import is_path
from compile_magic.barrier.left_out import Effect, Outcome
from compile_magic.barrier.libraries import SAVERS
from compile_magic.barrier.own_run import OwnRun
from compile_magic.barrier.scratch import Scratch
from compile_magic.barrier.stand_ins import (
    Rule,
    StandIns,
    barrier_here,
    behind_barrier,
    in_references,
    like,
)
from compile_magic.compiler.captured import OUTSIDE_CALL
from compile_magic.compiler.dynamo.frames import break_graphs_at, never_compile
from compile_magic.runtime.user_code import home_of
from compile_magic.state.reach import Variables, is_in

Function = Callable[..., Any]
_COUNTERS = "/proc/thread-self/io"
_KNOWN = (
    *(*COMPILERS, "PIL", "matplotlib", "numpy", "pandas", "psutil", "regex", "safetensors"),
    *("scipy", "sklearn", "tokenizers", "torch", "yaml", "zmq"),
)
"""Packages left unwatched: they write through Python or a rule, or only to their own caches."""
_POINTER: Any = ctypes._CFuncPtr  # type: ignore[attr-defined]
_WAKE_UP_BYTES = 8
_NATIVE = tuple(importlib.machinery.EXTENSION_SUFFIXES)
_KNOWN_WRITERS = [
    Rule(owner, names, print)  # nothing is handed to a handler
    for owner, names in (
        ("_io:FileIO", "write"),
        ("os", "write sendfile copy_file_range"),
        ("numpy:ndarray", "tofile"),
        ("ssl:SSLSocket", "do_handshake read send unwrap write"),
        ("PIL.ImageFile", "_save"),
        ("sqlite3:Connection", "execute executemany executescript commit close __exit__"),
        ("sqlite3:Cursor", "execute executemany executescript"),
    )
]


class _Counts(threading.local):
    """Bytes and calls that this thread has written in ways that the barrier knows."""

    known = (0, 0)


_COUNTS = _Counts()


def _unexplained() -> tuple[int, int]:
    """The bytes and calls that this thread has written so far, less the known ones."""
    with free():
        descriptor = os.open(_COUNTERS, os.O_RDONLY)
    try:
        words = os.read(descriptor, 256).split()
    finally:
        os.close(descriptor)
    return int(words[3]) - _COUNTS.known[0], int(words[7]) - _COUNTS.known[1]


@contextlib.contextmanager
def explained() -> Iterator[list[bool]]:
    """Count a block's writes as known. The list gains an item if there were others in it."""
    before, found = _unexplained(), list[bool]()
    try:
        yield found
    finally:
        size, calls = (now - then for now, then in zip(_unexplained(), before, strict=True))
        _COUNTS.known = _COUNTS.known[0] + size, _COUNTS.known[1] + calls
        if size != _WAKE_UP_BYTES * calls:  # an event loop or a driver wakes its own thread so
            found.append(True)


@functools.cache
def _explaining(original: Function, _: Handler) -> Function:
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        with explained():
            return behind_barrier(original)(*args, **kwargs)

    return like(original, stand_in)


@functools.lru_cache(maxsize=1024)
def _is_unknown_package(package: str) -> bool:
    """Whether a package has unknown native code. Not if built on torch: Dynamo traces that."""
    if package in sys.stdlib_module_names or package == "__main__" or is_in(package, _KNOWN):
        return False
    names = [name for name in list(sys.modules) if is_in(name, (package,))]
    scopes = [getattr(sys.modules[name], "__dict__", {}) for name in names]
    scopes = [scope for scope in scopes if is_in(str(scope.get("__name__")), (package,))]
    is_native = any(str(scope.get("__file__")).endswith(_NATIVE) for scope in scopes)
    return is_native and not any("torch" in scope for scope in scopes)


def _home(kind: type) -> str:
    home = home_of(kind)
    return _exporter_of(kind) if home == "builtins" else home


@functools.lru_cache(maxsize=256)
def _exporter_of(kind: type) -> str:
    """The native module that exports a class. One given no module claims to be built in."""
    for name, module in list(sys.modules.items()):
        scope = vars(module) if type(module) is types.ModuleType else {}
        if scope.get(kind.__name__) is kind and str(scope.get("__file__")).endswith(_NATIVE):
            return name
    return "builtins"


def is_unknown(value: Any) -> bool:
    """Whether a module, function or object belongs to native code that we do not know."""
    if isinstance(value, ctypes.CDLL | _POINTER):
        return True
    if isinstance(value, types.ModuleType):
        home = value.__name__
    elif (
        isinstance(value, types.MethodType | types.BuiltinMethodType) and value.__self__ is not None
    ):
        return is_unknown(value.__self__) or _is_unknown_package(
            str(value.__module__).partition(".")[0]
        )
    else:
        home = (
            str(value.__module__)
            if inspect.isroutine(value) and hasattr(value, "__module__")
            else _home(type(value))
        )
    return _is_unknown_package(home.partition(".")[0])


def _name(function: Function) -> str:
    return getattr(function, "__qualname__", None) or getattr(function, "__name__", "")


def _group(function: Function) -> str:
    """The key under which a function counts as a writer. All ctypes functions share one.

    Of ``fopen``, ``fputs`` and ``fclose``, only the last is seen to write.
    """
    return "ctypes" if isinstance(function, _POINTER) else _name(function)


def has_written(function: Any, own_run: OwnRun) -> bool:
    return _can_be_watched(function) and _group(function) in own_run.native_writers


class Watched:
    """Stands in for an unknown native function. Attributes such as ``argtypes`` pass through."""

    def __init__(self, function: Function) -> None:
        source = "native", _name(function)
        vars(self).update(_as_parameter_=function, _source=source, _group=_group(function))

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_as_parameter_"], name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._as_parameter_, name, value)

    def __get__(self, owner: Any, kind: Any = None) -> Any:
        return (
            self
            if owner is None or not hasattr(self._as_parameter_, "__get__")
            else types.MethodType(self, owner)
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        function, barrier = self._as_parameter_, barrier_here()
        own_run = THREAD.own_run if barrier is None else barrier.own_run
        if own_run is None or (position := step_line(sys._getframe(1))) is None:
            return function(*args, **kwargs)
        if barrier is not None:
            attempt = Attempt(barrier, position, function)
            if self._group in own_run.native_writers:
                attempt.leave_out(Effect.NATIVE)
                known = own_run.answers.get(self._source)
                return attempt.next_answer(self._source, Effect.NATIVE) if known else None
            with free():
                args = tuple(_as_read(barrier.tool(Scratch), value) for value in args)
            files_written = barrier.changes.moment()
        with explained() as wrote:
            result = function(*args, **kwargs)
        if wrote or self._group == "ctypes":
            own_run.add(self._source, result)
        if wrote and (barrier is None or barrier.changes.moment() is files_written):
            own_run.native_writers.add(self._group)
            if barrier is not None:
                barrier.met[Effect.NATIVE, position] = Outcome.HAPPENED
        return result


never_compile(Watched.__call__)
break_graphs_at(Watched.__call__, OUTSIDE_CALL)


def _as_read(scratch: Scratch, value: Any) -> Any:
    """The scratch copy's path if an argument names a file that a repeat wrote; else as it is."""
    if is_path(value) and not isinstance(value, bytes):
        with contextlib.suppress(OSError, ValueError):
            return scratch.to_read(value)
    return value


def _callables(owner: Any, names: Iterable[str], seen: set[int]) -> Iterator[tuple[Any, str, Any]]:
    """Each function of a module, a library or a class that has one of these names."""
    if id(owner) in seen:
        return
    seen.add(id(owner))
    for name in names:
        is_library = isinstance(owner, ctypes.CDLL) and not name.startswith("_")
        found = (
            getattr(owner, name, None) if is_library else inspect.getattr_static(owner, name, None)
        )
        if isinstance(found, types.ModuleType) and is_unknown(found):
            yield from _callables(found, names, seen)
        elif _can_be_watched(found):
            yield owner, name, found


def _can_be_watched(value: Any) -> bool:
    is_function = inspect.isroutine(value) or isinstance(value, _POINTER)
    is_special = isinstance(
        value, Watched | staticmethod | classmethod | types.ClassMethodDescriptorType
    )
    return is_function and callable(value) and not is_special


def suspects_among(objects: Sequence[Any]) -> list[Any]:
    """The unknown native code among some objects, and among the modules that they name."""
    variables = (value for value in objects if isinstance(value, Variables))
    named = (v.scope.get(name, sys.modules.get(name)) for v in variables for name in v.names)
    modules = [value for value in named if isinstance(value, types.ModuleType)]
    return [value for value in (*objects, *modules) if is_unknown(value)]


def _watched(value: Any) -> Watched | None:
    return Watched(value) if _can_be_watched(value) and is_unknown(value) else None


class Watches:
    """Keeps the unknown functions that some objects name watched, until ``close``."""

    def __init__(self) -> None:
        self._stand_ins, self._undo = StandIns(_explaining), contextlib.ExitStack()
        self._undo.callback(self._stand_ins.close)
        self._has_any = False

    def add(self, objects: Sequence[Any]) -> bool:
        """Watch the unknown native code that these objects name. Says whether any is watched."""
        variables = [value for value in objects if isinstance(value, Variables)]
        names = {name for value in variables for name in value.names} | {"__setitem__"}
        if not (suspects := suspects_among(objects)) or not self._start():
            return False
        self._undo.enter_context(in_references(objects, _watched))
        seen: set[int] = set()
        for value in itertools.filterfalse(_can_be_watched, suspects):
            owner = value if isinstance(value, types.ModuleType | ctypes.CDLL) else type(value)
            for holder, name, function in list(_callables(owner, names, seen)):
                self._stand_ins.put(holder, name, Watched(function))
        return True

    def watched(self, callee: Any) -> Any:
        """What to call in place of a function that the cell calls directly."""
        stand_in = _watched(callee)
        return stand_in if stand_in is not None and self._start() else callee

    def unplaced(self) -> contextlib.AbstractContextManager[list[bool]]:
        """Yield a list that gains an item if native code writes outside the watched calls."""
        return explained() if self._has_any else contextlib.nullcontext([])

    def _start(self) -> bool:
        """Start counting writes, and say whether this system can."""
        if not self._has_any and os.path.exists(_COUNTERS):
            self._has_any = True
            self._stand_ins.add([*_KNOWN_WRITERS, *SAVERS])
            self._stand_ins.follow_imports()
        return self._has_any

    def close(self) -> None:
        self._undo.close()
