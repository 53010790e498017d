"""One call of a target, which can be made again from the same inputs and state."""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

from compile_magic.accuracy.effects import (
    GRADIENT,
    IN_PLACE,
    Effects,
    Memory,
    parts_in,
    subclass_of,
)
from compile_magic.accuracy.gradients import like, of_higher_orders, without_gradients
from compile_magic.compiler import tensors
from compile_magic.compiler.eager_mode import unwatched
from compile_magic.compiler.indexes import BadIndex, CheckedIndexes
from compile_magic.measure.checked import Kind
from compile_magic.runtime import interrupts
from compile_magic.runtime.devices import CPU
from compile_magic.runtime.patching import ABSENT
from compile_magic.runtime.user_code import home_of, is_users, is_users_class
from compile_magic.state import threads
from compile_magic.state.contents import Contents
from compile_magic.state.modes import AUTOCAST_DEVICES, Modes
from compile_magic.state.paths import Paths
from compile_magic.state.reach import Variables, Via, assign, is_array, key_of, links, slots
from compile_magic.state.records import Record, history_records
from compile_magic.state.snapshot import Snapshot, global_generators, tensors_among
from compile_magic.step.prepare import PreparedStep
from compile_magic.step.targets import Target

Function = Callable[..., Any]
_MOST_GAP_BYTES = 2**26
_CONTAINERS = (dict, list, set, collections.deque, types.CellType, Variables, type)


class _Cut(torch.autograd.Function):
    """Cuts a tensor's history but shares its memory. Unlike a leaf, it can change in place."""

    @staticmethod
    def forward(
        ctx: Any, anchor: torch.Tensor, held: list[torch.Tensor], sink: Any
    ) -> torch.Tensor:
        ctx.sink = sink
        ctx.set_materialize_grads(False)
        return held[0].detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[None, None, None]:
        ctx.sink(gradients[0])
        return None, None, None


def _argument_names(function: Function, count: int) -> list[str]:
    try:
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    except (TypeError, ValueError):
        parameters = {}.values()
    named = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return (named + [f"input {index}" for index in range(len(named), count)])[:count]


def _write_mark(tensor: torch.Tensor) -> tuple[Any, ...]:
    """It changes with a write, also with ``tensor.data = ...``, which moves no version."""
    return tensors.version(tensor), tensors.identity(tensor)


