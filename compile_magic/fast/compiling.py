"""``torch.compile``, put on a model in a way that saving, copying and compiling again survive."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from compile_magic.fast.backward import with_switch
from compile_magic.fast.cuda_graphs import unless_backward_is_owed, with_own_outputs
from compile_magic.fast.derivatives import (
    can_trace_derivatives,
    tracing_derivatives,
    with_gradients,
)
from compile_magic.fast.inner_leaves import allow_inner_leaves
from compile_magic.fast.installing import (
    Function,
    Layer,
    Stage,
    faster_for,
    holding,
    method_of,
    result_for,
)
from compile_magic.fast.one_row import one_row_pass
from compile_magic.fast.repeats import with_shared_blocks

AroundGraph = Callable[[torch.fx.GraphModule], Layer]
"""Given a graph, which it may change, makes a layer to go around what that is compiled to."""


@dataclasses.dataclass(frozen=True)
class _Backend:
    """One of torch's backends, with what we add to each graph. Equal ones share compiled code."""

    compiler: Any
    activation_budget: float | None
    around: tuple[AroundGraph, ...]
    one_row: bool
    shared_blocks: bool

    def __call__(self, graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Function:
        from torch._functorch import config

        layers = [layer_for(graph) for layer_for in self.around]  # compiling may change the graph
        with contextlib.ExitStack() as stack:
            if self.one_row:
                # Trying to pad each product takes seconds, and a padded row is no longer one.
                passes = {"post_grad_custom_pre_pass": one_row_pass(), "shape_padding": False}
                stack.enter_context(torch._inductor.config.patch(passes))
            if self.activation_budget is not None:
                stack.enter_context(config.patch(activation_memory_budget=self.activation_budget))
            compiler = self.compiler
            if self.shared_blocks:
                compiler = functools.partial(with_shared_blocks, compiler)
            compiled: Function = compiler(graph, inputs)
        for layer in layers:
            compiled = layer(compiled)
        return compiled

    def reset(self) -> None:
        self.compiler.reset()


def _frame_for(function: Function, derivatives: bool) -> Any:
    def compiled_call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    def compiled_derivatives(*args: Any, **kwargs: Any) -> Any:
        allow_inner_leaves()
        return function(*args, **kwargs)

    return compiled_derivatives if derivatives else compiled_call


class _ConfigSwitch:
    def __init__(self, values: dict[str, Any]) -> None:
        self._values, self._undo = values, contextlib.ExitStack()

    def on(self) -> None:
        for path, value in self._values.items():
            owner, _, name = path.rpartition(".")
            config = importlib.import_module(owner)
            self._undo.enter_context(config.patch({name: value}))
            # A newer torch keeps a patch in a context variable, which autograd's nodes do not see.
            self._undo.enter_context(holding([(vars(config._config[name]), "default", value)]))

    def off(self, *_: Any) -> None:
        self._undo.close()


def compiling(
    *,
    backend: Any = "inductor",
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    dynamic: bool | None = None,
    fullgraph: bool = False,
    activation_budget: float | None = None,
    derivatives: bool = False,
    one_row: bool = False,
    shared_blocks: bool = False,
    switches: dict[str, Any] | None = None,
    around: tuple[AroundGraph, ...] = (),
) -> Layer:
    """The layer that compiles. Functions that go through the same one can share their graphs."""
    if derivatives and not can_trace_derivatives():
        raise RuntimeError(f"torch {torch.__version__} cannot trace autograd.grad. Upgrade it.")
    arguments = {"backend": backend, "mode": mode, "options": options}
    if backend == "inductor":
        compiler: Any = torch._TorchCompileInductorWrapper(mode, options, dynamic)
        has_graphs = bool(compiler.config.get("triton.cudagraphs"))
    else:
        compiler = torch._TorchCompileWrapper(backend, mode, options, dynamic)
        has_graphs = backend == "cudagraphs"
    if shared_blocks and has_graphs:
        raise ValueError(
            "With shared_blocks, Inductor's CUDA graphs would copy each block's weights at every "
            "call. Leave that mode out, and use fast.graphed."
        )
    around = (with_own_outputs, *around) if has_graphs else around
    if derivatives and backend == "inductor" and not around and activation_budget is None:
        around = (with_gradients,)
    if around or activation_budget is not None or one_row or shared_blocks:
        own = _Backend(compiler, activation_budget, around, one_row, shared_blocks)
        arguments = {"backend": own}
    # Dynamo files what it compiles under the outermost function's code, and skips torch's own
    # functions there. With code of our own, it compiles those too, and finds nothing stale.
    code = _frame_for(print, derivatives).__code__.replace()

    def layer(function: Function) -> Function:
        closure = _frame_for(function, derivatives).__closure__
        frame = types.FunctionType(code, globals(), closure=closure)
        compiled = torch.compile(frame, dynamic=dynamic, fullgraph=fullgraph, **arguments)
        if derivatives:
            compiled = tracing_derivatives(compiled)
        if switches:
            compiled = with_switch(functools.partial(_ConfigSwitch, switches), compiled)
        return unless_backward_is_owed(compiled, function) if has_graphs else compiled

    return layer


def compile(target: Any, *, activation_budget: float | None = None, **arguments: Any) -> Any:
    """Compile a module, method or function. ``arguments`` are those of ``torch.compile``.

    Under CUDA graphs, outputs and gradients are copied out, so that no later call overwrites them.
    With ``one_row``, Inductor writes its own kernels for matrix products of one row and for the
    attention of one query, which pays when a single text is generated on a GPU. With
    ``shared_blocks`` and gradients off, the model is traced whole, and one of its like blocks is
    compiled for them all. Each block is then a call from Python, which a CUDA graph spares.
    ``activation_budget`` is the share of the activations to keep for the backward pass, from 0 to
    1; the rest are worked out again there. ``switches`` are settings of torch's for a call and
    its backward pass, such as ``{"torch._functorch.config.donated_buffer": False}``. With
    ``derivatives``, its calls of ``torch.autograd.grad`` are compiled too, so that a loss which
    holds a derivative can be trained on.
    """
    layer = compiling(activation_budget=activation_budget, **arguments)
    (faster := faster_for(target)).add(Stage.COMPILE, layer)
    return result_for(faster)


def leave_eager(module: torch.nn.Module) -> None:
    """Keep a part of a model out of whatever is compiled around it. The graph breaks there."""
    faster = method_of(module, "forward")
    faster.when_traced = torch.compiler.disable(faster.original)


def compile_blocks(*stacks: Iterable[torch.nn.Module], **arguments: Any) -> None:
    """Compile each block of some lists of like blocks, with the ``arguments`` of ``compile``.

    One graph serves all the blocks of a shape, so a deep model compiles as quickly as one block.
    """
    for stack in stacks:
        layer = compiling(**arguments)  # each has torch's limit on recompiles to itself
        for block in stack:
            method_of(block, "forward").add(Stage.COMPILE, layer)
