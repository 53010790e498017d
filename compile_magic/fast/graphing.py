"""A whole function as one CUDA graph: its backward pass and its optimizers too.

A call of a new kind is watched until two in a row did the same and changed no Python state. The
next warms up, and the one after that is captured. From then on such calls are replayed.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import sys
import threading
import traceback
import warnings
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from compile_magic.fast.arguments import Arguments, Passing
from compile_magic.fast.capturing import CudaGraphs, without_waits
from compile_magic.fast.carrying import CarryingArguments, Replaced
from compile_magic.fast.code_run import CodeRun, is_trusted
from compile_magic.fast.coefficients import Coefficients
from compile_magic.fast.inputs import Inputs
from compile_magic.fast.installing import Function, Stage, faster_for, holding, result_for
from compile_magic.fast.reads import CannotGraph, Snapshot
from compile_magic.fast.replaying import Replay
from compile_magic.fast.tensors import is_dense_tensor, memory_id
from compile_magic.fast.watching import Label, Watch, line_among, obstacle_in

MOST_GRAPHS = 8
_MOST_KINDS = 64
_MOST_OBSTACLES = 4
"""The watched calls that may show one before a kind is refused. The first often set things up."""
_MOST_WATCHES = 24
"""Of one kind of call, with those in which a ``GradScaler`` skips its step."""
_MOST_PATIENCE = 256
_MOST_NEW_IN_A_ROW = 100
_IN_A_GRAPHED_CALL = threading.local()
_gradient_of = operator.attrgetter("grad")


def never_replaying() -> contextlib.AbstractContextManager[None]:
    """For a block, this thread's graphed functions run as they are."""
    return holding([(vars(_IN_A_GRAPHED_CALL), "is_set", True)])


def _torch_settings() -> tuple[Any, ...]:
    """Those that choose kernels or dtypes."""
    precision_of = getattr(torch._C, "_get_fp32_precision_getter", None)  # since torch 2.9
    return (
        torch._C._len_torch_function_stack() and torch.get_default_device(),
        (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype()),
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        (precision_of("cuda", "matmul"), precision_of("cuda", "conv"))
        if precision_of
        else (torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32),
        (torch.are_deterministic_algorithms_enabled(), torch._C._get_cudnn_deterministic()),
    )


def _is_observed() -> bool:
    """Whether the caller has something in place that must see each op, or each line."""
    modes = {type(mode).__name__ for mode in torch.overrides._get_current_function_mode_stack()}
    has_modes = torch._C._len_torch_dispatch_stack() or modes - {"DeviceContext"}
    is_transformed = torch._C._are_functorch_transforms_active() or torch.is_anomaly_enabled()
    return bool(has_modes or is_transformed or torch._C._is_tracing())


@dataclass
class _Kind:
    """What is known of the calls that have the same arguments' form, state and settings."""

    calls: int = 0
    watches: int = 0
    obstacles: int = 0
    ops: list[Any] | None = None
    replay: Replay | None = None
    makes_constants: bool = False
    is_warm: bool = False
    is_refused: bool = False

    @property
    def graph(self) -> Any:
        return self.replay and self.replay.graph


