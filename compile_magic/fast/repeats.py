"""Cut a graph at a model's like blocks, and compile one block for them all.

Dynamo still traces the model whole, so its guards and dynamic sizes are those of a whole compile.
The backend, which takes most of the time, gets one block and what comes before and after them.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from compile_magic.fast.installing import Function
from compile_magic.fast.tensors import memory_id

RUNS_AS = "runs_as"
"""A key of a node's ``meta``: the name of the earlier node whose kernels compute it."""
_LEAST_SPARED = 0.1
"""The share of a graph's ops that the repeats of a kind of block must be."""


def _modules_around(node: Node) -> list[tuple[str, Any]]:
    """From the outermost in: the key of each module's call, and its kind.

    Modules are of one kind if they have the same class and the same caller.
    """
    stack = node.meta.get("nn_module_stack") or {}
    pairs = zip(stack.items(), [None, *stack], strict=False)
    return [(key, (caller, kind)) for (key, (_, kind)), caller in pairs]


def _piece_numbers(graph: GraphModule) -> dict[Node, int]:
    """A piece is one call of a block, or the ops between two."""
    nodes = [node for node in graph.graph.nodes if node.op.startswith("call_")]
    sizes: dict[Any, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for key, kind in itertools.chain.from_iterable(map(_modules_around, nodes)):
        sizes[kind][key] += 1
    least = _LEAST_SPARED * len(nodes)
    repeated = {kind for kind, own in sizes.items() if own.total() - max(own.values()) >= least}

    def block_of(node: Node) -> str | None:
        return next((key for key, kind in _modules_around(node) if kind in repeated), None)

    runs = itertools.groupby(nodes, block_of)
    return {node: number for number, (_, run) in enumerate(runs) for node in run}


def _can_be_cut(graph: GraphModule) -> bool:
    """Whether it tracks no gradient, and each dynamic size is an argument that a piece can take."""
    from torch.fx.experimental.symbolic_shapes import free_symbols

    values = [node.meta.get("example_value") for node in graph.graph.nodes]
    if any(getattr(value, "grad_fn", None) for value in values):
        return False
    sized = [value for value in values if isinstance(value, torch.Tensor | torch.SymInt)]
    given = {own.node.expr for own in _examples_for(graph) if isinstance(own, torch.SymInt)}
    return given.issuperset(free_symbols(sized))


def _examples_for(piece: GraphModule) -> list[Any]:
    return [node.meta.get("example_value") for node in piece.graph.find_nodes(op="placeholder")]


def _stands_alone(piece: GraphModule) -> bool:
    """Whether it takes only sizes, and tensors that share no memory."""
    tensors = [value for value in _examples_for(piece) if not isinstance(value, torch.SymInt)]
    if not all(torch.is_tensor(own) and own.layout == torch.strided for own in tensors):
        return False
    return len(set(map(memory_id, tensors))) == len(tensors)


def _ops_of(piece: GraphModule) -> list[Any]:
    """Without the names of its values."""
    places = {node: f"%{place}" for place, node in enumerate(piece.graph.nodes)}
    return [
        (node.op, node.target, repr(torch.fx.map_arg((node.args, node.kwargs), places.__getitem__)))
        for node in places
        if node.op != "placeholder"
    ]


def _form_of(value: Any) -> Any:
    """Comparing two forms makes the compiled code guard that their dynamic sizes stay equal."""
    if not torch.is_tensor(value):
        return value
    names, context = getattr(value, "__tensor_flatten__", lambda: ((), None))()
    kind = type(value), value.dtype, value.device, repr(context)
    parts = [_form_of(getattr(value, name)) for name in names]
    return kind, tuple(value.shape), value.stride(), value.storage_offset(), parts


def _first_of_each(pieces: Sequence[GraphModule]) -> list[GraphModule]:
    """For each piece, the first that does the same ops on inputs of the same form."""
    forms = [(_ops_of(piece), list(map(_form_of, _examples_for(piece)))) for piece in pieces]
    return [pieces[forms.index(form)] for form in forms]


def _note_repeats(graph: GraphModule, pieces: Sequence[Any], firsts: Sequence[Any]) -> None:
    nodes = {node.name: node for node in graph.graph.nodes}
    for piece, first in zip(pieces, firsts, strict=True):
        for own, same in zip(piece.graph.nodes, first.graph.nodes, strict=True):
            if own is not same and own.op.startswith("call_") and own.name in nodes:
                nodes[own.name].meta[RUNS_AS] = same.name


def _compiled(compiler: Callable[..., Function], piece: GraphModule) -> Function:
    mode: Any = torch._guards.TracingContext.get().fake_mode  # the backend has one of its own
    given = [mode.from_tensor(own) if torch.is_tensor(own) else own for own in _examples_for(piece)]
    (output,) = piece.graph.find_nodes(op="output")
    if not isinstance(output.args[0], Node):
        return compiler(piece, given)
    output.args = (output.args,)  # a backend needs a tuple
    piece.recompile()
    compiled = compiler(piece, given)
    return lambda *args: compiled(*args)[0]


def with_shared_blocks(
    compiler: Callable[..., Function], graph: GraphModule, inputs: Sequence[Any]
) -> Function:
    """A graph that tracks gradients, is to be frozen or has no like blocks is compiled whole."""
    from torch.fx.passes.split_module import split_module

    freezes = getattr(compiler, "config", {}).get("freezing", torch._inductor.config.freezing)
    if freezes or not _can_be_cut(graph):
        return compiler(graph, inputs)
    numbers = _piece_numbers(graph)
    whole = split_module(
        graph, graph, numbers.__getitem__, keep_original_order=True, keep_original_node_name=True
    )
    names = [node.target for node in whole.graph.find_nodes(op="call_module")]
    pieces = [getattr(whole, name) for name in names]
    firsts = _first_of_each(pieces) if all(map(_stands_alone, pieces)) else pieces
    if len(set(firsts)) == len(pieces):
        return compiler(graph, inputs)
    _note_repeats(graph, pieces, firsts)
    compiled = {piece: _compiled(compiler, piece) for piece in dict.fromkeys(firsts)}
    for name, first in zip(names, firsts, strict=True):
        delattr(whole, name)
        vars(whole)[name] = compiled[first]
    return whole.forward
