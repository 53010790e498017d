"""Export a function, write it as an AOTInductor package, and gather a compile's caches."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map, tree_map_only

_NOT_IN_A_PACKAGE = ("triton.cudagraphs", "cpp_wrapper")


def _as_module(
    function: Callable[..., Any], modules: Sequence[torch.nn.Module], names: Sequence[str]
) -> torch.nn.Module:
    """Wrap a function as a module with named inputs.

    Older torch cannot match dynamic shapes to ``**kwargs``.
    """

    def forward(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    vars(forward)["__signature__"] = inspect.Signature([inspect.Parameter(n, kind) for n in names])
    holder = torch.nn.Module()
    holder.parts = torch.nn.ModuleList(modules)
    vars(holder)["forward"] = forward
    return holder


def _varying(value: Any) -> Any:
    is_tensor = isinstance(value, torch.Tensor)
    return dict.fromkeys(range(value.dim()), torch.export.Dim.AUTO) if is_tensor else None


def _condition_on_sizes(program: torch.export.ExportedProgram) -> str:
    """A Python condition for all that the export assumed of sizes. A package checks none."""
    import sympy
    from torch.utils._sympy.printers import PythonPrinter

    names, nodes = program.graph_signature.user_inputs, program.graph.find_nodes(op="placeholder")
    values = (node.meta["val"] for node in nodes if node.name in names)
    sizes: list[Any] = [
        n for value in values if isinstance(value, torch.Tensor) for n in value.shape
    ]
    if not (symbolic := [n for n in sizes if type(n) is not int]):
        return f"n == {sizes}"
    shapes, places, facts = symbolic[0].node.shape_env, {}, []
    for index, size in enumerate(sizes):
        own, place = sympy.sympify(size), sympy.Symbol(f"n[{index}]", integer=True)
        if own.is_Symbol and own not in places:
            places[own], bounds = place, shapes.var_to_range[own]
            facts += [
                place >= bounds.lower,
                *([place <= bounds.upper] if bounds.upper < 2**62 else []),
            ]
        else:
            facts.append(sympy.Eq(place, own))
    facts += [shapes.replace(guard.expr) for guard in shapes.guards]
    known = (fact.xreplace(places) for fact in facts if fact is not sympy.true)
    texts = (PythonPrinter().doprint(fact) for fact in known)
    return " and ".join(f"({text})" if " or " in text else text for text in dict.fromkeys(texts))


def program_of(
    function: Callable[..., Any],
    modules: Sequence[torch.nn.Module],
    inputs: tuple[tuple[Any, ...], dict[str, Any]],
    *,
    dynamic: bool,
) -> tuple[torch.export.ExportedProgram, str]:
    """Export a function, whose weights ``modules`` hold.

    With it comes the condition under which it is right. That is on ``n``, the list of all the
    sizes of its tensors: first those given by position, and then by the order of their keywords.
    """
    given = inputs[0], dict(sorted(inputs[1].items()))
    inputs = tree_map_only(torch.Tensor, lambda tensor: tensor.contiguous().detach(), given)
    named = {f"input_{index}": value for index, value in enumerate(inputs[0])} | inputs[1]
    shapes = tree_map(_varying, named) if dynamic else None
    module = _as_module(function, modules, list(named))
    program = torch.export.export(module, *inputs, dynamic_shapes=shapes, strict=False)
    return program, _condition_on_sizes(program)


def write_package(
    program: torch.export.ExportedProgram, path: str, options: Mapping[str, Any]
) -> None:
    """Compile an exported program with AOTInductor."""
    from torch._inductor import aoti_compile_and_package

    configs = {name: value for name, value in options.items() if name not in _NOT_IN_A_PACKAGE}
    aoti_compile_and_package(program, package_path=path, inductor_configs=configs)


@contextlib.contextmanager
def own_caches() -> Iterator[None]:
    """In the block, ``save_cache_artifacts`` gives only what the block compiled."""
    from torch.compiler._cache import CacheArtifactManager

    with CacheArtifactManager.with_fresh_cache():
        yield


def depends_on_data(error: BaseException) -> bool:
    """Whether an export failed because Python needs a tensor's value."""
    return type(error).__name__ in ("GuardOnDataDependentSymNode", "DataDependentOutputException")
