"""Be told of each compiled graph's first call, before it is made."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

from compile_magic.compiler.dynamo.frames import never_compile

Before = Callable[[Callable[[], object]], None]
"""A callback that is given the call which is about to be made."""


@contextlib.contextmanager
def of_inductors_graphs(before: Before) -> Iterator[None]:
    """For a block, call ``before`` ahead of each Inductor graph's first call, backward too."""
    from torch._inductor.output_code import CompiledFxGraph

    usual, called = CompiledFxGraph.__call__, set[int]()

    def call(compiled: Any, inputs: Any) -> Any:
        if id(compiled) not in called:
            called.add(id(compiled))
            before(functools.partial(usual, compiled, inputs))
        return usual(compiled, inputs)

    never_compile(call)
    with patch.object(CompiledFxGraph, "__call__", call):
        yield


@contextlib.contextmanager
def of_any_backends_graphs(before: Before) -> Iterator[None]:
    """Call ``before`` ahead of the first call of each forward graph compiled in the block."""
    from torch._dynamo.output_graph import OutputGraph

    usual, waiting = OutputGraph.install_global_unsafe, list[tuple[dict[str, Any], str, Any]]()

    def install(output: Any, name: str, value: Any, *args: Any, **kwargs: Any) -> Any:
        def first(*inputs: Any) -> Any:
            scope[name] = value
            before(functools.partial(value, *inputs))
            return value(*inputs)

        never_compile(first)
        result, scope = usual(output, name, value, *args, **kwargs), output.global_scope
        if name.startswith("__compiled_fn"):
            waiting.append((scope, name, value))
            scope[name] = first
        return result

    try:
        with patch.object(OutputGraph, "install_global_unsafe", install):
            yield
    finally:
        for scope, name, value in waiting:
            scope.update({name: value} if name in scope else {})
