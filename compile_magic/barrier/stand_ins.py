"""Put stand-ins in place of the functions through which Python reaches the world.

A stand-in hands the step's calls to a handler, and makes everyone else's as they are. So the
step's code is never changed, and a call that is rare is met as surely as one that is not.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import inspect
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from compile_magic.barrier.aliases import swap_everywhere
from compile_magic.barrier.attempt import GO_ON, THREAD, Attempt, Barrier, Handler, free
from compile_magic.barrier.callers import step_line
from compile_magic.compiler.captured import OUTSIDE_CALL
from compile_magic.compiler.dynamo.frames import break_graphs_at, never_compile
from compile_magic.compiler.eager_trace import in_backward
from compile_magic.state.reach import STANDS_IN_FOR, Variables, assign, assign_back, links

Function = Callable[..., Any]
_IN_REPEATS: dict[int, Function] = {}
_NAMES: set[str] = set()
STANDING: list[Barrier] = []
_IMMUTABLE, _SUBCLASSABLE = 1 << 8, 1 << 10  # among a type's flags


@dataclass(frozen=True)
class Rule:
    owner: str
    """A module, or ``module:Class``. The rule is void until that module is imported."""
    names: str
    """The names of the owner's functions, with spaces between. Missing ones are passed over."""
    handler: Handler

    def __post_init__(self) -> None:
        _NAMES.update(self.names.split())


def barrier_here() -> Barrier | None:
    """The barrier over this thread, if any. On a GPU, autograd runs hooks on its own threads."""
    barrier = THREAD.barrier or (STANDING[-1] if STANDING and in_backward() else None)
    # A library's worker that a repeat happened to start serves the user afterwards.
    return None if barrier is None or barrier.is_down or THREAD.is_free else barrier


def like(original: Function, stand_in: Function) -> Function:
    functools.update_wrapper(stand_in, original, updated=())
    del vars(stand_in)["__wrapped__"]  # Dynamo would judge the stand-in by that
    vars(stand_in)[STANDS_IN_FOR] = original
    never_compile(stand_in)
    break_graphs_at(stand_in, OUTSIDE_CALL)
    return stand_in


@functools.cache  # Dynamo remembers functions by their ids
def in_repeats(original: Function, handler: Handler) -> Function:
    """A stand-in whose handler gets an ``Attempt``."""

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        barrier = barrier_here()
        if barrier is not None and (position := step_line(sys._getframe(1))) is not None:
            with free():
                result = handler(Attempt(barrier, position, original), *args, **kwargs)
            if result is not GO_ON:
                return result
        return original(*args, **kwargs)

    _IN_REPEATS[id(original)] = like(original, stand_in)
    return stand_in


def behind_barrier(original: Function) -> Function:
    """A function's barrier stand-in, if any, so that one kept by the own run cannot bypass it."""
    return _IN_REPEATS.get(id(original), original)


@functools.cache
def in_own_run(original: Function, handler: Handler) -> Function:
    """A stand-in that only listens: its handler gets the record, the line and the result too."""

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        result, own_run = behind_barrier(original)(*args, **kwargs), THREAD.own_run
        if own_run is not None and (position := step_line(sys._getframe(1))) is not None:
            handler(own_run, position, result, *args)
        return result

    return like(original, stand_in)


@functools.cache
def before_in_own_run(original: Function, handler: Handler) -> Function:
    """A listening stand-in whose handler gets the record and the arguments before the call."""

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        if THREAD.own_run is not None and step_line(sys._getframe(1)) is not None:
            handler(THREAD.own_run, *args, **kwargs)
        return behind_barrier(original)(*args, **kwargs)

    return like(original, stand_in)


@functools.cache
def _class_like(original: type, construct: Function) -> type:
    """A class that calls ``construct``, but is otherwise the original, as to ``isinstance``."""

    class Like(type(original)):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            make = construct if cls is stand_in else super().__call__
            return make(*args, **kwargs)

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, original) if cls is stand_in else cls in type(value).__mro__

    stand_in: type = Like(original.__name__, (original,), {STANDS_IN_FOR: original})
    return stand_in


def _table(owner: Any) -> dict[str, Any]:
    """The dict behind ``vars``, which for a class is only a view."""
    found = vars(owner)
    return found if isinstance(found, dict) else gc.get_referents(found)[0]


