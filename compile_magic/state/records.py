"""Record one object's own state, tell whether it has changed, and put it back in place.

A record holds references, not copies: a list's items, a tensor's storage. The numbers inside
tensors are the job of ``contents.py``.
"""

from __future__ import annotations

import array
import collections
import contextvars
import functools
import operator
import pickle
import random
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from compile_magic.compiler import tensors
from compile_magic.integrations import fsdp
from compile_magic.integrations.ddp import REDUCER_FLAGS
from compile_magic.runtime.user_code import home_of, is_users_class
from compile_magic.state import reach

_MISSING = object()
MOST_ARRAY_BYTES = 2**28
OTHER_KEYS = object()


def _same_objects(left: Sequence[Any], right: Sequence[Any]) -> bool:
    return len(left) == len(right) and all(map(operator.is_, left, right))


class Record:
    """One piece of state: how to read it, how to write it, and what was read."""

    __slots__ = ("_read", "_same", "_value", "_write", "subject")

    def __init__(
        self,
        subject: Any,
        read: Callable[[Any], Any],
        write: Callable[[Any, Any], Any],
        same: Callable[[Any, Any], Any] = _same_objects,
    ) -> None:
        self.subject, self._read, self._write, self._same = subject, read, write, same
        self._value = read(subject)

    def changed(self) -> bool:
        return not self._same(self._read(self.subject), self._value)

    def restore(self) -> None:
        if self.changed():  # a needless write would make Dynamo check its guards afresh
            self._write(self.subject, self._value)

    def renewed(self) -> Record:
        """A record of the same state as it is now."""
        return Record(self.subject, self._read, self._write, self._same)


def _dict_kind(value: dict[Any, Any]) -> Any:
    return collections.OrderedDict if isinstance(value, collections.OrderedDict) else dict


def _read_dict(value: dict[Any, Any]) -> list[Any]:
    kind = _dict_kind(value)
    return [*kind.keys(value), *kind.values(value)]


