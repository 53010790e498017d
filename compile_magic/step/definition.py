"""A Step: what to compile, how to run it once, and what it starts from."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch

from compile_magic.barrier.own_run import OwnRun
from compile_magic.compiler import tensors
from compile_magic.compiler.captured import Capture, Position
from compile_magic.integrations import accelerate
from compile_magic.integrations.trainers import Trainer
from compile_magic.state.modes import Modes
from compile_magic.state.stand_ins import Taken
from compile_magic.step.source import Source

RunStep = Callable[[], Any]
Bind = Callable[[Sequence[Callable[..., Any]]], RunStep]


@dataclass(frozen=True)
class Call:
    """A module, method or function that the step calls by name."""

    name: str
    callee: Callable[..., Any]
    definition: str | None = None
    """For a bare expression, the source of the function that was made from it."""
    usage: str | None = None
    """For a bare expression, the arguments of the function made from it, as they are typed."""
    is_target: bool = False
    """Whether it is compiled as it stands, although it is a method that runs modules."""
    unset: tuple[str, ...] = ()
    """For a function that was cut from a step: the globals that the step then no longer sets."""


@dataclass(frozen=True)
class Line:
    """A timed line, under the file name that Python knows it by."""

    filename: str
    number: int


@dataclass(frozen=True)
class GraphObstacle:
    """A line that needs the host, and so keeps a step from being one CUDA graph."""

    line: Line
    changes_state: bool = False
    """Whether it changes what a graph would read. If not, it must stay between the other lines."""


@dataclass(frozen=True, kw_only=True)
class InAGraph:
    """The same step, in which one new function has the lines that can be one CUDA graph."""

    call: Call
    source: Source | None = None
    """The step's lines with a call of the new function, if its body was cut from those."""
    caller: str | None = None
    """If it was cut from a function elsewhere, that one's definition with a call of the new one."""
    bind: Bind
    """With one more stand-in at the end, for the new function."""
    varying: tuple[str, ...] = ()
    """The new function's floats that it only does arithmetic with."""


@dataclass(frozen=True, kw_only=True)
class WithLoss:
    """The same step, in which one new function calls the model and works out the loss."""

    call: Call
    source: Source | None = None
    """The step's lines with a call of the new function, if its body was cut from those."""
    caller: str | None = None
    """If it was cut from a function elsewhere, that one's definition with a call of the new one."""
    bind: Bind
    """Like ``Step.bind``, with one more stand-in at the end, for the new function."""
    inside: frozenset[int] = frozenset()
    """The indexes of the step's own calls that the new function makes."""
    is_one_call: bool = False
    in_a_graph: InAGraph | None = None


@dataclass(frozen=True, kw_only=True)
class Step:
    """The model's work, ready to be repeated."""

    calls: list[Call]
    bind: Bind
    """Given a stand-in for each of ``calls``, returns a function that runs the step once."""
    code: str
    """The lines that are timed."""
    source: Source | None = None
    """The timed lines as they are typed, with any between them."""
    precision: str | None = None
    """What ``--precision`` has changed its modes to."""
    inputs: list[Any]
    """The values passed in. Every repeat sees them as the first did."""
    state: list[Any]
    """All else that the step reads: modules, optimizers, functions."""
    results: list[Any] = field(default_factory=list)
    """What the plain run left in the variables that the step assigns."""
    lines: list[Line] = field(default_factory=list)
    modes: Modes = field(default_factory=Modes.current)
    names: Mapping[str, Any] = field(default_factory=dict)
    """The user's variables, to name modules by."""
    only: Call | None = None
    """The one module to compile, if the user chose it."""
    has_run: bool = True
    """False if no plain run has initialised lazy modules and optimizer state."""
    notes: list[str] = field(default_factory=list)
    own_compiles: Capture | None = None
    """What the cell's plain run compiled."""
    taken: Mapping[int, Taken] = field(default_factory=dict)
    """By an iterator's id, what the plain run took from it."""
    trainer: Trainer | None = None
    """The library's loop that this is one step of."""
    with_loss: WithLoss | None = None
    in_a_graph: InAGraph | None = None
    graph_obstacle: GraphObstacle | None = None
    others: Sequence[Call] = ()
    """For ``--vs``: other implementations of its target."""
    own_run: OwnRun | None = None
    """What the world outside the process answered in the plain run."""
    narrowed: Step | None = None
    """A step of only the model's first call, for when the whole cannot repeat without an effect."""
    narrowed_for: Position | None = None
    """In a narrowed step, the line of the effect that kept the whole from being repeated."""
    unplaced_write: Position | None = None
    """A line under which native code wrote in the plain run, in a call that could not be told."""
    shapes_in_loop: frozenset[tuple[Any, ...]] = frozenset()
    """If it is one pass of a loop: for each pass, the shapes that its model was first given."""
    needs_backward: bool = False
    """Whether a backward pass is to be added, as by ``--train``."""

    @property
    def roots(self) -> list[tuple[str, Any]]:
        """Its inputs and state, each under the best name that it has."""
        names = {id(value): name for name, value in reversed(list(self.names.items()))}
        names |= {id(call.callee): call.name for call in (*self.others, *self.calls)}
        held = [*self.inputs, *self.state]
        return [(names.get(id(value), f"<{type(value).__name__}>"), value) for value in held]


@dataclass(frozen=True)
class StepSource:
    """Where a run gets its step. Each function holds the step for the length of a block."""

    as_given: Callable[[], AbstractContextManager[Step]]
    at: Callable[[Any], AbstractContextManager[Step]]
    """For a sweep: the step at one value of the variable."""


def call_step(
    name: str,
    callee: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    *,
    code: str,
    **details: Any,
) -> Step:
    """The step ``callee(*args, **kwargs)``, which nobody has run yet."""
    args = [as_input(value) for value in args]
    kwargs = {key: as_input(value) for key, value in kwargs.items()}

    def bind(callees: Sequence[Callable[..., Any]]) -> RunStep:
        (stand_in,) = callees
        if not kwargs:
            return lambda: stand_in(*args)
        return lambda: stand_in(*args, **kwargs)

    passed = list(itertools.chain(args, kwargs.values()))
    return Step(
        calls=[Call(name, callee)],
        bind=bind,
        code=code,
        inputs=[value for value in passed if not is_state(value)],
        state=[callee, *filter(is_state, passed)],
        has_run=False,
        **details,
    )


def split_inputs(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A tuple is positional arguments, a mapping is keywords, and anything else is one argument."""
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return (inputs if isinstance(inputs, tuple) else (inputs,)), {}


def is_state(value: Any) -> bool:
    """Whether a value is part of the model and its training, as opposed to data passed in."""
    kinds = (
        torch.nn.Module,
        torch.nn.Parameter,
        torch.optim.Optimizer,
        torch.optim.lr_scheduler.LRScheduler,
        torch.amp.GradScaler,
    )
    return isinstance(value, kinds) or callable(value) or accelerate.owns(type(value))


def as_input(value: Any) -> Any:
    """Cut a tensor from the user's autograd graph, which a repeated backward pass would free."""
    if not isinstance(value, torch.Tensor) or value.grad_fn is None:
        return value
    with torch.enable_grad():  # a leaf could not be changed in place, as the original can
        leaf = value.detach().requires_grad_()
        cut = leaf.clone()
        if tensors.has_gaps(value):
            cut = leaf.new_empty_strided(value.shape, value.stride()).copy_(leaf)
    vars(cut)["cut_at"] = leaf  # so that the guard resets its gradient, and the check sees it
    return cut