def _set(owner: Any, name: str, value: Any) -> None:
    """Set an attribute, even on a built-in type. None removes it.

    Open files, sqlite's connections and ``SimpleQueue`` are built-in types, which refuse
    ``setattr``. Their instances cannot all be found, so the type's own table is changed.
    """
    if isinstance(owner, type) and not owner.__flags__ & _IMMUTABLE:
        return (
            type.__delattr__(owner, name) if value is None else type.__setattr__(owner, name, value)
        )
    if value is None:
        del _table(owner)[name]
    else:
        _table(owner)[name] = value
    if isinstance(owner, type):
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))


def _owner(path: str) -> Any:
    module, _, kind = path.partition(":")
    found = sys.modules.get(module)
    return getattr(found, kind, None) if kind else found


class StandIns:
    """Stand-ins that stay until ``close``. ``make`` builds each, as ``in_repeats`` does."""

    def __init__(self, make: Callable[[Function, Handler], Function]) -> None:
        self._make = make
        self._waiting: list[Rule] = []
        self._placed: list[tuple[Any, str, Any, Any]] = []
        self._by_original: dict[int, Function] = {}
        self._undo = contextlib.ExitStack()

    def add(self, rules: Iterable[Rule] = ()) -> None:
        """Place stand-ins for these rules, and for earlier ones whose modules have now loaded."""
        rules, self._waiting = [*self._waiting, *rules], []
        for rule in rules:
            if (owner := _owner(rule.owner)) is None:
                self._waiting.append(rule)
                continue
            for name in rule.names.split():
                original = inspect.getattr_static(owner, name, None)
                if isinstance(original, staticmethod):
                    self.put(owner, name, staticmethod(self._make(original.__func__, rule.handler)))
                elif isinstance(original, type) and original.__flags__ & _SUBCLASSABLE:
                    self._by_original[id(original)] = _class_like(
                        original, self._make(original, rule.handler)
                    )
                    self.put(owner, name, self._by_original[id(original)])
                elif callable(original):
                    if isinstance(owner, type) or id(original) not in self._by_original:
                        self._by_original[id(original)] = self._make(original, rule.handler)
                    stand_in = self._by_original[id(original)]
                    if not isinstance(owner, type):  # so that it pickles by this name
                        stand_in.__module__, stand_in.__qualname__ = rule.owner, name
                    self.put(owner, name, stand_in)

    def put(self, owner: Any, name: str, stand_in: Any) -> None:
        self._placed.append((owner, name, vars(owner).get(name), stand_in))
        _set(owner, name, stand_in)

    def follow_imports(self) -> None:
        """Put the stand-ins also into the modules that did ``from os import remove``."""
        self._undo.callback(self._take_out_of_modules)
        swap_everywhere(self._by_original, _NAMES)

    def _take_out_of_modules(self) -> None:
        made = self._by_original.values()
        swap_everywhere({id(stand_in): vars(stand_in)[STANDS_IN_FOR] for stand_in in made}, _NAMES)

    def in_place_of(self, value: Any) -> Any:
        """The stand-in for a function, or for a method that was bound before; or else None."""
        if isinstance(value, functools.partial):
            inner = self.in_place_of(value.func)
            return inner and functools.partial(inner, *value.args, **value.keywords)
        if isinstance(value, types.MethodType | types.BuiltinMethodType):
            now = inspect.getattr_static(type(value.__self__), getattr(value, "__name__", ""), None)
            original: Any = getattr(now, STANDS_IN_FOR, None)
            if hasattr(original, "__get__") and original.__get__(value.__self__) == value:
                return types.MethodType(now, value.__self__)
        return self._by_original.get(id(value))

    def close(self) -> None:
        for owner, name, before, stand_in in reversed(self._placed):
            if vars(owner).get(name) is stand_in:  # or else the user has put their own there
                _set(owner, name, before)
        self._placed = []
        self._undo.close()


@contextlib.contextmanager
def in_references(objects: Iterable[Any], in_place_of: Callable[[Any], Any]) -> Iterator[None]:
    """For a block, replace the functions that objects hold, as after ``log = file.write``."""
    with contextlib.ExitStack() as stack:
        for holder in objects:
            if isinstance(holder, Variables | dict | list | type | types.CellType):
                for via, key, value in list(links(holder)):
                    if callable(value) and (stand_in := in_place_of(value)) is not None:
                        if assign(holder, via, key, stand_in):
                            stack.callback(assign_back, holder, via, key, stand_in, value)
        yield
