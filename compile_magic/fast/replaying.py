"""One captured call, and all that is copied into and out of its graph at each replay."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.autograd.graph import increment_version
from torch.utils._pytree import tree_flatten, tree_unflatten

from compile_magic.fast.capturing import (
    CudaGraphs,
    renew_accumulators,
    without_waits,
)
from compile_magic.fast.gradients import GradientCopies
from compile_magic.fast.graph_optimizers import OptimizersOnDevice
from compile_magic.fast.inputs import Inputs, OnTensors
from compile_magic.fast.outputs import Outputs
from compile_magic.fast.reads import Snapshot
from compile_magic.fast.tensors import memory_id
from compile_magic.fast.watching import Watch


def _copy_all(targets: Sequence[Any], sources: Sequence[Any]) -> None:
    if targets:
        torch._foreach_copy_(list(targets), list(sources))


class Replay:
    """Make it from a watched call. Then ``warm_up``, ``capture``, and call it."""

    def __init__(
        self, state: Snapshot, watch: Watch, inputs: Inputs, *, follows_rates: bool
    ) -> None:
        self._state = state
        """It also keeps alive what the graph reads."""
        (self.device,) = watch.devices
        self.graph: Any = None
        self.fills_constants = False
        self._optimizers = OptimizersOnDevice(
            watch.steps.values(), self.device, rates=follows_rates
        )
        self._read_gradients = [state.weights[n] for kind, n in watch.read if kind == "gradient"]
        self._written = [t for t in state.tensors if ("state", memory_id(t)) in watch.written]
        self.inputs = inputs
        self._gradients_in: list[torch.Tensor] = []

    @contextlib.contextmanager
    def _as_in_a_graph(self) -> Iterator[None]:
        with self._optimizers.standing_in(), without_waits(constants=self.fills_constants):
            yield

    def warm_up(self, function: OnTensors, tensors: Sequence[torch.Tensor]) -> Any:
        """A real call, made just as the capture will be, so that nothing is left to compile."""
        self.inputs.copies = [tensor.detach().clone() for tensor in tensors]
        self._optimizers.before_steps()
        with self._as_in_a_graph():
            result = self.inputs.passed_to(function)
        self._optimizers.after_steps()
        self.inputs.hand_back(tensors)
        leaves, layout = tree_flatten(result)
        places = map(self.inputs.place_of, leaves)
        given = [own if n is None else tensors[n] for own, n in zip(leaves, places, strict=True)]
        return tree_unflatten(given, layout)

    def capture(self, function: OnTensors, graphs: CudaGraphs, beside: Any) -> None:
        """It runs the function's Python and none of its kernels, so no weight changes."""
        weights = self._state.weights
        given: list[Any] = [weight.grad for weight in weights]
        self._gradients_in = [torch.empty_like(weight) for weight in self._read_gradients]
        renew_accumulators(weights)
        try:
            for weight, gradient in zip(self._read_gradients, self._gradients_in, strict=True):
                weight.grad = gradient
            before = [weight.grad for weight in weights]
            torch.clear_autocast_cache()
            with self._as_in_a_graph(), torch.compiler.set_stance("eager_on_recompile"):
                call = functools.partial(self.inputs.passed_to, function)
                graph, result = graphs.capture(call, self.device, beside)
            self._outputs = Outputs(result, self.inputs)
            self._note_gradients(before)
            self.graph = graph
        finally:
            torch.clear_autocast_cache()
            for weight, gradient in zip(weights, given, strict=True):
                weight.grad = gradient

    def _note_gradients(self, before: Sequence[Any]) -> None:
        weights = self._state.weights
        moved = [w for w, old in zip(weights, before, strict=True) if w.grad is not old]
        self._dropped = [weight for weight in moved if weight.grad is None]
        self._renewed = GradientCopies([weight for weight in moved if weight.grad is not None])

    def __call__(self, tensors: Sequence[torch.Tensor]) -> Any:
        given = [weight.grad for weight in self._read_gradients]
        with torch.no_grad():
            _copy_all([*self.inputs.copies, *self._gradients_in], [*tensors, *given])
            self._optimizers.before_steps()
            self.graph.replay()
            self._optimizers.after_steps()
            increment_version(self._written)
            _copy_all(given, self._gradients_in)
            self.inputs.hand_back(tensors)
            for weight in self._dropped:
                weight.grad = None
            self._renewed.hand_out()
            return self._outputs.copied(tensors)
