"""See a running program call a model, take a backward pass, or wait for a ``DataLoader``.

No module gets a hook, which would change what the user's own ``torch.compile`` traces. Only the
outermost call is seen: inside it, modules are called by torch's own code, at no cost.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import time
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch.utils.data import DataLoader, dataloader

from compile_magic.compiler import backward
from compile_magic.compiler.dynamo.frames import never_compile

_PLACEHOLDER = "the hooks"


class Observer(Protocol):
    def called(self, module: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        """A module is about to be called, and not by another."""

    def took_gradients(self) -> None:
        """A backward pass that fills ``.grad`` is about to start."""

    def loaded(self, loader: Any, iterator: Any, items: list[Any], time_s: float) -> None:
        """A loader started, ended, or gave an item. ``loader`` is None if it started unseen."""


def _wrapped_call_impl(self: Any, *args: Any, **kwargs: Any) -> Any:
    """Its code takes the place of ``Module.__call__``'s, and so runs with torch's globals."""
    if torch.compiler.is_dynamo_compiling():
        return self._call_impl(*args, **kwargs)
    return "the hooks".call(self, args, kwargs)  # type: ignore[attr-defined]


class _Hooks:
    def __init__(self, observer: Observer) -> None:
        self._observer, self._owner = observer, (os.getpid(), threading.get_ident())
        self._entry: Any = torch.nn.Module._wrapped_call_impl
        self._usual = self._entry.__code__
        self._plain = types.FunctionType(self._usual, self._entry.__globals__)
        code = _wrapped_call_impl.__code__
        constants = tuple(self if const == _PLACEHOLDER else const for const in code.co_consts)
        self._ours = code.replace(co_consts=constants)
        self._loaders: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._is_inside, self._is_open = False, True
        self._entry.__code__ = self._ours
        never_compile(self._entry)

    def close(self) -> None:
        self._is_open, self._entry.__code__ = False, self._usual
        del self._ours, self._observer  # Python collects no cycle through a code object

    @property
    def _sees(self) -> bool:
        is_own = self._owner == (os.getpid(), threading.get_ident())
        return is_own and self._is_open and not self._is_inside

    def _unseen(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        self._is_inside, self._entry.__code__ = True, self._usual
        try:
            return function(*args, **kwargs)
        finally:
            self._is_inside = False
            self._entry.__code__ = self._ours if self._is_open else self._usual

    def call(self, module: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self._sees:
            return self._plain(module, *args, **kwargs)
        self._observer.called(module, args, kwargs)
        return self._unseen(self._plain, (module, *args), kwargs)

    def around_backward(self, usual: Callable[..., Any]) -> Callable[..., Any]:
        def seen(*args: Any, **kwargs: Any) -> Any:
            if not self._sees or backward.is_traced():
                return usual(*args, **kwargs)
            if backward.asked_for(args, kwargs) is None:
                self._observer.took_gradients()
            return self._unseen(usual, args, kwargs)

        never_compile(seen)
        return seen

    def around_loading(self, usual: Callable[[Any], Any]) -> Callable[[Any], Any]:
        @functools.wraps(usual)
        def seen(source: Any) -> Any:
            if not self._sees:
                return usual(source)
            start_s, items = time.perf_counter(), list[Any]()
            try:
                items.append(self._unseen(usual, (source,), {}))
                return items[0]
            finally:
                time_s = time.perf_counter() - start_s
                if not isinstance(source, DataLoader):
                    self._observer.loaded(self._loaders.get(source), source, items, time_s)
                elif items:
                    self._loaders[items[0]] = source
                    self._observer.loaded(source, items[0], [], time_s)

        never_compile(seen)
        return seen


@contextlib.contextmanager
def sightings(observer: Observer) -> Iterator[None]:
    """For a block, tell ``observer`` what this thread does."""
    with contextlib.ExitStack() as stack:
        stack.callback((hooks := _Hooks(observer)).close)
        stack.enter_context(backward.wrapped(hooks.around_backward))
        for owner, name in ((DataLoader, "__iter__"), (dataloader._BaseDataLoaderIter, "__next__")):
            usual = vars(owner)[name]
            setattr(owner, name, ours := hooks.around_loading(usual))
            stack.callback(_put_back, owner, name, ours, usual)
        yield


def _put_back(owner: type, name: str, ours: Any, usual: Any) -> None:
    if vars(owner).get(name) is ours:  # or else the program has wrapped it, and ours only passes on
        setattr(owner, name, usual)
