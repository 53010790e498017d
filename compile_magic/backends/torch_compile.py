"""``torch.compile``, called as a user would call it, apart from the user's own compiles."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from compile_magic.backends.config import Config
from compile_magic.backends.eager import Eager
from compile_magic.backends.layout import ChannelsLast
from compile_magic.backends.others import in_place_of
from compile_magic.backends.recipe import CompileCall, Recipe
from compile_magic.backends.rewritten import Holdings, rewritten
from compile_magic.compiler import capture
from compile_magic.compiler.captured import Capture, Graph
from compile_magic.compiler.dynamo import isolation
from compile_magic.compiler.dynamo.frames import original
from compile_magic.compiler.inductor.edits import Swap
from compile_magic.compiler.inductor.options import option_patch
from compile_magic.compiler.inductor.probe import Probe, cuda_graph_skips
from compile_magic.compiler.inductor.recovery import surviving_interrupts
from compile_magic.step import blocks
from compile_magic.step.prepare import PreparedStep
from compile_magic.step.targets import Target, needs_own_frame


class TorchCompile(Eager):
    def __init__(
        self,
        prepared: PreparedStep,
        config: Config,
        *,
        isolated: bool = True,
        patched_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(rewritten(prepared, config.rewrites))
        self._typed, self.config = prepared, config
        self._holdings: Holdings | None = None
        self.capture = Capture(scopes={} if isolated else None)
        self._isolated = isolated
        self._swap = Swap(config.edits, self.capture, lasting=not isolated)
        self._patched_options = {"freezing": True} if config.freezes else {}
        self._patched_options.update(patched_options or {})
        self._layout: ChannelsLast | None = None
        self._blocks: list[tuple[torch.nn.Module, Callable[..., Any]]] = []
        self._sandbox: isolation.Sandbox | None = None

    @staticmethod
    def adapted(config: Config) -> Config:
        return config

    def build(self) -> None:
        config = self.config
        self._layout = ChannelsLast(self._typed) if config.channels_last else None
        self._swap.build()
        arguments = self._swap.compile_arguments(config.arguments())
        compiled = functools.partial(torch.compile, **arguments)
        found = (
            blocks.blocks_in(blocks.stacks_of(self._typed))
            if config.blocks
            else self.prepared.sharded
        )
        # With blocks the targets stay as they are, so the check still sees their outputs.
        self._blocks = list(zip(found, map(compiled, blocks.forwards_of(found)), strict=True))
        if config.blocks:
            self.functions = [target.eager if target.inner else None for target in self.targets]
        else:
            own = (in_place_of(target, config.other) for target in self.targets)
            self.functions = [
                None if t.is_sharded else t.reached_through(compiled(t.function)) for t in own
            ]
        # An optimizer has graph breaks of its own, and gains nothing by the model's options.
        self._holdings = Holdings(self._typed, config.rewrites, torch.compile)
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
            if self._layout is not None:
                stack.enter_context(self._layout.applied())
            if self._holdings is not None:
                stack.enter_context(self._holdings.applied())
            for block, forward in self._blocks:
                stack.enter_context(self.prepared.guard.overriding(block, forward))
            yield

    def graphs_run(self, run: Callable[[], object]) -> list[Graph]:
        probe = Probe(self.capture)
        with probe.counting():
            run()
        self._swap.confirm()
        return list({id(graph): graph for graph in probe.graphs_run}.values())

    def pooled_bytes(self) -> int:
        pooled = self._sandbox.graph_pool_bytes(self.prepared.device) if self._sandbox else 0
        return pooled - (self._holdings.replaced_bytes if self._holdings else 0)

    def recipe(self) -> Recipe:
        config, names = self.config, self.prepared.names
        arguments = config.typed_arguments()
        stacks = (
            CompileCall(
                target=names[id(stack)],
                arguments=arguments,
                needs_frame=needs_own_frame(next(stack.children()).forward),
                is_method=all(map(_has_own_method, stack.children())),
            )
            for stack in (blocks.stacks_of(self._typed) if config.blocks else ())
        )
        targets = [in_place_of(t, config.other) for t in self.prepared.compiled_targets]
        calls = (self._call(target) for target in targets if target.inner or not config.blocks)
        optimizers = (
            names.get(id(optimizer), "optimizer")
            for optimizer in (self._typed.optimizers if config.rewrites.optimizer else ())
        )
        changed = self._typed.models if config.rewrites else ()
        converted = self._typed.models if config.channels_last else ()
        generator = self._typed.eager_run.whole.generator
        return Recipe(
            calls=tuple(calls),
            stacks=tuple(stacks),
            channels_last=tuple(names[id(model)] for model in converted),
            freezes=config.freezes,
            wrappers=tuple(self._wrapped_variables()),
            rewrites=config.rewrites,
            models=tuple(names[id(model)] for model in changed),
            generator=next((names[id(model)] for model in changed if model is generator), None),
            optimizers=tuple(optimizers),
            edits=tuple(edit.name for edit in config.edits),
        )

    def _call(self, target: Target) -> CompileCall:
        loss, config = self.prepared.step.with_loss, self.config
        is_in_place = target.call is None
        return CompileCall(
            target=target.name,
            in_place=is_in_place,
            compiler=None if config.blocks else "torch.compile",
            arguments=config.typed_arguments(),
            needs_frame=target.needs_frame,
            eager_prefill=target.eager_prefill,
            is_method=is_in_place and _has_own_method(target.callee),
            definition=target.definition,
            usage=target.usage,
            is_loss=loss is not None and target.callee is loss.call.callee,
        )

    def _wrapped_variables(self) -> list[str]:
        variables = self.prepared.step.names
        roots = dict.fromkeys(target.name.partition(".")[0] for target in self._typed.targets)
        modules = (name for name in roots if isinstance(variables.get(name), torch.nn.Module))
        return [name for name in modules if original(variables[name]) is not variables[name]]

    def afresh(self, options: Mapping[str, Any]) -> TorchCompile:
        return TorchCompile(self._typed, self.config, patched_options=options)

    def lasting(self) -> TorchCompile:
        return TorchCompile(self._typed, self.config, isolated=False)

    def close(self) -> None:
        self._swap.close()
        if self._sandbox is not None:
            self._sandbox.close()
        isolation.drop_graphs(self.capture)
        self._holdings = None
        self.functions, self._blocks, self._layout = [None] * len(self.targets), [], None


def _has_own_method(module: torch.nn.Module) -> bool:
    return getattr(module.forward, "__self__", None) is module
