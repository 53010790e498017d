"""How a technique gets onto a module, method or function, and how it comes off again."""

from __future__ import annotations

import contextlib
import enum
import functools
import inspect
import operator
import sys
import types
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any

import torch

Function = Callable[..., Any]
Layer = Callable[[Function], Function]
"""Takes a function, and gives the one to call in its place."""

MODULE_CALL = "_compiled_call_impl"
"""If a module has this attribute, calling the module calls it. ``Module.compile`` sets it too."""
MISSING: Any = object()


class Stage(enum.IntEnum):
    """Where a technique's layer goes, from the inside out. Those before COMPILE are compiled."""

    ATTENTION = enum.auto()
    AUTOCAST = enum.auto()
    COMPILE = enum.auto()
    MASKS = enum.auto()
    GRAPH = enum.auto()
    BUCKETS = enum.auto()
    DECODING = enum.auto()
    FLOAT32 = enum.auto()
    HALF_WEIGHTS = enum.auto()
    LAYOUT = enum.auto()
    QUANTIZED = enum.auto()
    SETTINGS = enum.auto()


AROUND_WEIGHTS = tuple(stage for stage in Stage if stage >= Stage.HALF_WEIGHTS)
"""The stages that put copies of the weights, or settings, in place for a call."""


class Faster:
    """Stands in for a function or a method, and calls it through the techniques' layers."""

    is_from_fast = True

    def __init__(self, original: Function, owner: Any = None, name: str = "") -> None:
        """For a method, ``owner`` and ``name`` say which attribute this is to replace."""
        functools.update_wrapper(self, original, updated=())
        self.original, self.owner, self.name = original, owner, name
        self.replaces = vars(owner).get(name, MISSING) if name else MISSING
        self.layers: dict[Stage, Layer] = {}
        self.made: dict[Stage, Any] = {}
        """What each layer has made of the one inside it."""
        self.call = self.when_traced = original
        """What a call runs; and what it runs inside something else that is being compiled."""
        if name:  # Schedulers and accelerate take a method apart, to wrap it.
            self.__self__ = owner
            self.__func__ = lambda own, /, *args, **kwargs: self._for(own)(*args, **kwargs)
        if hasattr(original, "_wrapped_by_lr_sched"):  # or the scheduler would warn
            self._wrapped_by_lr_sched = True

    def _for(self, owner: Any) -> Function:
        """Somebody's wrapper of this method may have been copied along with its owner."""
        return self if owner is self.owner else getattr(type(owner), self.name).__get__(owner)

    def add(self, stage: Stage, layer: Layer) -> None:
        """Add a layer, in place of any that the stage had."""
        self.layers[stage] = layer
        self.call = self.original
        for own in sorted(self.layers):
            self.call = self.made[own] = self.layers[own](self.call)

    def through(self, stages: Iterable[Stage], function: Function | None = None) -> Function:
        """The original, or another ``function``, inside the layers of these stages alone."""
        function = function or self.original
        for stage in sorted(self.layers.keys() & set(stages)):
            function = self.layers[stage](function)
        return function

    def inside_compile(self) -> Function:
        """What the compiler is given: the original, with none of the layers from there outwards."""
        return self.through(stage for stage in Stage if stage < Stage.COMPILE)

    def uncompiled(self) -> Function:
        """The same with nothing compiled or captured."""
        return self.through(set(Stage) - {Stage.COMPILE, Stage.GRAPH})

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # as a part of something that is compiled or exported
            return self.when_traced(*args, **kwargs)
        return self.call(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self.original,), 0)


class FasterFunction(Faster):
    """In a class's body it becomes a method, as the function would."""

    def __get__(self, instance: Any, kind: type | None = None) -> Function:
        return self if instance is None else types.MethodType(self, instance)


class Installed:
    """The attributes that we have replaced on one object, by name.

    It is kept as the object's own ``__getstate__``, so that pickles and copies leave them out.
    """

    is_from_fast = True

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self.methods: dict[str, Faster] = {}

    def __call__(self) -> Any:
        state = getattr(type(self.owner), "__getstate__", vars)(self.owner)
        if isinstance(state, dict):
            self.take_out_of(state := dict(state), self.methods)
        return state

    def take_out_of(self, attributes: dict[str, Any], names: Iterable[str]) -> None:
        for name in (names := set(names)):
            if attributes.get(name) is (faster := self.methods[name]):
                put(attributes, name, faster.replaces)
        if names == set(self.methods):
            attributes.pop("__getstate__", None)

    def remove(self, *names: str) -> None:
        """One that somebody else has wrapped stays where it is, but calls the original."""
        self.take_out_of(vars(self.owner), names)
        for faster in map(self.methods.pop, names):
            faster.layers, faster.made = {}, {}
            faster.call = faster.when_traced = faster.original

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.owner, "__getstate__")