def _pairs(parts: list[Any]) -> Iterator[tuple[Any, Any]]:
    return zip(parts[: len(parts) // 2], parts[len(parts) // 2 :], strict=True)


def _write_dict(value: dict[Any, Any], parts: list[Any]) -> None:
    kind = _dict_kind(value)  # subclasses such as ModelOutput refuse to be changed
    kind.clear(value)
    for key, item in _pairs(parts):
        kind.__setitem__(value, key, item)


def _read_wrapper(own: dict[str, Any]) -> list[Any]:
    """DDP's attributes, but for those that must keep in step with what cannot be put back."""
    return _read_dict({name: item for name, item in own.items() if name not in REDUCER_FLAGS})


def _write_wrapper(own: dict[str, Any], parts: list[Any]) -> None:
    flags = {name: own[name] for name in REDUCER_FLAGS if name in own}
    _write_dict(own, parts)
    own.update(flags)


def _write_items(value: Any, items: list[Any]) -> None:
    value.clear()
    (value.update if isinstance(value, set | weakref.WeakSet) else value.extend)(items)


def _write_weak_dict(value: Any, parts: list[Any]) -> None:
    value.clear()
    value.update(_pairs(parts))


def _read_variables(variables: reach.Variables) -> list[Any]:
    return [variables.scope.get(name, _MISSING) for name in variables.names]


def _write_variables(variables: reach.Variables, values: list[Any]) -> None:
    for name, value in zip(variables.names, values, strict=True):
        if value is _MISSING:
            variables.scope.pop(name, None)
        else:
            variables.scope[name] = value


def _attribute(subject: Any, name: str) -> Record:
    def read(owner: Any) -> list[Any]:
        try:
            return [getattr(owner, name)]
        except (AttributeError, ValueError):  # an empty slot or closure cell
            return []

    def write(owner: Any, values: list[Any]) -> None:
        if values:
            object.__setattr__(owner, name, values[0])
        else:
            object.__delattr__(owner, name)

    return Record(subject, read, write)


def _write_class(kind: type, parts: list[Any]) -> None:
    before = dict(_pairs(parts))
    for name in vars(kind).keys() - before.keys():
        delattr(kind, name)
    for name, value in before.items():
        if vars(kind).get(name, _MISSING) is not value:
            setattr(kind, name, value)


def _read_tensor(tensor: torch.Tensor) -> tuple[Any, ...]:
    with tensors.plain():
        grad = tensor.grad if tensor.is_leaf else None
        return type(tensor), tensor.data, tensor.requires_grad, grad, tensors.version(tensor)


def _same_tensor(now: tuple[Any, ...], then: tuple[Any, ...]) -> bool:
    return (
        now[0] is then[0]
        and tensors.identity(now[1]) == tensors.identity(then[1])
        and now[2] == then[2]
        and now[3] is then[3]
        and now[4] == then[4]
    )


def _write_tensor(tensor: torch.Tensor, state: tuple[Any, ...]) -> None:
    kind, data, requires_grad, grad, version = state
    with tensors.plain():
        if tensors.identity(tensor.data) != tensors.identity(data):
            tensor.data = data
        if type(tensor) is not kind:  # a lazy parameter changes class when it is initialised
            tensor.__class__ = kind
        if tensor.is_leaf:
            if tensor.requires_grad != requires_grad:
                tensor.requires_grad = requires_grad
            if tensor.grad is not grad:
                tensor.grad = grad
        tensors.set_version(tensor, version)  # or the user's pending backward pass would refuse


def history_records(values: Iterable[torch.Tensor]) -> list[Record]:
    """Records that take a tensor back out of the autograd graph that an in-place op put it in."""
    return [
        Record(tensor, lambda t: t.grad_fn is None, lambda t, _: t.detach_(), operator.eq)
        for tensor in values
        if not tensor.requires_grad and not tensors.is_view(tensor)
    ]


def _same_pickle(left: Any, right: Any) -> bool:
    return pickle.dumps(left) == pickle.dumps(right)


def generator_record(generator: Any) -> Record | None:
    """The record of a random generator, or None for any other object."""
    if isinstance(generator, torch.Generator):
        return Record(generator, torch.Generator.get_state, torch.Generator.set_state, torch.equal)
    if isinstance(generator, random.Random) and not isinstance(generator, random.SystemRandom):
        return Record(generator, random.Random.getstate, random.Random.setstate, operator.eq)
    if numpy := sys.modules.get("numpy.random"):
        if isinstance(generator, numpy.RandomState):
            return Record(
                generator,
                lambda g: g.get_state(legacy=False),
                type(generator).set_state,
                _same_pickle,
            )
        if isinstance(generator, numpy.BitGenerator):
            return Record(
                generator,
                lambda g: g.state,
                lambda g, state: setattr(g, "state", state),
                _same_pickle,
            )
        if isinstance(generator, numpy.Generator):
            return Record(
                generator,
                lambda g: g.bit_generator.state,
                lambda g, state: setattr(g.bit_generator, "state", state),
                _same_pickle,
            )
    return None


def _array_record(value: Any) -> Iterator[Record]:
    numbers = sys.modules[
        "numpy"
    ].asarray  # a subclass, such as a masked array, has rules of its own
    if value.dtype.hasobject:
        yield Record(value, lambda a: list(numbers(a).flat), _write_objects)
    elif value.flags.writeable and value.nbytes <= MOST_ARRAY_BYTES:
        yield Record(
            value,
            lambda a: (a.shape, numbers(a).tobytes()),
            lambda a, saved: numbers(a).__setitem__(..., _from_bytes(a.dtype, *saved)),
            operator.eq,
        )


def _from_bytes(dtype: Any, shape: tuple[int, ...], data: bytes) -> Any:
    return sys.modules["numpy"].frombuffer(data, dtype).reshape(shape)


def _write_objects(value: Any, items: list[Any]) -> None:
    for index, item in enumerate(items):
        value.flat[index] = item


def _write_bytes(value: Any, data: bytes) -> None:
    value[:] = array.array(value.typecode, data) if isinstance(value, array.array) else data


def _subclass_record(tensor: torch.Tensor) -> Record:
    """Record ``requires_grad`` and ``grad`` of a tensor that wraps others, such as a DTensor."""

    def write(tensor: torch.Tensor, state: list[Any]) -> None:
        tensor.requires_grad, tensor.grad = state

    return Record(tensor, lambda t: [t.requires_grad, t.grad], write)


def entry_records(holder: dict[Any, Any] | reach.Variables) -> Iterator[tuple[Any, Record]]:
    """A record for each key, and for a dict one more, under ``OTHER_KEYS``, for future keys."""
    table = holder.scope if isinstance(holder, reach.Variables) else holder
    keys = holder.names if isinstance(holder, reach.Variables) else frozenset(list(holder))

    def record(chosen: Callable[[], Iterable[Any]]) -> Record:
        def write(_: Any, parts: list[Any]) -> None:
            kept = dict(_pairs(parts))
            for key in set(chosen()) - kept.keys():
                table.pop(key, None)
            table.update(kept)

        def read(_: Any) -> list[Any]:
            found = {k: item for k in chosen() if (item := table.get(k, _MISSING)) is not _MISSING}
            return _read_dict(found)

        return Record(holder, read, write)

    yield from ((key, record(functools.partial(list, [key]))) for key in keys)
    if table is holder:
        yield OTHER_KEYS, record(lambda: [key for key in list(table) if key not in keys])


def records_of(value: Any) -> Iterator[Record]:
    """The records that cover one object, not counting the objects that it refers to."""
    if isinstance(value, torch.Tensor):
        if tensors.is_plain(value):
            yield Record(value, _read_tensor, _write_tensor, _same_tensor)
        elif value.is_leaf:
            yield _subclass_record(value)
    elif isinstance(value, dict):
        if dict.__contains__(value, REDUCER_FLAGS[0]):
            yield Record(value, _read_wrapper, _write_wrapper)
        elif not dict.__contains__(value, "__builtins__"):
            yield Record(value, _read_dict, _write_dict)
    elif isinstance(value, list | set | collections.deque):
        yield Record(value, list, _write_items)
    elif isinstance(value, bytearray | array.array):
        yield Record(value, bytes, _write_bytes, operator.eq)
    elif isinstance(value, reach.WEAK_DICTS):
        yield Record(value, lambda own: [*own.keys(), *own.values()], _write_weak_dict)
    elif isinstance(value, weakref.WeakSet):
        yield Record(value, list, _write_items)
    elif isinstance(value, contextvars.ContextVar):
        yield Record(value, reach.values_of, lambda own, values: values and own.set(values[0]))
    elif isinstance(value, reach.Variables):
        yield Record(value, _read_variables, _write_variables)
    elif isinstance(value, types.CellType):
        yield _attribute(value, "cell_contents")
    elif isinstance(value, type):
        if is_users_class(value):
            yield Record(value, lambda kind: _read_dict(dict(vars(kind))), _write_class)
    elif isinstance(value, torch.nn.Module):
        yield _attribute(value, "__class__")  # a lazy module changes class when it is initialised
        if fsdp.is_wrapped(value):
            yield Record(value, fsdp.is_gathered, fsdp.set_gathered, operator.eq)
    elif reach.is_array(value):
        yield from _array_record(value)
    elif record := generator_record(value):
        yield record
    if home_of(type(value)) != "builtins":
        yield from (_attribute(value, member.__name__) for member in reach.slots(value))
