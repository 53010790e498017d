"""Record a cell's one plain run: what it calls, with which values, under which settings."""

from __future__ import annotations

import ast
import builtins
import collections
import contextlib
import functools
import time
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import torch

from compile_magic.barrier.standing import Listener
from compile_magic.cell.instrument import (
    SIMPLE,
    Cell,
    names_changed,
    names_read,
    names_updated,
    names_written,
    number,
    own_parts,
)
from compile_magic.cell.model_changes import ModelChanges
from compile_magic.cell.stopwatch import Stopwatch
from compile_magic.cell.watch import ModuleCall, Sight, Training, Watch
from compile_magic.compiler.dynamo.frames import original
from compile_magic.integrations import accelerate, fsdp
from compile_magic.integrations.losses import is_auxiliary
from compile_magic.runtime.user_code import is_users
from compile_magic.state import iterators
from compile_magic.state.modes import Modes
from compile_magic.state.nested import holds_tensor, tensors_in
from compile_magic.state.reach import reachable
from compile_magic.state.snapshot import Snapshot, snapshot_inputs
from compile_magic.state.stand_ins import Noting, Taken
from compile_magic.step.definition import is_state
from compile_magic.step.scopes import globals_read_by
from compile_magic.step.surroundings import called_name

MOST_LOOP_BYTES = 2**30
MOST_LOOP_ITEMS = 1000
MOST_OUTCOMES = 10**6
_CONTAINERS = (list, dict, set, collections.deque)
_WATCHED_TORCH = ("torch.utils.checkpoint", "torch._functorch", "torch.optim", "torch._compile")

_TRAINED = (torch.nn.Module, torch.nn.Parameter, torch.optim.Optimizer, torch.amp.GradScaler)
_TENSOR_METHOD = torch.empty(0, device="cpu").clone
"""Stands for any tensor's method, since the real one would keep its tensor alive."""

T = TypeVar("T")
Role = Literal["model", "function", "backward", "optimizer", "other"]


@dataclass(eq=False)
class CallSite:
    """One call in the cell's text."""

    node: ast.Call
    callee: Any
    role: Role = "other"
    """What the call does: "model" runs a module, directly or not; "function" works on tensors."""
    module: Any = None
    """The first module that it ran."""
    callees: list[Any] = field(default_factory=list)
    """What it called each time, if in a loop that was not always the same."""
    times: int = 0
    takes_tensor: bool = False
    gives_tensor: bool = False
    gives_nothing: bool = False
    is_data: bool = False
    """Whether it only fetches or makes tensors, so that its values can stand in for it."""
    is_argument: bool = False
    inputs: list[Snapshot] = field(default_factory=list)
    activations: dict[int, Snapshot] = field(default_factory=dict)
    """By node, the tensor arguments that came of a model. Most are not inputs of the step."""
    state: Snapshot | None = None
    """The model as it was just after the call."""
    raised: set[int] = field(default_factory=set)
    """The turns, from 1, on which it did not return."""
    seen: dict[int, Any] = field(default_factory=dict)
    """By id, the arguments that are in ``inputs`` already."""
    first_call: ModuleCall | None = None
    """The first call that it made of a model."""
    names_native_code: bool | None = None
    """Whether the user's function that it calls names native code that we do not know."""
    native_writes: list[list[bool]] = field(default_factory=list)

    @property
    def wrote_natively(self) -> bool:
        """Whether unknown native code wrote during this call, at a place that could not be told."""
        return any(self.native_writes)

    @property
    def is_work(self) -> bool:
        return self.role in ("model", "backward") or (self.role == "function" and self.takes_tensor)


@dataclass(eq=False)
class Statement:
    """A statement that ran, as of its first time."""

    node: ast.stmt
    reads: dict[str, Any]
    modes: Modes
    sources: list[Statement]
    """The statements that last assigned what it reads."""
    calls: list[CallSite] = field(default_factory=list)
    gives_tensor: bool = False
    gives_state: bool = False
    inputs: Snapshot | None = None
    containers: Snapshot | None = None
    """The containers that it adds to, as they were before it ran."""
    model_changes: ModelChanges = field(default_factory=lambda: ModelChanges(()))
    outcomes: list[bool] = field(default_factory=list)
    """Each result of its test, if it is an ``if`` or a ``while``."""


