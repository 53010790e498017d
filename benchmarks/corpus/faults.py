"""Backends that each get one thing wrong in the networks of ``networks.py``."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional as F

from benchmarks.corpus.networks import STEPS

Backend = Callable[[torch.fx.GraphModule, Sequence[Any]], Callable[..., Any]]
Arguments = dict[str, Any]
"""A graph's inputs, by the ends of Dynamo's names for them."""
Run = Callable[[Arguments], list[torch.Tensor]]
"""Runs the graph. Gives the scores, and then the new cache."""
Change = Callable[[torch.Tensor], torch.Tensor]
_NAMES = {
    "x": "l_x",
    "past": "_past",
    "calls": "_calls",
    "weight": "_up_parameters_weight",
    "bias": "_down_parameters_bias",
}


@dataclass(frozen=True)
class Fault:
    kind: str
    name: str
    backend: Backend
    steps: Sequence[str] = STEPS
    place: str | None = None
    """A part of the line or the module's name where it is. A spoilt result has none."""


def around(
    spoil: Callable[[Run, Arguments, dict[str, Any]], list[torch.Tensor]], needs: str | None = None
) -> Backend:
    """``spoil`` also gets a dict that lasts. A graph without the input ``needs`` is left alone."""

    def backend(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        full = [node.name.lower() for node in graph.graph.find_nodes(op="placeholder")]
        names = [
            next((k for k, end in _NAMES.items() if n.rstrip("_").endswith(end)), n) for n in full
        ]
        if needs is not None and needs not in names:
            return graph
        (output,) = graph.graph.find_nodes(op="output")
        results = [node for node in graph.graph.nodes if node in output.args[0]]
        order = -1 if results and output.args[0][0] is not results[-1] else 1
        kept: dict[str, Any] = {}

        def run(arguments: Arguments) -> list[torch.Tensor]:
            return list(graph(*arguments.values()))[::order]

        return lambda *args: spoil(run, dict(zip(names, args, strict=True)), kept)[::order]

    return backend


def of_result(change: Change, index: int = 0) -> Backend:
    return around(lambda run, a, _: [change(r) if i == index else r for i, r in enumerate(run(a))])


def of_argument(name: str, change: Change) -> Backend:
    return around(lambda run, arguments, _: run({**arguments, name: change(arguments[name])}), name)


def of_op(op: Callable[..., Any], instead: Callable[..., Any], only_with: Any = None) -> Backend:
    def backend(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        for node in graph.graph.find_nodes(op="call_function", target=op):
            if only_with is None or only_with in node.args:
                node.target = instead
        graph.recompile()
        return graph

    return backend


def of_gradient(name: str, change: Change) -> Backend:
    def hooked(tensor: torch.Tensor) -> torch.Tensor:
        (view := tensor.view_as(tensor)).register_hook(change)
        return view

    return of_argument(name, hooked)


def then_writes(name: str, write: Callable[[torch.Tensor], object]) -> Backend:
    def spoil(run: Run, arguments: Arguments, _: Any) -> list[torch.Tensor]:
        results = run({**arguments, name: arguments[name].clone()})
        write(arguments[name].data)
        return results

    return around(spoil, name)


def stale(name: str) -> Backend:
    """It keeps the numbers that an argument had when it was first called."""

    def spoil(run: Run, arguments: Arguments, kept: dict[str, Any]) -> list[torch.Tensor]:
        now = arguments[name]
        first = kept.setdefault(name, now.detach().clone())
        return run({**arguments, name: first + (now - now.detach())})

    return around(spoil, name)


def _at(tensor: torch.Tensor, place: Any, value: float) -> torch.Tensor:
    tensor = tensor.clone()
    tensor[place] = value
    return tensor


def _from_third_call(run: Run, arguments: Arguments, kept: dict[str, Any]) -> list[torch.Tensor]:
    is_late = int(arguments["calls"]) >= kept.setdefault("first", int(arguments["calls"])) + 2
    scores, past = run(arguments)
    return [scores * 1.2 if is_late else scores, past]


def _into_one_buffer(run: Run, arguments: Arguments, kept: dict[str, Any]) -> list[torch.Tensor]:
    scores, past = run(arguments)
    return [kept.setdefault("buffer", torch.empty_like(scores)).copy_(scores), past]


def _into_the_input(run: Run, arguments: Arguments, _: Any) -> list[torch.Tensor]:
    scores, past = run(arguments)
    return [arguments["x"].copy_(scores), past]


def _masked(h: torch.Tensor, p: float, shape: Sequence[int], seed: int | None) -> torch.Tensor:
    generator = None if seed is None else torch.Generator(h.device).manual_seed(seed)
    return h * (torch.rand(*shape, device=h.device, generator=generator) > p) / (1 - p)


def _two_masks(h: torch.Tensor, p: float) -> torch.Tensor:
    return F.dropout(h.detach(), p) + F.dropout(h - h.detach(), p)


TRAINING, FORWARD = ("training",), ("inference", "generation")
FAULTS = [
    Fault("values", "5% too large", of_result(lambda y: y * 1.05)),
    Fault("values", "shifted by 0.1", of_result(lambda y: y + 0.1)),
    Fault("values", "the last row zeroed", of_result(lambda y: _at(y, (-1, -1), 0))),
    Fault("values", "one element off", of_result(lambda y: _at(y, (0, 0, 0), 3))),
    Fault("values", "one NaN", of_result(lambda y: _at(y, (1, 0, 1), torch.nan))),
    Fault("values", "ReLU for GELU", of_op(F.gelu, F.relu), place="F.gelu"),
    Fault("values", "a bias left out", of_argument("bias", lambda bias: bias * 0), place=".down"),
    Fault(
        "gradients",
        "one 25% too large",
        of_gradient("weight", lambda g: g * 1.25),
        TRAINING,
        place=".up",
    ),
    Fault("gradients", "one negated", of_gradient("bias", torch.neg), TRAINING, place=".down"),
    Fault(
        "gradients",
        "rows shifted",
        of_gradient("weight", lambda g: g.roll(1, 0)),
        TRAINING,
        place=".up",
    ),
    Fault(
        "gradients",
        "a row zeroed",
        of_gradient("weight", lambda g: _at(g, 3, 0)),
        TRAINING,
        place=".up",
    ),
    Fault("gradients", "one missing", of_argument("bias", torch.detach), TRAINING, place=".down"),
    Fault("state", "an input clobbered", then_writes("x", torch.Tensor.zero_)),
    Fault("state", "a weight changed", then_writes("weight", lambda w: w.mul_(0.9)), place=".up"),
    Fault("state", "an update left out", of_argument("calls", torch.clone), place="self.calls"),
    Fault(
        "state",
        "an update made twice",
        of_argument("calls", lambda calls: calls.add_(1)),
        place="self.calls",
    ),
    Fault("state", "the cache zeroed", of_result(torch.zeros_like, 1)),
    Fault("structure", "another dtype", of_result(torch.Tensor.double)),
    Fault("structure", "another shape", of_result(lambda y: y[None])),
    Fault("structure", "one buffer for each output", around(_into_one_buffer), FORWARD),
    Fault("structure", "the output in the input", around(_into_the_input), FORWARD),
    Fault("structure", "the cache expanded", of_result(lambda c: c[:, :1].expand_as(c), 1)),
    Fault("later calls", "stale weights", stale("weight"), TRAINING, place=".up"),
    Fault("later calls", "a stale cache", stale("past"), place="past"),
    Fault("later calls", "wrong from the third call", around(_from_third_call)),
    Fault("randomness", "no dropout", of_op(F.dropout, lambda h, p: h), place="F.dropout"),
    Fault(
        "randomness",
        "another rate",
        of_op(F.dropout, lambda h, p: F.dropout(h, 2 * p)),
        place="F.dropout",
    ),
    Fault(
        "randomness",
        "not rescaled",
        of_op(F.dropout, lambda h, p: F.dropout(h, p) * (1 - p)),
        place="F.dropout",
    ),
    Fault(
        "randomness",
        "one mask for good",
        of_op(F.dropout, lambda h, p: _masked(h, p, h.shape, 0)),
        place="F.dropout",
    ),
    Fault(
        "randomness",
        "one mask for all rows",
        of_op(F.dropout, lambda h, p: _masked(h, p, h.shape[-1:], None)),
        place="F.dropout",
    ),
    Fault(
        "randomness",
        "another mask in backward",
        of_op(F.dropout, _two_masks),
        TRAINING,
        place="F.dropout",
    ),
]
