"""Prove the guard right: compare the user's variables before and after, and name what differs.

The guard follows what a step's code names. The audit starts from all the variables, so it also
sees what is reached in other ways, and what cannot be put back.
"""

from __future__ import annotations

import re
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from compile_magic.compiler import tensors
from compile_magic.runtime.user_code import is_users
from compile_magic.state import threads
from compile_magic.state.checksums import Checksums, smallest_within
from compile_magic.state.differences import Cause, Difference
from compile_magic.state.paths import Paths
from compile_magic.state.reach import Variables, Via, is_array
from compile_magic.state.records import OTHER_KEYS, Record
from compile_magic.state.signs import sign_of
from compile_magic.state.snapshot import Snapshot, tensors_among

MOST_OBJECTS, MOST_LINKS, MOST_BYTES = 30_000, 1000, 2**28
_MOST_TENSORS = 1000
_MOST_ENTRIES = 10**6
_NOT_THE_USERS = re.compile(r"__.*|_\d*|_\d+_c\d+|_i+\d*|_[oid]h|In|Out|exit|quit|get_ipython")
"""IPython's history, and the names that Dynamo installs."""
_MISSING = object()


def _is_beyond(value: Any) -> bool:
    if isinstance(value, types.FunctionType):
        return not is_users(value.__code__.co_filename)
    return type(value) in (dict, list, set, tuple) and len(value) > _MOST_ENTRIES


def _roots(variables: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in variables.items():
        if not _NOT_THE_USERS.fullmatch(name):
            yield name, value
            if isinstance(value, torch.utils.data.DataLoader):
                yield f"{name}.dataset", value.dataset


class _Scope:
    """A module's variables, whichever way the step gets at them."""

    def __init__(self, scope: dict[str, Any]) -> None:
        self.scope, self._before, self.steps = scope, dict(scope), set[str]()

    def changed(self) -> list[str]:
        now, sharing = dict(self.scope), threads.sharing()
        return [
            name
            for name in now | self._before
            if now.get(name, _MISSING) is not self._before.get(name, _MISSING)
            if not _NOT_THE_USERS.fullmatch(name)
            and not isinstance(now.get(name), types.ModuleType)
            if (id(self.scope), name) not in sharing.variables
        ]

    def restore(self) -> None:
        for name in self.steps - self._before.keys():
            self.scope.pop(name, None)
        self.scope.update({name: self._before[name] for name in self.steps & self._before.keys()})


class Audit:
    """Finds what a run left changed. ``roots`` are the step's values, under their best names."""

    def __init__(self, variables: Mapping[str, Any], roots: Sequence[tuple[str, Any]]) -> None:
        self._near, sharing = Paths(roots, from_roots=True), threads.sharing()
        self._far = Paths(
            _roots(variables),
            _is_beyond,
            most_objects=MOST_OBJECTS,
            most_links=MOST_LINKS,
            from_roots=True,
        )
        beyond = [v for v in self._far.objects if v not in self._near and not sharing.holds(v)]
        everything = [*self._near.objects, *beyond]
        scopes = {id(v.scope): v.scope for v in everything if isinstance(v, Variables)}
        self._scopes = list(map(_Scope, scopes.values()))
        left_out = self._arrays_over_budget(beyond)
        recorded = (v for v in beyond if not isinstance(v, Variables) and id(v) not in left_out)
        self._records = Snapshot.of(recorded).records
        self._steps: list[Record] = []
        held = tensors_among(beyond)
        self._sums = Checksums(smallest_within(held, MOST_BYTES)[:_MOST_TENSORS])
        self._versions = [(t, tensors.version(t)) for t in held if t not in self._sums]
        signs = ((value, sign_of(value)) for value in everything if not sharing.holds(value))
        self._signs = [(value, sign) for value, sign in signs if sign is not None]
        self._with_history = [own for own in tensors_among(everything) if not own.is_leaf]
        """Nothing can undo a ``detach_`` of one of these."""
        self._found: dict[str, Cause] = {}

    @staticmethod
    def _arrays_over_budget(objects: Iterable[Any]) -> set[int]:
        total, over = 0, set()
        for array in sorted(filter(is_array, objects), key=lambda array: array.nbytes):
            total += array.nbytes
            over |= {id(array)} if total > MOST_BYTES else set()
        return over

    def path_of(self, value: Any, key: Any = threads.WHOLE) -> str:
        paths = self._far if value in self._far else self._near
        if value not in paths:
            return f"a {type(value).__name__}"
        if key is threads.WHOLE or key is OTHER_KEYS:
            return paths.of(value)
        return paths.inside(value, Via.VARIABLE if isinstance(value, Variables) else Via.ITEM, key)

    def name(self, value: Any, cause: Cause, key: Any = threads.WHOLE) -> None:
        self._found.setdefault(self.path_of(value, key), cause)

    def after_a_step(self) -> None:
        """Note what has changed by now as the step's doing, to be put back in the end."""
        self._steps += [record for record in self._records if record.changed()]
        for scope in self._scopes:
            scope.steps.update(scope.changed())

    def differences(self, restored: Iterable[int]) -> list[Difference]:
        """Undo the step's changes and name what still differs. Call this last.

        ``restored`` has the storages whose numbers a guard has put back.
        """
        storages = set(restored)
        for tensor, version in self._versions:
            own = set(map(tensors.storage_id, tensors.dense_parts(tensor)))
            if tensors.version(tensor) != version and not own <= storages:
                self.name(tensor, Cause.NO_COPY)
        for record in self._steps:
            record.restore()
        for tensor in self._sums.changed():
            self.name(tensor, Cause.NO_COPY)
        for record in self._records:
            if isinstance(record.subject, torch.Tensor):
                record.restore()
            elif record.changed():
                self.name(record.subject, Cause.NO_WAY_BACK)
        for scope in self._scopes:
            scope.restore()
            home = scope.scope.get("__name__", "__main__")
            for name in scope.changed():
                path = name if home == "__main__" else f"{home}.{name}"
                self._found.setdefault(path, Cause.NO_WAY_BACK)
        for value, sign in self._signs:
            if sign_of(value) != sign:
                self.name(value, Cause.NO_WAY_BACK)
        for tensor in (own for own in self._with_history if own.is_leaf):
            self.name(tensor, Cause.NO_WAY_BACK)
        return [Difference(path, cause) for path, cause in self._found.items()]
