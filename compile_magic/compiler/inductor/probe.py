"""Watch compiled code run: which graphs, and which launches in which order.

A probe pass is separate from the timing. It runs a copy of each wrapper's Python with a mark
around every launch; the kernels are the very objects that the timed calls use.
"""

from __future__ import annotations

import ast
import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch

from compile_magic.compiler import tensors
from compile_magic.compiler.captured import Capture, Graph, Wrapper
from compile_magic.compiler.dynamo.frames import never_compile
from compile_magic.compiler.inductor.wrapper import Launch, launch_call, parse
from compile_magic.compiler.observed import Argument, Launched
from compile_magic.compiler.profiler import Marks, as_launch

EDITED = "-edited"
"""Ends the key of a wrapper that runs an edited kernel, and is a global of its module."""


def _ending_of(compiled: Any) -> str:
    call = compiled.current_callable
    scope = getattr(getattr(call, "__func__", call), "__globals__", {})
    return EDITED if EDITED in scope else ""


def loaded_globals(key: str) -> dict[str, Any] | None:
    """The globals of the latest module that torch loaded from a wrapper file."""
    from torch._inductor.codecache import PyCodeCache

    found = (vars(m) for m in reversed(PyCodeCache.modules) if getattr(m, "key", None) == key)
    return next(found, None)


def described(value: Any) -> Any:
    """A launch's argument, with each tensor as an ``Argument``."""
    if isinstance(value, torch.Tensor):
        strides = value.stride() if value.layout == torch.strided else ()
        dtype = str(value.dtype).removeprefix("torch.")
        return Argument(tuple(value.shape), tuple(strides), dtype, str(value.device))
    if isinstance(value, list | tuple):
        return tuple(described(item) for item in value)
    plain = isinstance(value, int | float | str | torch.dtype | torch.device | None)
    return value if plain else None


def _as_run(launch: Launch, owner: Any) -> Launch:
    """Of several kernels for one launch, the one that was picked."""
    if not launch.choices:
        return launch
    return replace(launch, name=launch.choices[owner.picked_kernel or 0])


class _MarkLaunches(ast.NodeTransformer):
    """``f(a)`` on a launch's line becomes ``__launch__(line, f, a)``."""

    def __init__(self, lines: set[int]) -> None:
        self._lines = lines

    def generic_visit(self, node: ast.AST) -> ast.AST:
        if (
            isinstance(node, ast.stmt)
            and node.lineno in self._lines
            and (call := launch_call(node))
        ):
            call.args = [ast.Constant(node.lineno), call.func, *call.args]
            call.func = ast.Name("__launch__", ast.Load())
            return node
        return super().generic_visit(node)


