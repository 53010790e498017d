"""The step of a cell that never calls its model, and of ``--module`` with ``--inputs``."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from compile_magic.compiler.dynamo.frames import original
from compile_magic.errors import StepError
from compile_magic.integrations.losses import is_auxiliary
from compile_magic.runtime.asked import Asked
from compile_magic.state.nested import holds_tensor
from compile_magic.step.definition import Call, Step, call_step, split_inputs

EXAMPLE = """\
model = torch.nn.Linear(64, 64)
x = torch.randn(32, 64)
with torch.no_grad():
    model(x)"""


def models_in(variables: Mapping[str, Any]) -> list[Call]:
    """The modules among some variables, but for losses and parts of another."""
    modules = {
        id(original(value)): Call(name, value)
        for name, value in reversed(list(variables.items()))
        if isinstance(value, torch.nn.Module) and not is_auxiliary(value) and name[0] != "_"
    }
    parts = {
        id(part) for call in modules.values() for part in list(original(call.callee).modules())[1:]
    }
    return [call for key, call in reversed(modules.items()) if key not in parts]


def _required(model: Any) -> list[str]:
    try:
        parameters = inspect.signature(getattr(original(model), "forward", model)).parameters
    except (TypeError, ValueError):
        return []
    named = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    return [n for n, p in parameters.items() if p.default is p.empty and p.kind in named]


def step_with(model: Call, text: str, inputs: Any, **details: Any) -> Step:
    """The step that calls ``model`` on ``inputs``, which the user wrote as ``text``."""
    args, kwargs = split_inputs(inputs)
    if isinstance(inputs, tuple):
        plain = text.startswith("(") and text.endswith(")")
        text = text[1:-1].rstrip(", ") if plain else text if "," in text else f"*{text}"
    elif kwargs:
        text = f"**{text}"
    return call_step(
        model.name, model.callee, args, kwargs, code=f"{model.name}({text})", **details
    )


def only_reading(models: list[Call], variables: Mapping[str, Any], **details: Any) -> Step:
    """The step ``model(x)``, if that is the one way to read what the cell defines."""
    inputs = [
        name
        for name, value in variables.items()
        if not isinstance(value, torch.nn.Parameter) and holds_tensor(value)
    ]
    if not models:
        raise StepError(
            f"The {Asked.subject()} calls no model and does no tensor work, so there is nothing "
            f"to time. A {Asked.subject()} that works:\n\n{Asked.example(EXAMPLE)}"
        )
    required = _required(models[0].callee)
    if len(models) == 1 and len(required) > 1 and set(required) <= set(inputs):
        values = tuple(variables[name] for name in required)
        return step_with(models[0], ", ".join(required), values, **details)
    if len(models) == 1 and len(inputs) == 1:
        return step_with(models[0], inputs[0], variables[inputs[0]], **details)
    raise ambiguous(models, inputs)


def ambiguous(models: list[Call], inputs: list[str]) -> StepError:
    names = [model.name for model in models]
    model, first = names[0] if names else "model", inputs[0] if inputs else "x"
    return StepError(
        f"The {Asked.subject()} does not say what to call. Modules: {', '.join(names) or 'none'}. "
        f"Inputs: {', '.join(inputs) or 'none'}. End it with a call such as {model}({first}), "
        f"or name them:\n\n{Asked.example(flags=['--module', model, '--inputs', first])}"
    )
