"""Read the graph that Dynamo is about to hand to the backend.

Dynamo traces on every compile, cache hit or not, so its lines and modules are always current.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Sequence
from typing import Any

import torch

from compile_magic.compiler.captured import Position, SourceOp, scalars
from compile_magic.compiler.dynamo.frames import is_compiled_entry
from compile_magic.compiler.positions import is_plumbing, position_in
from compile_magic.fast.repeats import RUNS_AS


def caller_position() -> Position | None:
    """The line that called the compiled code. It stands for what is inside ``nn.Sequential``."""
    frame = inspect.currentframe()
    while frame is not None and not is_compiled_entry(frame.f_code):
        frame = frame.f_back
    while frame is not None and is_plumbing(frame.f_code.co_filename):
        frame = frame.f_back
    return frame and (frame.f_code.co_filename, frame.f_lineno)


def _compiling_frame() -> dict[str, Any]:
    """The variables of the function that logged the graph."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "compile_and_call_fx_graph":
        frame = frame.f_back
    if frame is None:
        raise LookupError("OutputGraph.compile_and_call_fx_graph is not on the stack")
    return dict(frame.f_locals)


def installed_as() -> tuple[str, dict[str, Any]]:
    """The global name under which the compiled graph will be called, and those globals."""
    variables = _compiling_frame()
    graph = variables["gm"]
    name = graph.meta.get("backend_id") or graph._backend_id  # the second on torch 2.8
    return name, variables["self"].global_scope


def settings() -> dict[str, Any]:
    """The backend's name, Inductor's options and the device, of a compile that is not ours."""
    variables = _compiling_frame()
    backend = variables["self"].compiler_fn
    while inner := getattr(backend, "_torchdynamo_orig_backend", None):
        backend = inner
    backend = getattr(getattr(backend, "compiler_fn", None), "compiler", backend)  # past ``fast``
    name = getattr(backend, "compiler_name", None) or getattr(backend, "__name__", "unknown")
    values = (node.meta.get("example_value") for node in variables["gm"].graph.nodes)
    devices = {str(value.device) for value in values if isinstance(value, torch.Tensor)}
    return {
        "backend": str(name),
        "options": scalars(getattr(backend, "config", None) or {}),
        "device": min(devices - {"cpu"}, default="cpu"),
        "function": variables["self"].co_fields["co_name"],
    }


def op_name(node: torch.fx.Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "op")


def innermost_module(node: torch.fx.Node) -> tuple[str, str] | None:
    """The key and the source, such as ``L['self'].layer1[0]``, of the module that ran a node."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    if not stack:
        return None
    key, (source, _) = next(reversed(stack.items()))
    return key, source


def module_path(source: str) -> str:
    path = re.sub(r"\._modules\['(.+?)'\]", r".\1", source)
    return re.sub(r"^[LG]\['(.+?)'\]", r"\1", path).replace("function.__self__", "self")


def _module_id(key: str, source: str, scopes: dict[str, Any]) -> int | None:
    if (number := key.partition("@")[0]).isdigit():
        return int(number)
    try:  # the source is Dynamo's own expression for the module, as its guards evaluate it
        return id(eval(source, dict(scopes)))
    except Exception:
        return None


def repeats_among(ops: Sequence[SourceOp]) -> dict[int, list[int]]:
    """As in ``Graph.repeats``. Call it while the backend is at work."""
    indexes = {op.name: index for index, op in enumerate(ops) if op.subgraph is None}
    repeats: dict[int, list[int]] = {}
    for node in _compiling_frame()["gm"].graph.nodes:
        if (first := indexes.get(node.meta.get(RUNS_AS))) is not None:
            repeats.setdefault(first, [first]).append(indexes[node.name])
    return repeats


def source_ops() -> list[SourceOp]:
    """Each op of the graph, with its line and module."""
    variables = _compiling_frame()
    output = variables["self"]
    scopes = {"L": output.local_scope, "G": output.global_scope}
    given = output.local_scope  # ``fast`` calls its target from a frame of its own
    owner = given.get("self", getattr(given.get("function"), "__self__", None))
    ops, caller = [], caller_position()
    graphs = [
        (name, gm)
        for name, gm in variables["gm"].named_modules()
        if isinstance(gm, torch.fx.GraphModule)
    ]
    for subgraph, node in ((name, node) for name, gm in graphs for node in gm.graph.nodes):
        if not node.op.startswith("call_"):
            continue
        module_id, path = (id(owner) if isinstance(owner, torch.nn.Module) else None), None
        if module := innermost_module(node):
            module_id, path = _module_id(*module, scopes), module_path(module[1])
        position = position_in(node.meta.get("stack_trace") or "") or caller
        ops.append(SourceOp(node.name, op_name(node), position, module_id, path, subgraph or None))
    return ops