@dataclass
class Values:
    """What an expression came to, each time that it was evaluated."""

    items: list[Any] = field(default_factory=list)
    is_whole: bool = True
    """False once too much was seen to keep."""
    is_listed: bool = False
    """Whether each item is a list that was made of what a loop took from the real value."""


def _hook(method: Callable[..., T]) -> Callable[..., T]:
    """Count the time of a method that the cell calls, which a loop's account leaves out."""

    @functools.wraps(method)
    def timed(self: Recorder, *args: Any) -> T:
        start_s = time.perf_counter()
        try:
            return method(self, *args)
        finally:
            self.own_s += time.perf_counter() - start_s

    return timed


class Recorder:
    """Records the run. The instrumented cell calls its methods, each with a node's number."""

    def __init__(self, cell: Cell, names: Mapping[str, Any], timed: Sequence[range] = ()) -> None:
        self.cell, self._stopwatch = cell, Stopwatch(timed)
        self._names = collections.ChainMap(names, vars(builtins))  # type: ignore[arg-type]
        self.statements: dict[int, Statement] = {}
        self.sites: dict[int, CallSite] = {}
        self.values: dict[int, Values] = collections.defaultdict(Values)
        self.last_result: tuple[int, Any] | None = None
        self._writers: dict[str, Statement] = {}
        self._current: Statement | None = None
        self._arguments: dict[int, Any] = {}
        self._watch: Watch | None = None
        self._stand_ins = contextlib.ExitStack()
        self._without_iterators: set[int] = set()
        self.taken: dict[int, Taken] = {}
        self.listener = Listener()
        self.training: Training | None = None
        self._loop_bytes = 0
        self._has_work = False
        self._derived: set[str] = set()
        self._parts: dict[int, tuple[list[int], set[str]]] = {}
        self._counted: set[int] = set()
        self.own_s, self._is_retired = 0.0, False
        self.schedules = Snapshot.of([])
        """The learning-rate schedules before any work: one may refuse to step past its end."""

    @_hook
    def before(self, key: int) -> None:
        self._end_statement()
        self.last_result = None
        node: Any = self.cell.nodes[key]
        if key not in self.statements:
            self.listener.follow_imports()
            read = names_read(node)
            reads = {name: self._names[name] for name in read if name in self._names}
            read |= globals_read_by(reads.values())
            sources = [self._writers[name] for name in read if name in self._writers]
            statement = self.statements[key] = Statement(node, reads, Modes.current(), sources)
            if not self._has_work:
                self.schedules = _schedules_in(self._names.values())
            calls = (part for part in own_parts(node) if isinstance(part, ast.Call))
            if any(called_name(call).endswith("_") for call in calls):  # as in x.add_(1)
                statement.inputs = snapshot_inputs(reads.values(), is_state)
            grown = (reads.get(name) for name in names_updated(node))
            statement.containers = Snapshot.of(v for v in grown if isinstance(v, _CONTAINERS))
            if isinstance(node, SIMPLE):
                statement.model_changes = ModelChanges(reads.values())
        self._current = self.statements[key]
        self._current.model_changes.begin()
        self._writers.update(dict.fromkeys(names_written(node), self._current))
        self._stopwatch.at(node.lineno)

    def decided(self, key: int, value: Any) -> bool:
        outcome, outcomes = bool(value), self.statements[key].outcomes
        if len(outcomes) <= MOST_OUTCOMES:
            outcomes.append(outcome)
        return outcome

    def subject(self, key: int, value: Any) -> Any:
        node: Any = self.cell.nodes[key]
        self._keep(node, value)
        return value

    @_hook
    def result(self, key: int, value: Any) -> Any:
        statement = self.statements[key]
        node: Any = statement.node
        self._stopwatch.stop(range(node.lineno, node.lineno + 1))
        statement.gives_tensor, statement.gives_state = holds_tensor(value), is_state(value)
        if not statement.gives_tensor and not any(s.role != "other" for s in statement.calls):
            statement.inputs = None
        if self._is_derived(node):
            self._derived |= names_written(node)
            for name in names_changed(node):  # as in ``losses.append(model(x))``
                self._writers[name] = statement
                if isinstance(statement.reads.get(name), _CONTAINERS):
                    self._derived.add(name)
        elif not any(
            site.is_work for site in statement.calls
        ):  # set-up, whose temporaries must be freed as usual
            for site in statement.calls:
                if site.is_data and not site.is_argument:
                    self.values.pop(number(site.node), None)
        if isinstance(node, ast.Expr):
            self.last_result = key, value
        elif (self._has_work or self.cell.repeats(node)) and not self._is_next(node.value):
            self._keep(node.value, value)
        return value

    def _is_next(self, node: ast.AST) -> bool:
        """Whether a node is a call of ``next``, whose values ``returned`` keeps."""
        return number(node) in self.sites and self.sites[number(node)].callee is next

    def _is_derived(self, node: ast.AST) -> bool:
        """Whether some code calls a model, or reads what came of one."""
        if (key := id(node)) not in self._parts:  # a long loop asks again and again
            calls = [number(part) for part in own_parts(node) if isinstance(part, ast.Call)]
            self._parts[key] = calls, names_read(node)
        calls, read = self._parts[key]
        sites = (self.sites[call] for call in calls if call in self.sites)
        return any(site.role == "model" for site in sites) or not read.isdisjoint(self._derived)

    def _is_data(self, site: CallSite, value: Any) -> bool:
        """Whether a call only fetches or makes data, as for the target that a loss is given."""
        tensors, reads = list(tensors_in(value)), self._current.reads if self._current else {}
        if not tensors or any(t.requires_grad for t in tensors) or self._is_derived(site.node):
            return False
        used = (reads.get(name) for name in names_read(site.node))
        is_whole_line = isinstance(self.cell.parents[id(site.node)], ast.stmt)
        in_place = called_name(site.node).endswith("_")
        return not (is_whole_line or in_place or any(isinstance(item, _TRAINED) for item in used))

    @_hook
    def callee(self, key: int, callee: Any) -> Any:
        site = self.sites.get(key)
        if site is None:
            node: Any = self.cell.nodes[key]
            is_of_tensor = isinstance(getattr(callee, "__self__", None), torch.Tensor)
            site = self.sites[key] = CallSite(node, _TENSOR_METHOD if is_of_tensor else callee)
            if self._current is not None:
                self._current.calls.append(site)
        if site.callees or not (site.callee is callee or _same_method(site.callee, callee)):
            if site.role in ("model", "function") and site.times <= MOST_LOOP_ITEMS:
                site.callees = site.callees or [site.callee] * site.times
                site.callees.append(callee)
        site.times += 1
        return self.listener.native.watched(callee)

    @_hook
    def argument(self, key: int, value: Any) -> Any:
        self._arguments[key], node = value, self.cell.nodes[key]
        if isinstance(node, ast.Name) and iterators.is_consumable(value):
            call = next(up for up in self.cell.ancestors(node) if isinstance(up, ast.Call))
            if is_users_code(self.sites[number(call)].callee):
                return Noting(self.taken.setdefault(id(value), Taken(value)))
        return value

    @_hook
    def ready(self, key: int) -> dict[str, Any]:
        site = self.sites[key]
        nodes = arguments_of(site.node)
        values = [self._arguments.pop(number(node), None) for node in nodes]
        if called_name(site.node) in ("backward", "grad"):
            site.role = "backward"
        elif _is_a_layer_used_once(site):
            site.role = "function"
        elif (module := _model_of(site.callee)) is not None:
            site.role, site.module = "model", original(module)
        elif not _may_work(site.callee):
            return {}
        elif site.role == "other":
            self._watch = Watch(site.node)
        site.raised.add(site.times)
        site.takes_tensor |= holds_tensor(values)
        if site.role != "backward":
            for node, value in zip(nodes, values, strict=True):
                inner = self.sites.get(number(node))
                if inner is not None and (inner.is_data or inner.callee is next):
                    inner.is_argument = True  # its value is kept already
                else:
                    self._keep(node, value)
            if not site.inputs:
                site.activations = {
                    number(node): snapshot_inputs([value], is_state)
                    for node, value in zip(nodes, values, strict=True)
                    if isinstance(value, torch.Tensor) and self._is_derived(node)
                }
                rest = zip(nodes, values, strict=True)
                self._snapshot(site, [v for n, v in rest if number(n) not in site.activations])
            elif site.times <= MOST_LOOP_ITEMS and self._loop_bytes < MOST_LOOP_BYTES // 4:
                self._snapshot(
                    site, [v for n, v in zip(nodes, values, strict=True) if not self._is_derived(n)]
                )
            self._note_iterators(key, site, values)
            self._watch_native_code(site, values)
        if self._watch is not None:
            self._watch.start()
        return {}

    @staticmethod
    def _snapshot(site: CallSite, values: list[Any]) -> None:
        """Snapshot the arguments that this call has not had before: only the first one counts."""
        new = [value for value in values if id(value) not in site.seen]
        site.inputs.append(snapshot_inputs(new, is_state))
        site.seen.update({id(value): value for value in new})

    def _note_iterators(self, key: int, site: CallSite, values: list[Any]) -> None:
        """Note what a user's function takes from iterators, which no repeat could take again."""
        if not is_users_code(site.callee) or key in self._without_iterators:
            return
        roots = [("", value) for value in (site.callee, *values)]
        self._stand_ins.enter_context(iterators.noting(roots, self.taken))
        if not self.taken:
            self._without_iterators.add(key)

    def _watch_native_code(self, site: CallSite, values: list[Any]) -> None:
        native = self.listener.native
        if site.names_native_code is None:
            site.names_native_code = native.add(reachable([site.callee, *values]))
        if site.names_native_code and not site.wrote_natively:
            site.native_writes = [self._stand_ins.enter_context(native.unplaced())]

    def _learn_role(self, site: CallSite, watch: Watch, value: Any) -> None:
        site.first_call = watch.first_call
        if watch.training is not None and watch.training.step is not None:
            self.training = watch.training
        elif isinstance(value, torch.nn.Module):
            return  # it built a model, and perhaps tried it
        elif watch.sight is Sight.MODULE or watch.training is not None:
            site.role, site.module = "model", watch.module
        elif watch.sight is Sight.BACKWARD:
            site.role = "function" if site.takes_tensor and _makes_loss(site) else "backward"
        elif watch.sight is Sight.COMPILED_CODE:
            site.role = "function" if original(site.callee) is not site.callee else "model"
        elif site.takes_tensor or site.gives_tensor:
            site.role = "function"
        elif watch.optimizes:
            site.role = "optimizer"

    @_hook
    def returned(self, key: int, value: Any) -> Any:
        site, watch = self.sites[key], self._watch
        self._end_call()
        site.raised.discard(site.times)
        site.gives_tensor, site.gives_nothing = holds_tensor(value), isinstance(value, str | None)
        if watch is not None:
            self._learn_role(site, watch, value)
        if site.callee is next:
            self._keep(site.node, value)
        elif site.times == 1 or site.is_data:
            site.is_data = site.is_data or self._is_data(site, value)
            if site.is_data:
                self._keep(site.node, value)
        if site.role == "other":
            site.inputs.clear()
            site.activations.clear()
            site.seen.clear()
        elif site.role not in ("backward", "optimizer") and site.state is None:
            self._has_work = True
            arguments = (self.values[number(node)].items[:1] for node in arguments_of(site.node))
            roots = [site.callee, *(v for items in arguments for v in items if is_state(v))]
            if site.role == "model" or site.takes_tensor:
                objects = reachable(roots)  # FSDP's weights are now gathered, and soon freed
                site.state = Snapshot.of([] if any(map(fsdp.is_wrapped, objects)) else objects)
        return value

    def items(self, key: int, iterable: Iterable[Any]) -> Iterable[Any]:
        if isinstance(iterable, list | tuple | range | dict | torch.Tensor | torch.nn.Module):
            self.values[key].items.append(iterable)
            return iterable
        return self._noting(self.values[key], iterable)

    def _noting(self, values: Values, iterable: Iterable[Any]) -> Iterator[Any]:
        seen: list[Any] = []
        values.items.append(seen)
        values.is_listed = True
        for item in iterable:
            if values.is_whole and not self._is_retired and self._has_room(values, len(seen), item):
                seen.append(item)
            yield item

    def _keep(self, node: ast.expr, value: Any) -> None:
        values = self.values[number(node)]
        if not self.cell.repeats(node):
            values.items.append(value)
        elif self._is_derived(node) or any(t.grad_fn is not None for t in tensors_in(value)):
            values.items, values.is_whole = [], False  # it would keep each step's activations
        elif values.is_whole and self._has_room(values, len(values.items), value):
            values.items.append(value)

    def _has_room(self, values: Values, held: int, value: Any) -> bool:
        for tensor in tensors_in(value):
            if id(tensor) not in self._counted and not isinstance(tensor, torch.nn.Parameter):
                self._counted.add(id(tensor))
                self._loop_bytes += tensor.numel() * tensor.element_size()
        if held >= MOST_LOOP_ITEMS or self._loop_bytes > MOST_LOOP_BYTES:
            values.items, values.is_whole = [], False
        return values.is_whole

    def forget(self, is_live: Callable[[ast.AST], bool]) -> None:
        """Free what each repeat works out for itself. Logits alone can take gigabytes."""
        for key in [key for key in self.values if is_live(self.cell.nodes[key])]:
            self.values[key].items = []
        for site in self.sites.values():
            kept = site.activations.items()
            site.activations = {k: v for k, v in kept if not is_live(self.cell.nodes[k])}

    def _end_statement(self) -> None:
        self._end_call()
        if self._current is not None:
            self._current.model_changes.end()

    def _end_call(self) -> None:
        if self._watch is not None:
            self._watch.stop()
        self._watch = None
        self._stand_ins.close()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For a block in the middle of a call, whose step will not be read from this record."""
        self._end_call()
        for taken in self.taken.values():
            taken.is_over, taken.items = True, None
        with self.listener.paused():
            yield

    def retire(self) -> None:
        """Record no more. Each method becomes built-in code that only hands its value on."""
        if self._is_retired:
            return
        self._is_retired = True
        self.end()
        self.values.clear()
        self.sites.clear()
        self.statements.clear()
        self._writers.clear()
        passing = (
            "before",
            "decided",
            "subject",
            "result",
            "callee",
            "argument",
            "returned",
            "items",
        )
        vars(self).update(dict.fromkeys(passing, dict[int, Any]().get))
        vars(self)["ready"] = collections.defaultdict(dict).__getitem__

    def end(self) -> None:
        """Stop recording, however the cell has ended."""
        self._end_statement()
        self._stopwatch.at(0)
        for taken in self.taken.values():
            taken.is_over = True


def is_users_code(callee: Any) -> bool:
    function = callee.forward if isinstance(callee, torch.nn.Module) else callee
    function = function.func if isinstance(function, functools.partial) else function
    is_function = isinstance(function, types.FunctionType | types.MethodType)
    code = getattr(function, "__code__", None) if is_function else None
    return code is not None and is_users(code.co_filename)


def _schedules_in(values: Iterable[Any]) -> Snapshot:
    def is_beyond(value: Any) -> bool:
        return isinstance(value, _TRAINED) or callable(value)

    kinds = ("LRScheduler", accelerate.SCHEDULER)
    found = (v for v in values if any(kind.__name__ in kinds for kind in type(v).__mro__))
    return Snapshot.of(reachable(found, is_beyond))


def _makes_loss(site: CallSite) -> bool:
    """Whether a call makes its own loss, like ``train_step(x, y)`` but not ``backward(loss)``."""
    return len(arguments_of(site.node)) > 1


def arguments_of(call: ast.Call) -> list[ast.expr]:
    positional = (node.value if isinstance(node, ast.Starred) else node for node in call.args)
    return [*positional, *(keyword.value for keyword in call.keywords)]


def _same_method(left: Any, right: Any) -> bool:
    methods = types.MethodType | types.BuiltinMethodType
    return isinstance(left, methods) and isinstance(right, methods) and left == right


def _is_a_layer_used_once(site: CallSite) -> bool:
    """Such as ``nn.Softmax(dim=1)(x)``: it has no weights and no name, and so is no model."""
    layer = site.callee
    if not (isinstance(site.node.func, ast.Call) and isinstance(layer, torch.nn.Module)):
        return False
    is_torchs = type(layer).__module__.startswith("torch.nn.modules.")
    return is_torchs and not [*layer.children(), *layer.parameters(), *layer.buffers()]


def _model_of(callee: Any) -> torch.nn.Module | None:
    """The module that calling this runs, where that is plain to see."""
    if getattr(callee, "__name__", "") in ("forward", "__call__", "_wrapped_call_impl"):
        callee = getattr(original(callee), "__self__", None)
    is_model = isinstance(callee, torch.nn.Module) and not is_auxiliary(original(callee))
    return callee if is_model else None


def _may_work(callee: Any) -> bool:
    """Whether this is Python code, other than a constructor or one of torch's own ops."""
    if isinstance(callee, type | types.BuiltinFunctionType | torch.nn.Module):
        return False
    if isinstance(getattr(callee, "__self__", None), type | torch.Tensor):
        return False
    home = getattr(original(callee), "__module__", None) or ""
    if home.startswith(("matplotlib", "IPython", "numpy", "compile_magic")):
        return False
    return not (home + ".").startswith("torch.") or home.startswith(_WATCHED_TORCH)
