"""Watch one eager run, op by op: what it writes, where it runs, which lines and modules it uses."""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

import torch

from compile_magic.compiler import tensors
from compile_magic.compiler.arithmetic import work_of
from compile_magic.compiler.backward import is_traced, makes_graph
from compile_magic.compiler.backward import wrapped as around_each_backward
from compile_magic.compiler.captured import OwnLaunch, Position
from compile_magic.compiler.dynamo.frames import is_compiled_entry
from compile_magic.compiler.eager_mode import EagerMode, is_only_mode, unwatched
from compile_magic.compiler.indexes import check_indexes
from compile_magic.compiler.observed import TracedOp
from compile_magic.compiler.positions import is_plumbing
from compile_magic.compiler.profiler import Marks
from compile_magic.compiler.unwritten import EMPTY_OPS
from compile_magic.runtime.user_code import is_users

MANY_OPS, _MANY_TURNS = 10_000, 40
_MODULE_FRAMES = ("_call_impl", "forward")
_PRODUCTS = "mm.", "addmm.", "linear."


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


@functools.cache
def _written_arguments(op: Any) -> list[tuple[int, str]]:
    """The index and name of each argument an op writes. Batch norm's schema omits its own."""
    return [
        (index, argument.name)
        for index, argument in enumerate(op._schema.arguments)
        if (argument.alias_info is not None and argument.alias_info.is_write)
        or argument.name in ("running_mean", "running_var")
    ]


