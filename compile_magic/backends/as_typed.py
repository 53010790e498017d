"""The step as the user typed it, with the compiled code that they put in it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch

from compile_magic.backends.eager import Eager
from compile_magic.compiler import capture
from compile_magic.compiler.captured import Capture
from compile_magic.compiler.dynamo import isolation
from compile_magic.compiler.dynamo.frames import original
from compile_magic.integrations import transformers
from compile_magic.step.own_compiled_code import OwnCompiledCode
from compile_magic.step.prepare import PreparedStep

Stance = Literal["default", "fail_on_recompile"]


class AsTyped(Eager):
    """It runs the user's own compiled code, and refuses to recompile that.

    Where it would have to, as under ``--train``, ``isolate`` compiles the same in a sandbox. So
    it does for CUDA graphs, whose replays would overwrite the outputs that the user holds.
    """

    def __init__(self, prepared: PreparedStep, own: OwnCompiledCode) -> None:
        super().__init__(prepared)
        self._own, self._capture = own, Capture(scopes={})
        self._sandbox: isolation.Sandbox | None = None
        self.stance: Stance = "fail_on_recompile"
        if isolation.has_cuda_graphs():
            self.isolate()

    @property
    def is_isolated(self) -> bool:
        return self._sandbox is not None

    def isolate(self) -> None:
        self._sandbox, self.stance = isolation.Sandbox(self._capture.unavailable), "default"

    @property
    def compiles(self) -> int:
        return self._capture.compiles if self._sandbox else 0

    def _callees(self) -> list[Callable[..., Any]]:
        return [call.callee for call in self.prepared.step.calls]

    def _stand_in(self, index: int) -> Callable[..., Any]:
        target = self.targets[index]
        if target.call is not None:
            return self._callees()[target.call]
        module: Callable[..., Any] = target.callee
        if target.eager_prefill and (compiled := transformers.own_compile(module)):
            return transformers.decoding_with(compiled, target.eager)
        return next((w for w in self._own.wrappers if original(w) is module), module)

    @contextlib.contextmanager
    def _context(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(capture.into(self._capture))
            stack.enter_context(torch.compiler.set_stance(self.stance))
            if self._sandbox is not None:
                stack.enter_context(self._sandbox.active())
            for part in self._own.parts:
                stack.enter_context(
                    self.prepared.guard.holding(part.table, part.name, part.compiled)
                )
            yield

    def close(self) -> None:
        if self._sandbox is not None:
            self._sandbox.close()
            isolation.drop_graphs(self._capture)