class Probe:
    """Counts the graphs that run inside ``counting``, and the launches inside ``marking``."""

    def __init__(self, capture: Capture) -> None:
        self._graphs, self._scopes = capture.graphs, capture.scopes or {}
        self._current: Graph | None = None
        self._calls: dict[tuple[int, int], Callable[[Any], Any]] = {}
        self._marks: Marks | None = None
        self._seen: dict[int, Callable[[Any], Any]] = {}
        self.graphs_run: list[Graph] = []
        self.launched: list[Launched] = []
        self.kernels: dict[tuple[str, str], Any] = {}
        """The loaded kernel objects, by wrapper path and name."""
        self.copied_bytes = 0
        """The size of the inputs that a CUDA graph would have to copy into its own buffers."""

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        self.graphs_run = []
        with contextlib.ExitStack() as stack:
            for graph in self._graphs:
                name = graph.function_name or ""
                if name in (scope := self._scopes.get(name, {})):
                    stack.callback(scope.__setitem__, name, scope[name])
                    scope[name] = self._counted(graph, scope[name])
            yield

    def _counted(self, graph: Graph, compiled: Callable[..., Any]) -> Callable[..., Any]:
        def counted(*args: Any, **kwargs: Any) -> Any:
            self.graphs_run.append(graph)
            self._current = graph
            return compiled(*args, **kwargs)

        never_compile(counted)
        return counted

    @contextlib.contextmanager
    def marking(self, marks: Marks) -> Iterator[None]:
        """For a block, record and time each launch. They run one by one, not in CUDA graphs."""
        from torch._inductor.output_code import CompiledFxGraph

        usual = CompiledFxGraph.__call__

        def call(compiled: Any, inputs: Any) -> Any:
            found = self._find(compiled.cache_key)
            if found is None:
                return usual(compiled, inputs)
            graph, wrapper = found
            if parse(wrapper.code).is_native:
                self.launched += [Launched(*found, x) for x in parse(wrapper.code).launches]
                return usual(compiled, inputs)
            static = set(compiled.fx_kwargs.get("static_input_idxs") or ())
            moving = [value for index, value in enumerate(inputs) if index not in static]
            if not wrapper.is_backward:
                self.copied_bytes += sum(map(tensors.distinct_bytes, tensors.leaves(moving)))
            del moving
            key = id(compiled), id(graph)
            if key not in self._calls:
                self._calls[key] = self._marked_call(compiled, graph, wrapper)
            self._seen[id(compiled)] = self._calls[key]
            return self._calls[key](inputs)

        self._marks, self.launched, self.copied_bytes = marks, [], 0
        with self.counting(), patch.object(CompiledFxGraph, "__call__", call):
            yield

    @contextlib.contextmanager
    def naming(self) -> Iterator[None]:
        """Show the profiler the launches that ``marking`` saw. It is blind to C++ kernels."""
        from torch._inductor.output_code import CompiledFxGraph

        usual = CompiledFxGraph.__call__

        def call(compiled: Any, inputs: Any) -> Any:
            marked = self._seen.get(id(compiled))
            return usual(compiled, inputs) if marked is None else marked(inputs)

        self._marks = None
        with patch.object(CompiledFxGraph, "__call__", call):
            yield

    def _find(self, key: str) -> tuple[Graph, Wrapper] | None:
        """The graph and wrapper for a key. Equal graphs share one, so the latest to run wins."""
        for graph in (self._current, *reversed(self.graphs_run), *self._graphs):
            for wrapper in graph.wrappers if graph else ():
                if graph and wrapper.key == key:
                    return graph, wrapper
        return None

    def _marked_call(self, compiled: Any, graph: Graph, wrapper: Wrapper) -> Callable[[Any], Any]:
        from torch._inductor.utils import align_inputs_from_check_idxs

        parsed = parse(wrapper.code)
        launches = {launch.line: launch for launch in parsed.launches}

        def launch(line: int, function: Any, /, *args: Any, **kwargs: Any) -> Any:
            if self._marks is None:
                with as_launch(launches[line].name):
                    return function(*args, **kwargs)
            arguments = described(args), described(tuple(kwargs.items()))
            self._marks.begin()
            try:
                return function(*args, **kwargs)
            finally:
                span = self._marks.end()
                ran = _as_run(launches[line], scope.get(launches[line].callee.removesuffix(".run")))
                self.launched.append(Launched(graph, wrapper, ran, *arguments, span))

        runner = getattr(compiled, "compiled_fn_runner", None)
        loaded = runner.call.__globals__ if runner else loaded_globals(wrapper.key)
        scope = {**(loaded or {}), "__launch__": launch}
        self.kernels.update({(wrapper.path, name): scope.get(name) for name in parsed.definitions})
        define_marked(wrapper, scope)
        return align_inputs_from_check_idxs(
            scope["call"], compiled.inputs_to_check, compiled.mutated_input_idxs
        )


def define_marked(wrapper: Wrapper, scope: dict[str, Any]) -> None:
    """Define a wrapper's functions in ``scope``, with each launch going through ``__launch__``."""
    tree = ast.parse(wrapper.code)
    tree.body = [statement for statement in tree.body if _is_launching_code(statement)]
    lines = {launch.line for launch in parse(wrapper.code).launches}
    tree = ast.fix_missing_locations(_MarkLaunches(lines).visit(tree))
    exec(compile(tree, wrapper.path, "exec"), scope)


@contextlib.contextmanager
def wrappers_called(keys: list[str]) -> Iterator[None]:
    """Collect the key of each wrapper that runs in the block, whoever compiled it."""
    from torch._inductor.output_code import CompiledFxGraph

    usual = CompiledFxGraph.__call__

    def call(compiled: Any, inputs: Any) -> Any:
        key = compiled.cache_key + _ending_of(compiled)
        if key not in keys:
            keys.append(key)
        return usual(compiled, inputs)

    never_compile(call)
    with patch.object(CompiledFxGraph, "__call__", call):
        yield


def _is_launching_code(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Assign):
        return ast.unparse(statement.targets[0]) in ("runner", "call")
    if isinstance(statement, ast.FunctionDef):
        return not statement.decorator_list
    return isinstance(statement, ast.ClassDef)


@contextlib.contextmanager
def cuda_graph_skips(reasons: list[str]) -> Iterator[None]:
    """Collect the reasons that Inductor logs when it does without CUDA graphs."""

    class Collector(logging.Handler):
        def handle(self, record: logging.LogRecord) -> bool:
            if "skipping cudagraphs" in (message := record.getMessage()):
                reasons.append(message.strip().partition("\n")[0])
            return True

    logger, collector = logging.getLogger("torch._inductor"), Collector()
    logger.addHandler(collector)
    try:
        yield
    finally:
        logger.removeHandler(collector)