def written(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[torch.Tensor]:
    """The arguments that an op changes in place."""
    for index, name in _written_arguments(op):
        yield from tensors.leaves(args[index] if index < len(args) else kwargs.get(name))


def _callers(stop: FrameType | None) -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(3)
    while frame is not None and frame is not stop:
        yield frame
        frame = frame.f_back


def _module_of(frame: FrameType) -> torch.nn.Module | None:
    owner = frame.f_locals.get("self")
    return owner if isinstance(owner, torch.nn.Module) else None


def _is_torchs_own_compile(entry: FrameType) -> bool:
    """Whether eager flex attention or ``torch.cond`` entered this: those use no compiler."""
    caller = entry.f_back.f_globals.get("__name__", "") if entry.f_back else ""
    return bool(caller.startswith(("torch.nn.attention", "torch._higher_order_ops")))


class _Watcher(EagerMode):
    def run(self, work: Callable[[], Any]) -> Any:
        """Run ``work`` under this mode, with the backward pass on this thread."""
        self.outer: FrameType | None = sys._getframe()
        try:
            with torch.autograd.set_multithreading_enabled(False), self:
                return work()
        finally:
            self.outer = None

    def _in_training_pass(self) -> bool:
        """Whether an op is of a backward pass other than ``torch.func``'s, which is no training."""
        return in_backward() and not any(
            frame.f_globals.get("__name__") == "torch._functorch.eager_transforms"
            for frame in _callers(self.outer)
        )


@dataclass
class Activity:
    """What a stretch of a step did."""

    ops: int = 0
    outermost: list[torch.nn.Module] = field(default_factory=list)
    generator: torch.nn.Module | None = None
    """The module whose ``generate`` ran."""
    has_backward: bool = False


class EagerRun(_Watcher):
    """Learns what kind of step this is, and calls ``before_write`` ahead of each lasting write."""

    def __init__(
        self, before_write: Callable[[torch.Tensor], None], *, may_stop: bool = False
    ) -> None:
        """``may_stop`` says no write needs announcing, so a long loop is watched only in part."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._before_write = before_write
        self._fresh: set[int] = set()
        self._announced: set[tuple[Any, ...]] = set()
        self._kinds: set[Any] = set()
        self._turns = 0
        self._activities: list[Activity] = []
        self._may_stop = may_stop
        self.whole = Activity()
        self._open = [self.whole]
        self.devices: dict[torch.device, int] = {}
        """Where ops ran, and how many."""
        self.float_dtypes: set[torch.dtype] = set()
        self.builds_autograd_graph = False
        self.has_second_derivative = False
        """Whether it takes a gradient with ``create_graph``."""
        self.backward_callers: set[CodeType] = set()
        """For each of its other backward passes, the innermost of the user's code."""
        self.multiplies_one_row = False
        """Whether a matrix product has a single row, as when one text is generated."""
        self.has_collective = self.has_indexes = self.makes_empty = False
        self.own_s = 0.0
        """Roughly how long the watching itself has taken."""
        self.modules_run: set[int] = set()
        self.forwards_called: set[int] = set()
        """The ids of the modules whose ``forward`` was called directly."""
        self.enters_compiled_code = False
        """Whether it called a function that the user, or a library, gave to ``torch.compile``."""

    def watching(self, function: Callable[..., Any], activity: Activity) -> Callable[..., Any]:
        """``function``, with what it does also noted in ``activity``."""
        self._activities.append(activity)

        def watched(*args: Any, **kwargs: Any) -> Any:
            self._open.append(activity)
            try:
                return function(*args, **kwargs)
            finally:
                self._open.pop()
                self._after_a_turn()

        return watched

    def run(self, work: Callable[[], Any]) -> Any:
        def counting(run_backward: Callable[..., Any]) -> Callable[..., Any]:
            def counted(*args: Any, **kwargs: Any) -> Any:
                self.has_second_derivative |= makes_graph(args) and not is_traced()
                if not makes_graph(args):
                    codes = (frame.f_code for frame in _callers(None))
                    users = (code for code in codes if is_users(code.co_filename))
                    self.backward_callers.update(itertools.islice(users, 1))
                result = run_backward(*args, **kwargs)
                self._after_a_turn()
                return result

            return counted

        def whole() -> Any:
            with self._unwatched:
                return work()

        self._unwatched = contextlib.ExitStack()
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(AttributeError):  # then a long loop is only watched for longer
                stack.enter_context(around_each_backward(counting))
            return super().run(whole)

    def _after_a_turn(self) -> None:
        """Stop watching once a loop has shown all of its calls. A GPU's indexes must be checked."""
        self._turns += 1
        if self._may_stop and self._turns > _MANY_TURNS and self.whole.ops > MANY_OPS:
            is_at_risk = self.has_indexes and any(device.type != "cpu" for device in self.devices)
            is_known = all(activity.ops for activity in self._activities)
            if is_known and not (is_at_risk or in_backward()) and is_only_mode(self):
                self._may_stop = False
                self._unwatched.enter_context(unwatched())

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, start = kwargs or {}, time.perf_counter()
        if op not in self._kinds:
            self._kinds.add(op)
            self.makes_empty |= op.__name__.startswith(EMPTY_OPS)
            self.has_collective |= "c10d" in op.namespace
        self.has_indexes |= check_indexes(op, args)
        for tensor in written(op, args, kwargs) if hasattr(op, "_schema") else ():
            self._announce(tensor)
        self.own_s += time.perf_counter() - start
        result, start = op(*args, **kwargs), time.perf_counter()
        inputs = tensors.leaves([*args, *kwargs.values()])
        outputs = [
            tensor for tensor in tensors.leaves(result) if not inputs or tensor is not inputs[0]
        ]
        if made := tensors.storages_of(outputs) - self._fresh:
            self._fresh |= made - tensors.storages_of(inputs)
        self._note_op(op, inputs, tensors.leaves(result))
        self._note_callers()
        self.own_s += 2 * (time.perf_counter() - start)  # getting here costs as much again
        return result

    def _announce(self, tensor: torch.Tensor) -> None:
        """Call ``before_write`` once per stretch of older memory. The copy keeps its id alive."""
        if not self._fresh.issuperset(tensors.storages_of([tensor])):
            if (parts := tuple(tensors.identity(tensor))) not in self._announced:
                self._announced.add(parts)
                with tensors.plain():
                    self._before_write(tensor)

    def _note_op(self, op: Any, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> None:
        for tensor in outputs:
            self.devices[tensor.device] = self.devices.get(tensor.device, 0) + 1
            if tensor.is_floating_point():
                self.float_dtypes.add(tensor.dtype)
        if op.__name__.startswith(_PRODUCTS) and outputs and not outputs[0].is_nested:
            self.multiplies_one_row |= outputs[0].shape[:-1].numel() == 1
        caches_cast = op.__name__.startswith(("_to_copy", "to."))  # autocast turns grad on for it
        if torch.is_grad_enabled() and not caches_cast and any(t.requires_grad for t in inputs):
            self.builds_autograd_graph = True

    def _note_callers(self) -> None:
        outermost = generator = in_forward = None
        backward = in_backward()
        for frame in () if backward else _callers(self.outer):
            name = frame.f_code.co_name
            if name in _MODULE_FRAMES and (module := _module_of(frame)) is not None:
                if in_forward is not None and in_forward is not module:
                    self.forwards_called.add(id(in_forward))
                outermost, in_forward = module, module if name == "forward" else None
                self.modules_run.add(id(module))
            elif is_compiled_entry(frame.f_code) and not _is_torchs_own_compile(frame):
                self.enters_compiled_code = True
            elif name == "generate" and (module := _module_of(frame)) is not None:
                generator = module
        if in_forward is not None:
            self.forwards_called.add(id(in_forward))
        is_training = self._in_training_pass()
        for activity in self._open:
            activity.ops += 1
            activity.has_backward |= is_training
            if generator is not None:
                activity.generator = generator
            if outermost is not None and id(outermost) not in map(id, activity.outermost):
                activity.outermost.append(outermost)


class OpTrace(_Watcher):
    """Times each op, and notes its line and module. A backward op gets those of its forward."""

    def __init__(self, marks: Marks, in_target: Callable[[], bool]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._marks, self._in_target = marks, in_target
        self._forward: dict[int, tuple[Position | None, int | None, bool]] = {}
        self.ops: list[TracedOp] = []
        self.idle_s: list[float] = []
        """The times of the ops that touch no data, which show the cost of watching."""

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if self._marks.is_open:  # Triton's interpreter copies a kernel's arguments
            return op(*args, **(kwargs or {}))
        backward = in_backward()
        # The compiler gives the backward pass of torch.func to the line that asks for it.
        place = self._place_of_forward() if self._in_training_pass() else self._place()
        if not backward or torch.is_grad_enabled():  # as it is under create_graph
            # Autograd has just made this op's node, if it needs one.
            self._forward.setdefault(torch._C._autograd._get_sequence_nr() - 1, place)
        self._marks.begin()
        try:
            result = op(*args, **(kwargs or {}))
        finally:
            span = self._marks.end()
        if _touches_data(op, args, result):
            name = op.__name__.partition(".")[0]
            in_optimizer = not backward and self._in_optimizer()
            work = work_of(op, args, kwargs or {}, result)
            self.ops.append(TracedOp(name, *place, backward, span, False, in_optimizer, *work))
        else:
            self.idle_s.append(span.time_s)
        return result

    def add(self, launch: OwnLaunch) -> None:
        """Note a hand-written kernel, which no dispatch mode sees. Call this as it returns."""
        _, module_id, in_target = self._place_of_forward() if launch.is_backward else self._place()
        if launch.span is not None:
            op = launch.name, launch.position, module_id, in_target, launch.is_backward
            self.ops.append(TracedOp(*op, launch.span, is_users=True))

    def _in_optimizer(self) -> bool:
        """Whether an optimizer's ``step`` runs this op itself, and not through a closure."""
        for frame in _callers(self.outer):
            name = frame.f_code.co_name
            if name in (*_MODULE_FRAMES, "closure"):
                return False
            if name == "step" and isinstance(frame.f_locals.get("self"), torch.optim.Optimizer):
                return True
        return False

    def _place_of_forward(self) -> tuple[Position | None, int | None, bool]:
        node = torch._C._current_autograd_node()
        return self._forward.get(node._sequence_nr() if node else -1, (None, None, False))

    def _place(self) -> tuple[Position | None, int | None, bool]:
        position = module_id = None
        for frame in _callers(None):
            code = frame.f_code
            if position is None and not is_plumbing(code.co_filename):
                position = code.co_filename, frame.f_lineno
            if module_id is None and code.co_name in _MODULE_FRAMES:
                module_id = None if (module := _module_of(frame)) is None else id(module)
            if position and (module_id or frame is self.outer):
                break
        return position, module_id, self._in_target()


def _touches_data(op: Any, args: tuple[Any, ...], result: Any) -> bool:
    if op.__name__.startswith(tensors.NO_DATA_OPS):
        return False
    if not hasattr(op, "_schema") or op._schema.is_mutable:
        return True
    before, after = (
        {tensors.storage_id(part) for t in tensors.leaves(side) for part in tensors.dense_parts(t)}
        for side in (args, result)
    )
    return bool(after - before)
