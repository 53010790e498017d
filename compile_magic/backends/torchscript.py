"""``--backend jit``: TorchScript itself, with no Dynamo, as a baseline for those who leave it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from compile_magic.backends.config import Config
from compile_magic.backends.eager import Eager
from compile_magic.backends.recipe import CompileCall, Recipe
from compile_magic.compiler.captured import Capture, Graph
from compile_magic.errors import SettingsError, first_line
from compile_magic.step.prepare import PreparedStep
from compile_magic.step.targets import Target

_JIT: Any = getattr(torch, "jit", None)
"""From torch 2.16 on, it can neither script nor trace."""
_OPTIMISING_CALLS = 3  # its executor profiles a call, and then optimises


class TorchScript(Eager):
    """Each target goes through ``torch.jit.script``, or if that fails ``torch.jit.trace``."""

    def __init__(self, prepared: PreparedStep, config: Config) -> None:
        super().__init__(prepared)
        self.config, self.capture = config, Capture()
        self._graphs: list[Graph] = []
        self._calls = {
            target.name: CompileCall(
                target=target.name,
                in_place=target.call is None,
                compiler="torch.jit.script",
                definition=target.definition,
                usage=target.usage,
            )
            for target in self.targets
        }

    @staticmethod
    def adapted(config: Config) -> Config:
        """The configuration, without what TorchScript has no use for."""
        if not hasattr(_JIT, "script"):
            raise SettingsError("This torch no longer has TorchScript. Leave jit out of --backend.")
        return replace(config, dynamic=None)

    def build(self) -> None:
        self.functions = [self._on_first_call(*pair) for pair in enumerate(self.targets)]

    @property
    def compiles(self) -> int:
        return self.capture.compiles

    def _on_first_call(self, index: int, target: Target) -> Callable[..., Any]:
        if target.call is None:
            raise ValueError(
                f"TorchScript cannot replace the forward of {target.name} in place. Time a "
                f"direct call instead, such as {target.name}(x), with --train for training."
            )
        made: list[Callable[..., Any]] = []
        calls = 0

        def warming(*args: Any, **kwargs: Any) -> Any:
            nonlocal calls
            if not made:
                made.append(self._converted(target, args, kwargs))
                self.functions[index] = made[0]  # timed calls do not pass through here
            if (calls := calls + 1) <= _OPTIMISING_CALLS:
                self.capture.compiles += 1
            return made[0](*args, **kwargs)

        return warming

    def _converted(self, target: Target, args: Any, kwargs: Mapping[str, Any]) -> Any:
        try:
            converted = _JIT.script(target.callee)
        except Exception as error:
            converted = self._traced(target, args, kwargs)
            call = self._calls[target.name]
            self._calls[target.name] = replace(call, traced_after=first_line(error))
        if not isinstance(converted, _JIT.ScriptModule | _JIT.ScriptFunction):
            raise ValueError("TorchScript left the code as it was. Unset PYTORCH_JIT=0.")
        self._graphs.append(Graph(("jit", target.name), str(converted.code), finished=True))
        return converted

    def _traced(self, target: Target, args: Any, kwargs: Mapping[str, Any]) -> Any:
        if args and kwargs:
            raise ValueError("torch.jit.trace takes inputs by position or by keyword, not both.")
        names = self.prepared.names
        if kwargs:
            example: dict[str, Any] = {"example_kwarg_inputs": dict(kwargs)}
            pairs = (f'"{key}": {names.get(id(value), key)}' for key, value in kwargs.items())
            text = f"example_kwarg_inputs={{{', '.join(pairs)}}}"
        else:
            example = {"example_inputs": args}
            text = f"({' '.join(names.get(id(value), 'example_input') + ',' for value in args)})"
        self._calls[target.name] = replace(
            self._calls[target.name],
            compiler="torch.jit.trace",
            arguments=(text, "strict=False", "check_trace=False"),
        )
        return _JIT.trace(target.callee, **example, strict=False, check_trace=False)

    def graphs_run(self, run: Callable[[], object]) -> list[Graph]:
        run()
        return list(self._graphs)

    def pooled_bytes(self) -> int:
        return 0

    def recipe(self) -> Recipe:
        return Recipe(calls=tuple(self._calls.values()))

    def afresh(self, options: Mapping[str, Any]) -> TorchScript:
        return self.lasting()

    def lasting(self) -> TorchScript:
        return TorchScript(self.prepared, self.config)

    def close(self) -> None:
        self.functions = [None] * len(self.targets)
