"""``--backend jit``: TorchScript itself, with no Dynamo, as a baseline for those who leave it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from compile_magic.backends.code import Code
from compile_magic.backends.config import Config
from compile_magic.backends.eager import Eager
from compile_magic.backends.writing import Writer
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
        self._writer = Writer(prepared, config)
        self._traced_after: str | None = None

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
        """A scripted module cannot be pickled, so it takes a name of its own."""
        writer, variables = self._writer, self._writer.variables
        name, jit = (
            writer.under_new_name(target, target.name).text,
            f"{variables.module(torch)}.jit",
        )
        try:
            converted = eval(call := f"{jit}.script({name})", dict(variables.scope))
        except Exception as error:
            self._traced_after = first_line(error)
            arguments = f"{self._examples(args, kwargs)}, strict=False, check_trace=False"
            converted = eval(call := f"{jit}.trace({name}, {arguments})", dict(variables.scope))
        writer.add(f"{name} = {call}")
        if not isinstance(converted, _JIT.ScriptModule | _JIT.ScriptFunction):
            raise ValueError("TorchScript left the code as it was. Unset PYTORCH_JIT=0.")
        self._graphs.append(Graph(("jit", target.name), str(converted.code), finished=True))
        return converted

    def _examples(self, args: Any, kwargs: Mapping[str, Any]) -> str:
        if args and kwargs:
            raise ValueError("torch.jit.trace takes inputs by position or by keyword, not both.")
        name = self._writer.variables.name
        if kwargs:
            pairs = (f'"{key}": {name(value, key)}' for key, value in kwargs.items())
            return f"example_kwarg_inputs={{{', '.join(pairs)}}}"
        return f"({' '.join(name(value, 'example_input') + ',' for value in args)})"

    @property
    def installed(self) -> list[Any]:
        return self.functions

    def graphs_run(self, run: Callable[[], object]) -> list[Graph]:
        run()
        return list(self._graphs)

    def pooled_bytes(self) -> int:
        return 0

    @property
    def code(self) -> Code:
        return replace(self._writer.code(), traced_after=self._traced_after)

    def afresh(self, options: Mapping[str, Any]) -> TorchScript:
        return self.for_keeping()

    def for_keeping(self) -> TorchScript:
        return TorchScript(self.prepared, self.config)

    def close(self) -> None:
        self.functions = [None] * len(self.targets)
