"""Pickle the user's objects so that another process needs none of their files or connections.

Their functions and classes travel by value: a notebook's cannot be imported, and importing a module
of theirs would run it again. What no repeat may use travels as a stand-in.
"""

from __future__ import annotations

import contextlib
import io
import marshal
import operator
import os
import pickle
import pkgutil
import sys
import threading
import types
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from compile_magic.compiler.dynamo.frames import break_graphs_at, original
from compile_magic.runtime.user_code import home_of, is_users
from compile_magic.state.reach import STANDS_IN_FOR, is_in

_CONNECTED = (
    *("_csv", "_queue", "concurrent", "multiprocessing", "queue", "socket", "sqlite3", "ssl"),
    *("subprocess", "IPython", "ipykernel", "ipywidgets", "mlflow", "tqdm", "wandb", "zmq"),
)
_LOCKS = {type(threading.Lock()): "Lock", type(threading.RLock()): "RLock"}


class Inert:
    """Takes any call and does nothing. Dynamo can trace it no more than what it stands for."""

    def __getattr__(self, name: str) -> Inert:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Inert:
        return self

    def __enter__(self) -> Inert:
        return self

    def __exit__(self, *_: object) -> None:
        """There is nothing to close."""


break_graphs_at(Inert.__call__, "it stands for a connection")


def module_named(name: str, file: str | None = None) -> types.ModuleType:
    """In a worker, an empty module for what is sent of one of the user's. Dynamo looks there."""
    if not hasattr(sys.modules.get(name), "__is_sent__"):
        sys.modules[name] = types.ModuleType(name)
        vars(sys.modules[name]).update(__is_sent__=True, **{"__file__": file} if file else {})
    return sys.modules[name]


def _globals_of(name: str, file: str | None) -> dict[str, Any]:
    return vars(module_named(name, file))


class _Made:
    """Unpickles as the result of a call."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self._call = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _lock(kind: str) -> Any:
    return getattr(threading, kind)()


def _empty_optimizer(kind: type[torch.optim.Optimizer]) -> torch.optim.Optimizer:
    """Setting a state makes torch wrap the class's ``step``, before a scheduler refers to that."""
    torch.optim.Optimizer.__setstate__(made := object.__new__(kind), {"defaults": {}})
    return made


def _users_modules() -> dict[str, types.ModuleType]:
    files = (
        (name, module, getattr(module, "__dict__", {}).get("__file__"))
        for name, module in list(sys.modules.items())
    )
    own = {
        n: m
        for n, m, file in files
        if str(file).endswith(".py") and m.__name__ == n and is_users(file)
    }
    return own | {"__main__": sys.modules["__main__"]}


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._users = _users_modules()
        for name, module in self._users.items():
            self.globals_ref[id(vars(module))] = _Made(
                _globals_of, name, vars(module).get("__file__")
            )

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is types.ModuleType and value in self._users.values():
            state = {name: item for name, item in vars(value).items() if not name.startswith("__")}
            return module_named, (value.__name__, vars(value).get("__file__")), state
        if kind is types.FunctionType and STANDS_IN_FOR in vars(value):  # the barrier's
            return pkgutil.resolve_name, (f"{value.__module__}:{value.__qualname__}",)
        if callable(value) and not isinstance(value, type) and original(value) is not value:
            return operator.getitem, ((original(value),), 0)
        if kind is types.CodeType:  # cloudpickle may drop its file's name, and so its lines
            return marshal.loads, (marshal.dumps(value),)
        if kind in _LOCKS:
            return _lock, (_LOCKS[kind],)
        if kind is weakref.ref and value() is not None:  # as a scheduler's of its optimizer
            return weakref.ref, (value(),)
        if isinstance(value, io.IOBase) and not isinstance(value, io.BytesIO | io.StringIO):
            if value.closed or not value.readable():
                return open, (os.devnull, "w" if isinstance(value, io.TextIOBase) else "wb")
        if isinstance(value, threading.Thread) or is_in(home_of(kind), _CONNECTED):
            return Inert, ()
        if home_of(kind).startswith("triton.runtime"):
            raise pickle.PicklingError("it has a Triton kernel of its own")
        if getattr(kind, "__getstate__", None) is torch.optim.Optimizer.__getstate__:
            return _empty_optimizer, (kind,), vars(value)  # which would leave out its hooks
        return super().reducer_override(value)


def save(value: Any, file: Path) -> None:
    """Load it with ``torch.load``. Tensors that share memory go on sharing it."""
    with contextlib.ExitStack() as stack:
        known = cloudpickle.list_registry_pickle_by_value()
        for name, module in _users_modules().items():
            if name not in (*known, "__main__") and module.__name__ == name:
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        pickling: Any = types.SimpleNamespace(Pickler=_Pickler, __name__="cloudpickle")
        torch.save(value, file, pickle_module=pickling, pickle_protocol=pickle.HIGHEST_PROTOCOL)
