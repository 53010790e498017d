"""Watch one eager call: the code that it runs, its ops, and what a CUDA graph could not repeat."""

from __future__ import annotations

import contextlib
import sys
import traceback
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from compile_magic.fast.arguments import Arguments
from compile_magic.fast.backward import can_be_differentiated
from compile_magic.fast.capturing import no_garbage_collected
from compile_magic.fast.code_run import CodeRun, is_trusted
from compile_magic.fast.graph_optimizers import Steps, is_served_optimizer
from compile_magic.fast.installing import is_from_fast
from compile_magic.fast.reads import is_constant
from compile_magic.fast.tensors import is_dense_tensor, memory_id

_OUTSIDE = ("time", "datetime", "random", "posix", "nt", "io", "socket", "queue", "sqlite3")
"""The modules whose native functions reach outside the process, or answer differently each time."""
_EFFECTS = ("print", "input", "manual_seed", "set_state", "tolist", "numpy")
_HARMLESS = ("fspath", "getpid")
_WAITING = torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape
Label = tuple[str, int]
"""What a tensor that was there before the call is: "argument", "gradient" or "state", and which."""


def line_among(frames: Iterable[tuple[types.FrameType, int]]) -> str:
    """The first line that is neither torch's nor ours."""
    own = (item for item in frames if not is_trusted(item[0].f_globals.get("__name__")))
    named = (f"{frame.f_code.co_filename}:{line}" for frame, line in own)
    return next(named, "torch")