class Graphed:
    """Calls a function, by a graph's replay wherever that is right."""

    def __init__(
        self,
        function: Function,
        name: str,
        device: torch.device | None = None,
        coefficients: Coefficients | None = None,
        *,
        carries: bool = False,
    ) -> None:
        """Name the ``device`` if it is known, to spare one with no graphs the watching.

        Unless it ``carries`` them, tensors that are replaced at each call rule a graph out.
        """
        self.function, self._name = function, name
        self.replays = 0
        self.refusal: str | None = None
        """Why the latest kind of call that was refused runs as it is."""
        self._graphs, self._lock = CudaGraphs(), threading.Lock()
        self._run = CodeRun()
        self._passing, self._coefficients = Passing(self._run), coefficients
        self._replaced, self._carries = Replaced(self._graphs.device_type), carries
        self._device: torch.device | None = None
        """Where the latest watched call ran."""
        self._state: Snapshot | None = None
        self._is_stale = False
        """Whether more has been learnt about the function since that was taken."""
        self._key: frozenset[Any] = frozenset()
        """The state's values. A frozenset is hashed only once."""
        self.changed: str | None = None
        """A part of the state that the latest change of it changed."""
        self._kinds: dict[tuple[Any, ...], _Kind] = {}
        """The one used last comes last."""
        self._calls = self._patience = self._new_in_a_row = 0
        self.is_on = device is None or device.type == self._graphs.device_type
        self.latest: Replay | None = None
        """What the latest replay was made by."""

    def _captured(self) -> dict[tuple[Any, ...], Replay]:
        return {key: own.replay for key, own in self._kinds.items() if own.replay and own.graph}

    @property
    def has_too_many_shapes(self) -> bool:
        """Whether its arguments have come in more forms than it keeps graphs."""
        return len({form for _, form, *_ in self._kinds}) > MOST_GRAPHS

    def pools(self) -> set[tuple[int, ...]]:
        """The ids of its graphs' memory pools."""
        return {tuple(replay.graph.pool()) for replay in self._captured().values()}

    @contextlib.contextmanager
    def unreplayed(self) -> Iterator[None]:
        """For a block, call the function, under the settings with which it was captured."""
        constants = any(replay.fills_constants for replay in self._captured().values())
        constants &= not vars(_IN_A_GRAPHED_CALL)  # a second mode would fail compiled code's guards
        with never_replaying(), without_waits(constants=constants):
            yield

    def _refuse(self, reason: str) -> None:
        if self.is_on and self._coefficients and self._coefficients.give_up():
            return  # with plain numbers it may be a graph
        if reason != self.refusal:
            frames = traceback.walk_stack(sys._getframe())
            modules = (frame.f_globals.get("__name__") for frame, _ in frames)
            depth = len(list(itertools.takewhile(is_trusted, modules)))
            warnings.warn(
                f"fast.graphed runs {self._name} as it is: {reason}.", stacklevel=depth + 1
            )
        self.refusal = reason

    def _present_state(self, arguments: Arguments) -> Snapshot:
        state, roots = self._state, [self.function, *arguments.objects]
        is_alike = state is not None and not self._is_stale and len(roots) == len(state.roots)
        if state and is_alike and all(map(operator.is_, roots, state.roots)) and state.is_current():
            return state
        self._state, self._is_stale = Snapshot(self._run, roots, self._replaced.to_carry), False
        self.changed = state.first_difference(self._state) if state else None
        if state is None or self.changed:
            key = frozenset(self._state.values.items())
            self._key = next((known[0] for known in self._kinds if known[0] == key), key)
        return self._state

    def _kind_of(self, arguments: Arguments, state: Snapshot) -> _Kind:
        gradients = tuple(map(type, map(_gradient_of, state.weights)))
        key = self._key, arguments.form, gradients, _torch_settings()
        self._kinds[key] = kind = self._kinds.pop(key, None) or _Kind()
        kind.calls += 1
        self._new_in_a_row = self._new_in_a_row + 1 if kind.calls == 1 else 0
        if self._new_in_a_row > _MOST_NEW_IN_A_ROW:
            what = f"`{self.changed}`" if self.changed else "an argument's size or number"
            raise CannotGraph(f"{what} is different at every call")
        if self._new_in_a_row > 2 * _MOST_OBSTACLES:
            self._patience = max(self._patience, 1)
        if len(self._kinds) > _MOST_KINDS:
            del self._kinds[next(key for key, own in self._kinds.items() if not own.graph)]
        return kind

    def _watched(self, kind: _Kind, arguments: Arguments, state: Snapshot) -> Any:
        labels: dict[int, Label] = {memory_id(t): ("state", memory_id(t)) for t in state.tensors}
        gradients = ((n, w.grad) for n, w in enumerate(state.weights) if is_dense_tensor(w.grad))
        labels |= {memory_id(own): ("gradient", n) for n, own in gradients}  # type: ignore[arg-type]
        labels |= {memory_id(own): ("argument", n) for n, own in enumerate(arguments.tensors)}
        watch, known = Watch(self._run, labels, self._graphs.device_type), self._run.size
        contents, inputs = arguments.contents(), Inputs(arguments.tensors, state)
        result = watch.call(functools.partial(arguments.passed_to, self.function))
        self._passing.note_leaves(arguments.tensors)
        inputs.note_effects(arguments.tensors, watch.written)
        if arguments.contents() != contents:
            watch.obstacle = watch.obstacle or "it changes more of an argument than its values"
        self._device = next(iter(watch.devices), None)
        kind.watches += 1
        kind.is_refused = kind.watches > _MOST_WATCHES
        if self._run.size > known:  # it may read more than was known
            self._is_stale = True
        elif all(steps.counts for steps in watch.steps.values()):  # a scaler may skip a step
            try:
                self._judge(kind, watch, arguments, inputs, result, state)
            except CannotGraph as error:
                self._switch_off(error)
        return result

    def _change_since(self, key: frozenset[Any]) -> str | None:
        return None if self._key is key else f"it changes `{self.changed}`, and a graph would not"

    def _judge(
        self,
        kind: _Kind,
        watch: Watch,
        arguments: Arguments,
        inputs: Inputs,
        result: Any,
        before: Snapshot,
    ) -> None:
        key, state = self._key, self._present_state(arguments)
        if self._carries and state is not before and self._replaced.by_a_call(before, state):
            self._is_stale, self._new_in_a_row = True, 0
            return
        obstacle = self._change_since(key) or obstacle_in(watch, arguments, result)
        if not (obstacle or inputs.can_stand_in_for(arguments.tensors)):
            obstacle = "it changes an argument that shares its memory"
        if not watch.devices:
            kind.is_refused = True
        elif obstacle is None and watch.ops == kind.ops:
            kind.replay = Replay(state, watch, inputs, follows_rates=not self._run.reads_rates)
            kind.makes_constants = watch.makes_constants
        else:
            kind.obstacles += 1
            # A function that changes its state makes each call one of a new kind.
            if max(kind.obstacles, self._new_in_a_row if obstacle else 0) >= _MOST_OBSTACLES:
                kind.is_refused = True
                self._refuse(obstacle or watch.wait or "it runs other ops at each call")
        kind.ops = None if obstacle or kind.replay else watch.ops

    def _capture(self, kind: _Kind, replay: Replay, arguments: Arguments, state: Snapshot) -> None:
        made = self._captured()
        beside = next((own.graph for own in made.values() if own.device == replay.device), None)
        key, function = self._key, functools.partial(arguments.passed_to, self.function)
        try:
            with state.put_back_after_an_error():
                replay.capture(function, self._graphs, beside)
                self._present_state(arguments)
                if change := self._change_since(key):
                    raise CannotGraph(change)
        except Exception as error:  # the function runs next, and raises what is its own
            replay.graph, kind.is_warm = None, False
            if kind.makes_constants and not replay.fills_constants:
                replay.fills_constants = True
                return
            kind.replay, kind.is_refused = None, True
            line = line_among(reversed(list(traceback.walk_tb(error.__traceback__))))
            said = str(error).partition("\n")[0].rstrip(".")
            is_ours = isinstance(error, CannotGraph)
            self._refuse(said if is_ours else f"{line} cannot be captured ({said})")
            return
        self._patience = min(2 * self._patience + 1, _MOST_PATIENCE)
        for old in list(made)[: max(len(made) + 1 - MOST_GRAPHS, 0)]:
            del self._kinds[old]

    def _switch_off(self, error: CannotGraph) -> None:
        self.is_on, self._kinds, self._state, self.latest = False, {}, None, None
        self._refuse(self.refusal or str(error))

    def _learns_from(self, before: Snapshot, state: Snapshot) -> bool:
        """Whether a change between two calls shows that a part of the state is really data."""
        if self._carries and self._replaced.before_call(self._calls, before, state):
            self._is_stale, self._new_in_a_row = True, 0
            return True
        return self._passing.learns_from(before.roots, state.roots)

    def _plan(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Function | None:
        """What is to make this call, unless the function itself."""
        if self._coefficients is not None:
            args, kwargs = self._coefficients.put_in(args, kwargs, self._device)
        arguments, before = Arguments(args, kwargs, self._passing), self._state
        state = self._present_state(arguments)
        if before and state is not before and self._learns_from(before, state):
            return self._plan(args, kwargs)
        self._calls += 1
        if not state.carried:
            return self._work_for(arguments, state)
        carrying = CarryingArguments(args, kwargs, self._passing, state.carried)
        work = self._work_for(carrying, state)
        return work and functools.partial(carrying.stored, work)

    def _work_for(self, arguments: Arguments, state: Snapshot) -> Function | None:
        kind = self._kind_of(arguments, state)
        if kind.replay is None:
            can_watch = callable(sys.getprofile() or print)  # cProfile could not be put back
            is_due = can_watch and kind.calls > self._patience and not kind.is_refused
            return functools.partial(self._watched, kind, arguments, state) if is_due else None
        if not kind.replay.inputs.can_stand_in_for(arguments.tensors):
            return None
        if kind.is_warm and kind.replay.graph is None:
            self._capture(kind, kind.replay, arguments, state)
        if kind.replay is None:
            return None
        if not kind.is_warm:
            kind.is_warm, function = True, functools.partial(arguments.passed_to, self.function)
            return functools.partial(kind.replay.warm_up, function, arguments.tensors)
        self._graphs.take_turn(kind.replay.device)
        self.replays, self.latest = self.replays + 1, kind.replay
        return functools.partial(kind.replay, arguments.tensors)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        is_inner = vars(_IN_A_GRAPHED_CALL) or self._graphs.is_capturing()
        if self.is_on and not (is_inner or _is_observed()):
            with self._lock, never_replaying():
                try:
                    work = self._plan(args, kwargs)
                except CannotGraph as error:
                    work = None
                    self._switch_off(error)
                if work is not None:
                    return work()
        return self.function(*args, **kwargs)


class Repeated:
    """Calls in a row with no arguments, between which nothing that they read is changed.

    After the first replay the state is not compared again.
    """

    def __init__(self, graphed: Graphed) -> None:
        self._graphed = graphed
        self._replay: Replay | None = None

    @property
    def is_replayed(self) -> bool:
        return self._replay is not None

    def __call__(self) -> None:
        graphed, before = self._graphed, self._graphed.replays
        if self._replay is None:
            graphed()
            self._replay = graphed.latest if graphed.replays > before else None
        else:
            graphed.replays += 1
            self._replay(())


def graphed(target: Any, *, varying: Collection[str] = ()) -> Any:
    """Run a function, method or module as one CUDA graph, so that Python launches no kernel.

    A training step may hold its backward pass, clipping, a ``GradScaler`` and its optimizers, whose
    learning rates may change freely. Pass the data as arguments, on the GPU. Whatever a graph
    would not do rightly runs as it is, and a warning says why. With no GPU this changes nothing.

    ``varying`` names the floats among its arguments that it only does arithmetic with. Once one
    changes it is passed as a tensor, so that it needs no graph for each value.
    """
    signed = target.forward if isinstance(target, torch.nn.Module) else target
    coefficients = functools.partial(Coefficients, signed, varying)
    coefficients()  # to name a wrong one at once
    if not CudaGraphs.is_available() and callable(target):
        return target
    faster = faster_for(target)
    name = getattr(target, "__name__", type(target).__name__)
    faster.add(
        Stage.GRAPH,
        lambda function: Graphed(
            function, f"`{name}`", None, coefficients() if varying else None, carries=True
        ),
    )
    return result_for(faster)
