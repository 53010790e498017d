"""Keep a loss in one graph although it calls ``requires_grad_()``, as a gradient penalty does.

Compiled code never fills the ``grad`` of a leaf that it has made itself, so Dynamo breaks the graph
if any result depends on one. But nobody can ask for that gradient unless the leaf is a result too.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Sequence
from typing import Any

import torch

_DYNAMOS_CHECK = "_check_requires_grad_intermediate_outputs"


def _differentiable(nodes: Sequence[Any]) -> list[torch.Tensor]:
    values = (node.meta.get("example_value") for node in nodes)
    return [value for value in values if isinstance(value, torch.Tensor) and value.requires_grad]


def _keeps_leaves_inside(results: Sequence[Any], graph: torch.fx.Graph) -> bool:
    """With no input that needs a gradient, the results would need none, where eager's do."""
    given = _differentiable([result.as_proxy().node for result in results if result.is_tensor()])
    gives_a_leaf = any((own if own._base is None else own._base).is_leaf for own in given)
    return bool(_differentiable(graph.find_nodes(op="placeholder"))) and not gives_a_leaf


def _check_results(results: Sequence[Any], translator: Any) -> None:
    traced = translator.output
    with contextlib.suppress(AttributeError):
        if _keeps_leaves_inside(results, traced.graph):
            return
    getattr(type(traced), _DYNAMOS_CHECK)(traced, results, translator)


def _replace_check(context: Any) -> None:
    with contextlib.suppress(AttributeError):  # then torch breaks the graph, as 2.11 always does
        traced = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output
        if list(inspect.signature(getattr(traced, _DYNAMOS_CHECK)).parameters) == ["rv", "tx"]:
            setattr(traced, _DYNAMOS_CHECK, _check_results)


def allow_inner_leaves() -> None:
    """Call it in code that is compiled. It holds for that one graph."""
    from torch._dynamo.comptime import comptime

    comptime(_replace_check)