def _flat(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        yield from _flat(value) if isinstance(value, list | tuple) else (value,)


def _inner(values: Iterable[Any]) -> list[torch.Tensor]:
    """The tensors among some values. For a subclass such as a quantized weight, its parts."""
    found = []
    for value in values:
        if hasattr(value, "__tensor_flatten__"):
            found += _inner(getattr(value, name) for name in value.__tensor_flatten__()[0])
        elif isinstance(value, torch.Tensor):
            found.append(value)
    return found


class Watch(TorchDispatchMode):
    """``labels`` are by ``memory_id``, for all the tensors that the call is known to start with."""

    supports_higher_order_operators = True

    def __init__(self, run: CodeRun, labels: Mapping[int, Label], device_type: str) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._run, self._labels, self._device_type = run, dict(labels), device_type
        self._made: set[int] = set()
        self._stepping: types.FrameType | None = None
        """The frame of an optimizer's step. A graph makes that step in another way."""
        self._importing: types.FrameType | None = None
        """The outermost frame of Python's search for a module, which reads files, to no effect."""
        self.ops: list[tuple[Any, ...]] = []
        """With their arguments, so that they are equal for two calls that do the same."""
        self.read: set[Label] = set()
        self.written: set[Label] = set()
        self.devices: set[torch.device] = set()
        self.steps: dict[int, Steps] = {}
        self.makes_constants = False
        self.obstacle: str | None = None
        self.wait: str | None = None
        """Where it first waits for the GPU. Compiled, or in a capture, that code may not."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def _refuse(self, what: str) -> None:
        if self.obstacle is None:
            self.obstacle = f"{line_among(traceback.walk_stack(sys._getframe()))} {what}"

    def is_made(self, tensor: torch.Tensor) -> bool:
        return is_dense_tensor(tensor) and memory_id(tensor) in self._made

    def _described(self, value: Any) -> Any:
        if not is_dense_tensor(value):
            return repr(value) if is_constant(value) else type(value)
        label = self._labels.get(memory_id(value))
        is_state = label is not None and label[0] == "state"
        return label, value.shape, value.dtype, value.storage_offset() if is_state else 0

    def _judge(self, op: Any, given: list[torch.Tensor], made: list[torch.Tensor]) -> None:
        on_host = [t for t in (*given, *made) if t.device.type != self._device_type]
        is_mixed = len(on_host) < len(given) + len(made)
        tags = getattr(op, "tags", ())
        if self.wait is None and not on_host and any(tag in tags for tag in _WAITING):
            self.wait = f"{line_among(traceback.walk_stack(sys._getframe()))} waits for the GPU"
        if "c10d" in op.namespace:
            self._refuse("communicates with other processes")
        elif on_host and not is_mixed and torch.Tag.nondeterministic_seeded in tags:
            self._refuse("draws random numbers on the host")
        elif on_host and is_mixed and ("copy" in str(op) or any(t.numel() > 1 for t in on_host)):
            self._refuse("copies between the host and the GPU")
        elif any(t.device.type != self._device_type and not self.is_made(t) for t in given):
            self._refuse("uses a tensor on the host")
        elif not all(self.is_made(t) or memory_id(t) in self._labels for t in given):
            self._refuse("uses a tensor that was not found among the function's variables")

    def __torch_dispatch__(self, op: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs := kwargs or {}))
        values = list(_flat((*args, *kwargs.values())))
        given, made = _inner(values), _inner(_flat([result]))
        if not all(map(is_dense_tensor, (*given, *made))):
            self._refuse("uses a tensor that is sparse, nested or of a class of its own")
            return result
        is_constant_op = op is torch.ops.aten.lift_fresh.default
        self.makes_constants |= is_constant_op
        for memory in {*map(memory_id, made)} - {*map(memory_id, [] if is_constant_op else given)}:
            self._labels.pop(memory, None)  # that one was freed, and this is in its place
            self._made.add(memory)
        self.read.update(filter(None, (self._labels.get(memory_id(t)) for t in given)))
        for index, own in enumerate(op._schema.arguments if hasattr(op, "_schema") else ()):
            if own.alias_info is not None and own.alias_info.is_write:
                value = args[index] if index < len(args) else kwargs.get(own.name)
                changed = map(memory_id, _inner(_flat([value])))
                self.written.update(filter(None, map(self._labels.get, changed)))
        self.devices.update(t.device for t in made if t.device.type == self._device_type)
        if self._stepping is None and op.namespace != "profiler":
            self._judge(op, given, made)
            self.ops.append((op, *map(self._described, values)))
        return result

    def _entered(self, frame: types.FrameType) -> None:
        """Notice an optimizer's step: its own method, ours around that, or a scaler's."""
        name, own = frame.f_code.co_name, frame.f_locals
        optimizer = own.get("optimizer" if name == "_maybe_opt_step" else "self")
        optimizer = getattr(optimizer, "owner", None) if is_from_fast(optimizer) else optimizer
        if is_served_optimizer(optimizer):
            if own.get("closure") is not None:
                self._refuse("gives an optimizer a closure")
            steps = self.steps.setdefault(id(optimizer), Steps(optimizer))
            self._stepping = self._stepping or frame
            steps.is_scaled |= name == "_maybe_opt_step"
            if name == "step":
                steps.add()

    def _on_event(self, frame: types.FrameType, event: str, function: Any) -> None:
        if event == "call":
            self._run.add(frame)
            if self._importing is None and frame.f_globals.get("__package__") == "importlib":
                self._importing = frame
            is_step = frame.f_code.co_name in ("step", "__call__", "_maybe_opt_step")
            if is_step and is_trusted(frame.f_globals.get("__name__")):
                self._entered(frame)
        elif event == "return" and frame is self._stepping:
            self._stepping = None
        elif event == "return" and frame is self._importing:
            self._importing = None
        elif event == "c_call" and not (self._importing or function.__name__ in _HARMLESS):
            owner = function.__self__
            home = function.__module__ or getattr(owner, "__module__", type(owner).__module__)
            if str(home).lstrip("_") in _OUTSIDE or function.__name__ in _EFFECTS:
                self._refuse(f"calls `{function.__name__}`")

    def call(self, function: Callable[[], Any]) -> Any:
        """Compiled code runs eagerly here, and the backward pass on this thread, to be seen."""
        before = sys.getprofile()

        def on_event(frame: types.FrameType, event: Any, argument: Any) -> None:
            self._on_event(frame, event, argument)
            if before is not None:
                before(frame, event, argument)

        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(no_garbage_collected())  # its callbacks are no part of the call
            stack.enter_context(self)
            sys.setprofile(on_event)
            try:
                return function()
            finally:
                sys.setprofile(before)


def obstacle_in(watch: Watch, arguments: Arguments, result: Any) -> str | None:
    """Why a watched call cannot be a graph, if that is plain before a capture is tried."""
    if watch.obstacle:
        return watch.obstacle
    if len(watch.devices | {tensor.device for tensor in arguments.tensors}) > 1:
        return "its tensors are on more than one device"
    if torch.is_grad_enabled() and not all(tensor.is_leaf for tensor in arguments.tensors):
        return "an argument is part of a backward pass that it did not begin"
    given = set(map(id, arguments.tensors))
    for value in (v for v in tree_leaves(result) if not (is_constant(v) or id(v) in given)):
        if not watch.is_made(value):
            kind = type(value).__name__
            return f"it returns or stores a {kind} that is not a tensor of its own making"
        if can_be_differentiated(value):
            return "it returns or stores a tensor whose backward pass is yet to come"
    return None