class CheckedCall:
    """A repeatable call, built just before the step makes it. ``label`` names its result."""

    def __init__(
        self, prepared: PreparedStep, target: Target, label: str, args: Any, kwargs: dict[str, Any]
    ) -> None:
        self._names, self._label, self._args, self._kwargs = prepared.names, label, args, kwargs
        self._modes = Modes.current()
        arguments = [
            *zip(_argument_names(target.callee, len(args)), args, strict=True),
            *kwargs.items(),
        ]
        self._arguments = {id(value) for _, value in arguments}
        owner = getattr(target.callee, "__self__", target.callee)
        roots = [
            *arguments,
            (self._names.get(id(owner), target.name), owner),
            (target.name, target.callee),
        ]
        self._paths = Paths(roots)
        self.tensors = tensors_among(self._paths.objects)
        self._links = {
            key_of(value): {(via, key): item for via, key, item in links(value)}
            for value in self._paths.objects
            if isinstance(value, _CONTAINERS) or slots(value)
        }
        self._before = Snapshot.of(self._paths.objects)
        self._before.records[:0] = history_records(self.tensors)
        self._generators = global_generators()
        self._before.records.extend(self._generators)
        self._before.records.extend(record.renewed() for record in prepared.guard.outside)
        self.copied = list(filter(prepared.guard.has_copy, self.tensors))
        """The tensors whose numbers are saved, so that ``again`` can put them back."""
        self._before.contents.save(self.copied)
        self.copied_bytes = sum(map(tensors.distinct_bytes, self.copied))
        self._gaps = [
            (tensor, tensors.gaps_of(tensor))
            for tensor in filter(tensors.has_gaps, self.copied)
            if tensors.spanned_bytes(tensor) < _MOST_GAP_BYTES
        ]
        self._marks = list(map(_write_mark, self.tensors))
        self._memory = Memory((self.name_of(tensor), tensor) for tensor in self.tensors)
        self.unchanged: dict[str, Any] = {}
        """By name, the original value of each thing that some run changed."""
        self.incoming: dict[str, torch.Tensor] = {}
        """The gradients that the step's backward pass sent to what the call made."""
        self.looked_at: set[str] = set()
        """The names of the call's results whose own gradient the step takes."""
        self.order = 1
        """The highest order of the gradients that the step takes through the call."""
        self.differentiated_by: set[int] = set()
        """The ids of the inputs whose gradients the step may differentiate again."""
        self.unwritten: dict[str, torch.Tensor] = {}
        """By name, the places in a result that nobody writes. ``again`` gives zeros there."""
        self._has_indexes = prepared.eager_run.has_indexes

    def name_of(self, tensor: torch.Tensor) -> str:
        return self._names.get(id(tensor)) or self._paths.of(tensor)

    def rewound(self) -> AbstractContextManager[None]:
        """For a block, go back to the moment before the call."""
        return self._before.applied()

    def _rounded_indexes(self, eager: Callable[..., Effects]) -> list[int] | None:
        """The rounded indexes that an eager run uses, or None if an index is out of range."""
        checked = CheckedIndexes()
        try:
            if self._has_indexes:
                eager(within=checked, backward=False)
        except BadIndex:
            return None
        return checked.rounded_indexes

    @contextlib.contextmanager
    def moved(self, change: Callable[[], object], eager: Callable[..., Effects]) -> Iterator[bool]:
        """Inside ``rewound``: start each call from numbers that ``change`` has altered in place.

        Gives whether it is safe to call from there. An index that the move has shifted is not, even
        if it is in range for ``eager``: compiled code rounds otherwise.
        """
        first, indexes = self._before, self._rounded_indexes(eager)
        try:
            with tensors.plain():
                change()
            self._before = Snapshot(
                first.records, first.contents.joined(first.contents.changed().renewed())
            )
            yield indexes is not None and indexes == self._rounded_indexes(eager)
        finally:
            self._before = first
            first.contents.changed().restore()

    def _is_private(self, holder: Any) -> bool:
        way = list(self._paths.holders(holder))
        owner = next((item for item in way if not isinstance(item, dict | list | set)), None)
        is_librarys = home_of(type(owner)) != "builtins" and not is_users_class(type(owner))
        is_variable = isinstance(owner, Variables | types.SimpleNamespace)
        is_bookkeeping = isinstance(owner, torch.Tensor | types.FunctionType | types.CellType)
        if isinstance(owner, types.CellType):
            is_bookkeeping = not is_users(way[way.index(owner) + 1].__code__.co_filename)
        return is_bookkeeping or (
            is_librarys and not is_variable and id(way[-1]) not in self._arguments
        )

    def _stored(self, records: Iterable[Record]) -> Iterator[tuple[str, Any, Any, bool]]:
        """Each entry that is another object than before: its name, old and new value, privacy."""
        for holder in {key_of(record.subject): record.subject for record in records}.values():
            if is_array(holder) and not holder.dtype.hasobject:
                yield self._paths.of(holder) + IN_PLACE, holder, holder, False
            if (old := self._links.get(key_of(holder))) is None:
                continue
            new = {(via, key): item for via, key, item in links(holder)}
            for via, key in {**old, **new}:
                pair = old.get((via, key), ABSENT), new.get((via, key), ABSENT)
                is_entry = via is not Via.OTHER or isinstance(holder, types.CellType)
                if is_entry and pair[0] is not pair[1] and not threads.leaves_alone(holder, key):
                    yield self._paths.inside(holder, via, key), *pair, self._is_private(holder)

    def results(self, result: Any) -> Iterator[tuple[str, Kind, Any, bool]]:
        """What a call that has just ended returned and stored, and whether that is private."""
        for name, value in parts_in(result, self._label, self._paths):
            yield name, Kind.OUTPUT, value, False
        changed = (record for record in self._before.records if record.changed())
        for name, old, new, private in self._stored(changed):
            now = {} if new is ABSENT else dict(parts_in(new, name, self._paths))
            if old is not ABSENT and old is not new:
                self.unchanged.update(was := dict(parts_in(old, name, self._paths)))
                now = dict.fromkeys(was, ABSENT) | now
            yield from ((part, Kind.STATE, value, private) for part, value in now.items())

    def _noted(self, result: Any) -> Effects:
        effects, outputs = Effects(), Memory()
        for name, kind, value, private in self.results(result):
            effects.add(name, kind, value)
            effects.private |= {name} if private else set()
            if isinstance(value, torch.Tensor):
                effects.live[name] = value
                if (subclass := subclass_of(value)) is not None:
                    effects.classes[name] = subclass
                effects.differentiable |= {name} if value.grad_fn is not None else set()
                if kind is Kind.OUTPUT:
                    effects.aliases[name] = self._memory.sharing(value) | outputs.sharing(value)
                    outputs.add(name, value)
        effects.drew = any(record.changed() for record in self._generators)
        return effects

    def _add_writes(self, effects: Effects) -> Contents:
        changed = self._before.contents.changed()
        for tensor, mark in zip(self.tensors, self._marks, strict=True):
            if _write_mark(tensor) != mark or (changed and changed.covers(tensor)):
                effects.add(name := self.name_of(tensor) + IN_PLACE, Kind.STATE, tensor)
                self.unchanged[name] = tensor
        for tensor, before in self._gaps if changed else ():
            if not torch.equal((now := tensors.gaps_of(tensor)).nan_to_num(), before.nan_to_num()):
                effects.add(
                    name := f"the gaps in {self.name_of(tensor)}{IN_PLACE}", Kind.STATE, now
                )
                self.unchanged[name] = before
        return changed

    def blank(self, effects: Effects) -> None:
        """Put zeros in the places that nobody writes."""
        for name, places in self.unwritten.items():
            value = effects.values.get(name)
            if isinstance(value, torch.Tensor) and value.shape == places.shape:
                value.masked_fill_(places.to(value.device), 0)

    def effects_of(self, result: Any) -> Effects:
        """The effects of the step's own call, which has just returned ``result``."""
        self._add_writes(effects := self._noted(result))
        return effects

    def _cut(self, gradients: dict[str, Any], cuts: dict[int, Any]) -> tuple[Any, dict[str, Any]]:
        """The arguments, with every tensor that the call can reach cut from the step's graph."""
        anchor = torch.zeros((), device=CPU, requires_grad=True)
        for tensor in self.tensors:
            if tensor.grad_fn is not None:
                sink = functools.partial(gradients.__setitem__, self.name_of(tensor) + GRADIENT)
                cuts[id(tensor)] = _Cut.apply(anchor, [tensor], sink)

        def swapped(value: Any) -> Any:
            if isinstance(value, tuple) and any(swapped(item) is not item for item in value):
                items = list(map(swapped, value))
                return value._make(items) if hasattr(value, "_make") else type(value)(items)
            return cuts.get(id(value), value)

        for holder in self._paths.objects if cuts else ():
            for (via, key), item in self._links.get(key_of(holder), {}).items():
                if (cut := swapped(item)) is not item:
                    assign(holder, via, key, cut)
        return swapped(self._args), {key: swapped(value) for key, value in self._kwargs.items()}

    def _backward(self, effects: Effects, gradients: dict[str, Any], cuts: dict[int, Any]) -> None:
        roots = {
            name: tensor
            for name, tensor in effects.live.items()
            if name in effects.differentiable and name in self.incoming
            if tensor.shape == self.incoming[name].shape
        }
        leaves = [tensor for tensor in self.tensors if tensor.is_leaf and tensor.requires_grad]
        outputs, incoming = (
            list(roots.values()),
            [like(self.incoming[n], t) for n, t in roots.items()],
        )
        if self.order > 1 and roots:
            sources = {id(leaf): leaf for leaf in leaves} | cuts
            by = [sources[key] for key in sources if key in self.differentiated_by]
            named = {self.name_of(t): sources[id(t)] for t in self.tensors if id(t) in sources}
            by = by or list((cuts or sources).values())
            for name, order, value in of_higher_orders(outputs, incoming, by, named, self.order):
                gradients[f"{name}{GRADIENT} (order {order})"] = value
        looked_at = {name: root for name, root in roots.items() if name in self.looked_at}
        for root in looked_at.values():
            root.retain_grad()
        with without_gradients(leaves):
            torch.autograd.backward(outputs, incoming)
            gradients.update({self.name_of(leaf) + GRADIENT: leaf.grad for leaf in leaves})
        gradients.update({name + GRADIENT: root.grad for name, root in looked_at.items()})

    def again(
        self,
        function: Function,
        *,
        within: AbstractContextManager[Any] | None = None,
        backward: bool = True,
        before_backward: Callable[[], object] = lambda: None,
    ) -> Effects:
        """Make the call, forward and backward, and undo it. Use this inside ``rewound``."""
        gradients: dict[str, Any] = {}
        cuts: dict[int, Any] = {}
        written = None
        try:
            with contextlib.ExitStack() as stack:
                stack.enter_context(self._modes.changed(**_NO_AUTOCAST).applied())
                stack.callback(torch.clear_autocast_cache)
                torch.clear_autocast_cache()  # its casts belong to the step's own graph
                args, kwargs = (
                    self._cut(gradients, cuts) if self._modes.grad else (self._args, self._kwargs)
                )
                with within or contextlib.nullcontext():
                    with self._modes.applied():
                        result = interrupts.allowed(lambda: function(*args, **kwargs))
                    with unwatched():
                        effects = self._noted(result)
                    if backward and self.incoming:
                        before_backward()
                        interrupts.allowed(lambda: self._backward(effects, gradients, cuts))
            for name in [name for name, value in gradients.items() if value is not None]:
                effects.add(name, Kind.GRADIENT, gradients.pop(name))
            written = self._add_writes(effects)
        finally:
            changed = self._before.contents.changed() if written is None else written
            Snapshot(self._before.records, changed).restore()
        self.blank(effects)
        effects.live = {name: tensor.detach() for name, tensor in effects.live.items()}
        return effects


_NO_AUTOCAST = {f"autocast_{device}": False for device in AUTOCAST_DEVICES}
