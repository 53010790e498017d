"""What the user calls a module or a tensor."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from compile_magic.compiler.dynamo.frames import original
from compile_magic.runtime.user_code import is_users
from compile_magic.state.reach import Variables, attributes
from compile_magic.step.definition import Step


def _variables(step: Step, objects: list[Any]) -> Iterator[tuple[str, Any]]:
    """Names for objects, the best first."""
    for call in filter(None, (*step.calls, step.only, *step.others)):
        yield call.name, call.callee
        if "." in call.name and hasattr(call.callee, "__self__"):
            yield call.name.rpartition(".")[0], call.callee.__self__
    for function in objects:
        if isinstance(function, types.FunctionType) and is_users(function.__code__.co_filename):
            cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
            for name, cell in cells:
                with contextlib.suppress(ValueError):  # a variable that is not yet assigned
                    yield name, cell.cell_contents
    scopes = [(v.scope, sorted(v.names)) for v in objects if isinstance(v, Variables)]
    for scope, names in (*scopes, (step.names, list(step.names))):
        yield from ((n, scope[n]) for n in names if n in scope and not n.startswith("_"))


def _inside(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, torch.nn.Module):
        yield from value.named_modules(prefix=name)
        yield from value.named_parameters(prefix=name)
        yield from value.named_buffers(prefix=name)
    elif isinstance(value, Mapping) and len(value) < 100:
        yield from ((f"{name}[{key!r}]", item) for key, item in value.items())
    elif isinstance(value, list | tuple) and len(value) < 100:
        yield from ((f"{name}[{index}]", item) for index, item in enumerate(value))
    elif not isinstance(value, type | torch.Tensor):
        yield from ((f"{name}.{key}", item) for key, item in (attributes(value) or {}).items())


def module_names(variables: Mapping[str, Any]) -> dict[int, str]:
    """By id, an expression for each module that a variable holds, or a list in a variable."""
    level = [(name, value) for name, value in variables.items() if not name.startswith("_")]
    level += [
        item for pair in level if type(pair[1]) in (list, tuple, dict) for item in _inside(*pair)
    ]
    modules = [(name, value) for name, value in level if isinstance(value, torch.nn.Module)]
    parts = [part for name, module in modules for part in module.named_modules(prefix=name)]
    # What holds a module comes first: only an assignment there changes what a loop over it calls.
    held = [(name, part) for name, part in parts if not name.isidentifier()]
    return {id(module): name for name, module in reversed([*held, *modules])}


def names_of(step: Step, objects: list[Any]) -> dict[int, str]:
    """By id, an expression for each module and tensor among ``objects`` that has one."""
    known = set(map(id, objects))
    names: dict[int, str] = {}
    level = [(name, original(value)) for name, value in _variables(step, objects)]
    for _ in range(3):
        deeper: list[tuple[str, Any]] = []
        for name, value in level:
            if id(value) in known and id(value) not in names:
                names[id(value)] = name
                if isinstance(value, torch.nn.Module):
                    for path, part in _inside(name, value):
                        names.setdefault(id(part), path)
                else:
                    deeper += _inside(name, value)
        level = deeper
    for value in objects:  # a module that no variable leads to
        if isinstance(value, torch.nn.Module) and id(value) not in names:
            names[id(value)] = name = type(value).__name__
            for path, part in _inside(name, value):
                names.setdefault(id(part), path)
    return names
