"""Keep the repeats away from the user's iterators, which cannot be wound back."""

from __future__ import annotations

import contextlib
import io
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from compile_magic.runtime.user_code import home_of, is_users, is_users_class
from compile_magic.state import threads
from compile_magic.state.paths import Paths
from compile_magic.state.reach import Variables, assign, assign_back, links
from compile_magic.state.stand_ins import Noting, Replaying, StandIn, Taken, Tripwire

_OF_AN_OUTLET = ("write", "execute", "put")
"""Methods that mark an iterator which a step feeds: a file, a cursor or a streamer of tokens."""


def is_consumable(value: Any) -> bool:
    """Whether a value is an iterator whose position the state guard cannot record."""
    if not isinstance(value, Iterator) or isinstance(value, io.IOBase | StandIn):
        return False
    is_outlet = any(hasattr(type(value), name) for name in _OF_AN_OUTLET)
    return not (is_outlet or is_users_class(type(value)))


def _is_librarys(holder: Any, paths: Paths) -> bool:
    """Whether the nearest object that is more than a container is a library's."""
    for item in paths.holders(holder):
        if isinstance(item, Variables | torch.nn.Module) or is_users_class(type(item)):
            return False
        if isinstance(item, types.FunctionType):
            return not is_users(item.__code__.co_filename)
        if home_of(type(item)) not in ("builtins", "collections", "functools", "types"):
            return True
    return False


@contextlib.contextmanager
def _replaced(
    roots: Iterable[tuple[str, Any]], make: Callable[[Any, str], StandIn]
) -> Iterator[None]:
    paths, sharing = Paths(roots), threads.sharing()
    stand_ins = {
        id(value): make(value, paths.of(value))
        for value in paths.objects
        if is_consumable(value) and not sharing.holds(value)
    }
    with contextlib.ExitStack() as stack:
        for holder in paths.objects if stand_ins else ():
            for via, key, item in list(links(holder)):
                if id(item) in stand_ins and not isinstance(holder, types.ModuleType):
                    if not _is_librarys(holder, paths) and assign(
                        holder, via, key, stand_ins[id(item)]
                    ):
                        stack.callback(assign_back, holder, via, key, stand_ins[id(item)], item)
        yield


def noting(
    roots: Iterable[tuple[str, Any]], taken: dict[int, Taken]
) -> contextlib.AbstractContextManager[None]:
    """For a block of the plain run, add to ``taken`` what each iterator gives, by its id."""
    return _replaced(roots, lambda value, _: Noting(taken.setdefault(id(value), Taken(value))))


def stand_in_for(iterator: Any, name: str, taken: Mapping[int, Taken]) -> StandIn:
    """A stand-in that replays what the plain run took from an iterator, or else refuses."""
    noted = taken.get(id(iterator))
    if noted is None or noted.items is None or not (noted.items or noted.ran_out):
        return Tripwire(name)
    return Replaying(name, noted.items, noted.ran_out)


def protected(
    roots: Iterable[tuple[str, Any]], taken: Mapping[int, Taken]
) -> contextlib.AbstractContextManager[None]:
    """For a block, no iterator that the roots lead to can be used up."""
    return _replaced(roots, lambda iterator, name: stand_in_for(iterator, name, taken))