def is_from_fast(value: Any) -> bool:
    """Whether it is a ``Faster`` or an ``Installed``, also of an exported copy of this library."""
    return getattr(type(value), "is_from_fast", False) is True


def installed_on(owner: Any) -> Installed | None:
    try:  # past any __getattr__, which may do anything
        found: Installed | None = object.__getattribute__(owner, "__dict__").get("__getstate__")
    except AttributeError:
        return None
    return found if is_from_fast(found) else None


def put(table: MutableMapping[str, Any], name: str, value: Any) -> None:
    """Set an entry, or for ``MISSING`` remove it."""
    if type(value) is object:  # also the MISSING of an exported copy of this library
        table.pop(name, None)
    else:
        table[name] = value


@contextlib.contextmanager
def holding(entries: Iterable[tuple[MutableMapping[str, Any], str, Any]]) -> Iterator[None]:
    """For a block, give some tables other entries. Each is a table, a name and a value."""
    before = []
    try:
        for table, name, value in entries:
            before.append((table, name, table.get(name, MISSING)))
            put(table, name, value)
        yield
    finally:
        for entry in reversed(before):
            put(*entry)


def _without_torch_compile(target: Any) -> Any:
    frames = sys.modules.get("torch._dynamo.eval_frame")
    while frames and isinstance(target, frames.OptimizedModule):
        target = target._orig_mod
    # functools.wraps copies the attribute to other wrappers, which must stay.
    while inspect.isfunction(target) and target.__code__.co_name == "compile_wrapper":
        target = vars(target)["_torchdynamo_orig_callable"]
    return target


def method_of(owner: Any, name: str) -> Faster:
    """The stand-in for one of an object's methods. It is installed if there is none yet."""
    installed, own = installed_on(owner) or Installed(owner), vars(owner)
    if name in installed.methods and installed.methods[name] is not own.get(name):
        installed.remove(name)
    if name not in installed.methods:
        original = owner._call_impl if name == MODULE_CALL else getattr(owner, name)
        installed.methods[name] = own[name] = Faster(original, owner, name)
    own["__getstate__"] = installed
    return installed.methods[name]


def faster_for(target: Any) -> Faster:
    """The stand-in that a technique adds its layer to."""
    target = _without_torch_compile(target)
    if is_from_fast(target):
        return method_of(target.owner, target.name) if target.name else target
    if isinstance(target, torch.nn.Module):
        return method_of(target, MODULE_CALL)
    if name := attribute_of(target):
        return method_of(target.__self__, name)
    if not callable(target):
        raise TypeError(f"Pass a module, a method or a function, not a {type(target).__name__}.")
    return FasterFunction(target) if inspect.isfunction(target) else Faster(target)


def attribute_of(target: Any) -> str | None:
    """For a bound method that can be replaced on its object, the name that it has there."""
    if inspect.ismethod(target) and isinstance(getattr(target.__self__, "__dict__", None), dict):
        owner = target.__self__
        for name in (target.__name__, *vars(owner)):
            value = getattr(owner, name, None)
            if inspect.ismethod(value) and value == target and not name.startswith("__"):
                return name
    return None


def result_for(faster: Faster) -> Any:
    """What a technique returns: the module itself, or else the function to call."""
    return faster.owner if faster.name == MODULE_CALL else faster


def undo(target: Any) -> Any:
    """Take all that this library or ``Module.compile`` put on something off it, and return that.

    It takes a model, an optimizer, a pipeline or other object that holds models, a method or a
    function. For the result of ``torch.compile``, it returns the original.
    """
    target = _without_torch_compile(target)
    if is_from_fast(target):
        if (installed := installed_on(target.owner)) and target.name in installed.methods:
            installed.remove(target.name)
        return target.original
    is_model = isinstance(target, torch.nn.Module)
    held = [target] if is_model else list(getattr(target, "__dict__", {}).values())
    modules = (m for part in held if isinstance(part, torch.nn.Module) for m in part.modules())
    for owner in [target, *modules] if not inspect.isroutine(target) else []:
        if installed := installed_on(owner):
            installed.remove(*installed.methods)
        if isinstance(owner, torch.nn.Module):
            vars(owner).pop(MODULE_CALL, None)
    return target
