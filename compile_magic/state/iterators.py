"""Keep the repeats away from the user's iterators, which cannot be wound back."""

from __future__ import annotations

import contextlib
import io
import types
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

from compile_magic.errors import StepError
from compile_magic.runtime.user_code import is_users_class
from compile_magic.state.reach import Variables, attributes


class Tripwire:
    """Stands in for an iterator, and refuses to be advanced."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __iter__(self) -> Tripwire:
        return self

    def __next__(self) -> NoReturn:
        raise StepError(
            f"The step takes items from the iterator {self._name!r}, so repeating it would use "
            "up your data. Take the item outside and pass it in, as in: "
            f"train_step(next({self._name}))"
        )


def is_consumable(value: Any) -> bool:
    """Whether a value is an iterator whose position the state guard cannot record."""
    if not isinstance(value, Iterator) or isinstance(value, io.IOBase):
        return False
    return not is_users_class(type(value))


@contextlib.contextmanager
def protected(objects: Iterable[Any]) -> Iterator[None]:
    """For the block, each variable or attribute that holds an iterator holds a tripwire."""
    with contextlib.ExitStack() as stack:
        for value in objects:
            scope: dict[str, Any] | None = None
            if isinstance(value, Variables):
                scope, names = value.scope, value.names & value.scope.keys()
            elif is_users_class(type(value)) or isinstance(value, types.SimpleNamespace):
                scope = attributes(value)
                names = frozenset(scope or ())
            if scope is None:
                continue
            for name in names:
                if is_consumable(scope[name]) and not isinstance(scope[name], Tripwire):
                    stack.callback(scope.__setitem__, name, scope[name])
                    scope[name] = Tripwire(name)
        yield
