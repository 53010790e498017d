"""A variant whose code calls ``torch.compile``, kept apart from the user's own compiles."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from compile_magic.backends.coded import Coded
from compile_magic.backends.config import Config
from compile_magic.compiler import capture
from compile_magic.compiler.captured import Capture, Graph
from compile_magic.compiler.dynamo import isolation
from compile_magic.compiler.inductor.edits import KernelSwap
from compile_magic.compiler.inductor.options import option_patch
from compile_magic.compiler.inductor.probe import Probe, cuda_graph_skips
from compile_magic.compiler.inductor.recovery import surviving_interrupts
from compile_magic.runtime import devices
from compile_magic.step.prepare import PreparedStep


class TorchCompile(Coded):
    def __init__(
        self,
        prepared: PreparedStep,
        config: Config,
        *,
        isolated: bool = True,
        patched_options: Mapping[str, Any] | None = None,
    ) -> None:
        captured = Capture(scopes={} if isolated else None)
        self._swap = KernelSwap(config.edits, captured, is_kept=not isolated)
        if config.edits and not isolated:
            backend = self._swap.backend(config.all_options, config.dynamic)
            config = replace(config, backend=backend, mode=None, options={})
        super().__init__(prepared, config)
        self.capture, self._isolated = captured, isolated
        self._patched_options = patched_options
        self._sandbox: isolation.Sandbox | None = None

    @staticmethod
    def adapted(config: Config) -> Config:
        return config

    def build(self) -> None:
        self._swap.build()
        super().build()
        self._sandbox = isolation.Sandbox(self.capture.unavailable) if self._isolated else None

    @property
    def compiles(self) -> int:
        return self.capture.compiles

    @contextlib.contextmanager
    def _context(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(capture.into(self.capture))
            stack.enter_context(surviving_interrupts(self.capture.unavailable))
            # A rank that raised would leave the others waiting in a collective.
            stack.enter_context(isolation.error_policy(fall_back=self.prepared.ranks.size > 1))
            stack.enter_context(cuda_graph_skips(self.capture.cuda_graph_skips))
            if self._sandbox is not None:
                stack.enter_context(self._sandbox.active())
            stack.enter_context(self._swap.active())
            if self._patched_options:
                stack.enter_context(option_patch(self._patched_options))
            stack.enter_context(self._with_entries())
            yield

    def graphs_run(self, run: Callable[[], object]) -> list[Graph]:
        probe = Probe(self.capture)
        with self.unreplayed(), probe.counting():
            run()
        self._swap.confirm()
        return list({id(graph): graph for graph in probe.graphs_run}.values())

    def pooled_bytes(self) -> int:
        if self._sandbox is not None and self.prepared.accelerators:
            own_bytes = devices.idle_pool_bytes(self.prepared.device, self._sandbox.graph_pools())
            return own_bytes + super().pooled_bytes()
        return super().pooled_bytes()

    def _weights_in_use(self) -> Iterator[torch.Tensor]:
        yield from self._sandbox.frozen_weights() if self._sandbox else ()
        yield from super()._weights_in_use()

    def afresh(self, options: Mapping[str, Any]) -> TorchCompile:
        return TorchCompile(self._typed, self.config, patched_options=options)

    def for_keeping(self) -> TorchCompile:
        return TorchCompile(self._typed, self.config, isolated=False)

    def close(self) -> None:
        self._swap.close()
        if self._sandbox is not None:
            self._sandbox.close()
        isolation.drop_graphs(self.capture)
        super().close()
