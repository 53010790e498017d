"""A variant is its code: run that once, and swap what it installed in and out between samples."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from compile_magic.backends.code import Code
from compile_magic.backends.config import Config
from compile_magic.backends.eager import Eager
from compile_magic.backends.protocol import Wrap
from compile_magic.backends.rewrites import GRAPHED
from compile_magic.backends.rewritten import rewritten
from compile_magic.backends.writing import Handle, Writer
from compile_magic.compiler import tensors
from compile_magic.compiler.captured import Capture, Graph
from compile_magic.compiler.dynamo.frames import AROUND_HOOKS
from compile_magic.fast.installing import AROUND_WEIGHTS, Stage, is_from_fast
from compile_magic.runtime import devices
from compile_magic.runtime.patching import ABSENT, replaced, set_item
from compile_magic.step.definition import RunStep
from compile_magic.step.prepare import PreparedStep
from compile_magic.step.targets import Target

Entry = tuple[dict[str, Any], str, Any]
"""An object's attributes, the name of one, and its value."""


@contextlib.contextmanager
def _taking_back(owners: Iterable[Any], entries: list[Entry]) -> Iterator[None]:
    """Note the methods that a block replaces or removes on some objects, and put them back."""
    tables = {id(table): table for owner in owners if (table := getattr(owner, "__dict__", None))}
    before = {key: dict(table) for key, table in tables.items()}
    try:
        yield
    finally:
        for key, table in tables.items():
            for name in {*before[key], *table}:
                old, new = before[key].get(name, ABSENT), table.get(name, ABSENT)
                if old is not new and (callable(old) or callable(new) or name == AROUND_HOOKS):
                    entries.append((table, name, new))
                    set_item(table, name, old)


def _with_call(module: torch.nn.Module, call: Any, /, *args: Any, **kwargs: Any) -> Any:
    with replaced(module, AROUND_HOOKS, call):
        return module(*args, **kwargs)


def _parameters(model: torch.nn.Module) -> list[torch.Tensor]:
    return list(model.parameters())


def _reference(
    target: Target, handle: Handle, installed: Any, config: Config
) -> Callable[..., Any] | None:
    """What the check compares with: what the code makes of a target, less the compiling.

    With nothing compiled that would be the same, so an answer that is to stay meets the original's.
    """
    plain = None
    if is_from_fast(installed):
        is_alone = not (config.is_compiled or config.rewrites.is_lossy)
        plain = installed.original if is_alone else installed.uncompiled()
    if target.call is not None and handle.owner is target.callee:
        return functools.partial(_with_call, target.callee, plain)
    return plain


class Coded(Eager):
    """A configuration's code with nothing compiled: another implementation, or a rewrite alone."""

    def __init__(self, prepared: PreparedStep, config: Config) -> None:
        super().__init__(rewritten(prepared, config.rewrites))
        self._typed, self.config, self.capture = prepared, config, Capture()
        self._writer = Writer(self.prepared, config, prepared.models)
        self._entries: list[Entry] = []
        self.installed: list[Any] = []
        self._whole: Any = None
        self.graphed: list[Any] = []
        """The graphs of ``fast`` that are around what the check compares, and so hide it."""
        self._results: list[Any] | None = None

    @functools.cached_property
    def code(self) -> Code:
        return self._writer.write()

    def build(self) -> None:
        code, handles, scope = self.code, self._writer.handles, dict(self._writer.variables.scope)
        targets = list(self.targets)
        with _taking_back(self._owners(scope), self._entries):
            exec(compile("\n".join(code.lines), "<snippet>", "exec"), scope)
            for index, (target, handle) in enumerate(zip(targets, handles, strict=True)):
                function = installed = eval(handle.text, scope) if handle else None
                if handle is not None and handle.value is handle.owner:
                    function, installed = handle.owner, vars(handle.owner).get(AROUND_HOOKS)
                self.installed.append(installed)
                self.functions[index] = installed if target.call is None else function
                if handle is not None and self.config.other is None:
                    plain = _reference(target, handle, installed, self.config)
                    targets[index] = replace(target, plain=plain)
        self.targets, self.prepared = targets, replace(self.prepared, targets=targets)
        if self.config.rewrites.graph and (whole := self.prepared.step.in_a_graph):
            self._whole = scope[whole.call.name]
            self.graphed = [self._whole.call]
        elif self.config.rewrites.has_decode_loop:
            generate = next(new for _, name, new in self._entries if name == "generate")
            self.graphed = [generate.made[Stage.COMPILE]]
        elif self.config.is_compiled:
            self.graphed = self._graphs_of_targets()

    def _graphs_of_targets(self) -> list[Any]:
        made = (faster.made.get(Stage.GRAPH) for faster in filter(is_from_fast, self.installed))
        return list(filter(None, made))

    def _bound(self, callees: list[Callable[..., Any]]) -> RunStep:
        if self._whole is None or (whole := self.prepared.step.in_a_graph) is None:
            return super()._bound(callees)
        return whole.bind([*callees, functools.partial(self._noted, self._whole)])

    def _noted(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if self._results is not None:
            self._results.append(result)
        return result

    @contextlib.contextmanager
    def noting_results(self) -> Iterator[list[Any]]:
        """Around ``active``: a list of what the graphed functions or ``generate`` return."""

        def noted(function: Any) -> Any:
            return function and functools.partial(self._noted, function)

        is_of_targets = GRAPHED in self.config.rewrites.techniques
        functions = list(map(noted, self.functions)) if is_of_targets else self.functions
        entries = [(t, n, noted(new) if n == "generate" else new) for t, n, new in self._entries]
        with (
            replaced(self, "_results", results := list[Any]()),
            replaced(self, "functions", functions),
            replaced(self, "_entries", entries),
        ):
            yield results

    def unreplayed(self) -> contextlib.AbstractContextManager[None]:
        """Under the settings of the capture, so that the same compiled code runs."""
        return self.graphed[0].unreplayed() if self.graphed else contextlib.nullcontext()

    @contextlib.contextmanager
    def active(self, wrap: Wrap | None = None) -> Iterator[RunStep]:
        """A replay would call nothing that is wrapped."""
        with self.unreplayed() if wrap else contextlib.nullcontext(), super().active(wrap) as run:
            yield run

    def _owners(self, scope: dict[str, Any]) -> Iterator[Any]:
        """All whose attributes the code may set."""
        kinds = torch.nn.Module | torch.optim.Optimizer
        yield from (value for value in self.prepared.guard.objects if isinstance(value, kinds))
        for handle in filter(None, self._writer.handles):
            yield from (handle.owner, getattr(handle.value, "__self__", None))
            if isinstance(handle.owner, torch.nn.Module):
                yield from handle.owner.modules()
                holder, dot, name = handle.text.removesuffix(".forward").rpartition(".")
                yield eval(holder, scope) if dot and name.isidentifier() else None

    def _callees(self) -> list[Callable[..., Any]]:
        """The step holds its methods, such as ``generate``, from before they were replaced."""
        installed = {(id(table), name) for table, name, new in self._entries if new is not ABSENT}

        def present(typed: str, callee: Any) -> Any:
            own: Any = getattr(getattr(callee, "__self__", None), "__dict__", None)
            holder, _, name = typed.rpartition(".")
            if holder and (id(own), name) in installed:
                return lambda *args, **kwargs: own[name](*args, **kwargs)
            return callee

        names = (call.name for call in self.prepared.step.calls)
        return list(map(present, names, super()._callees()))

    @contextlib.contextmanager
    def _with_entries(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for entry in self._entries:
                stack.enter_context(self.prepared.guard.holding(*entry))
            yield

    @contextlib.contextmanager
    def _context(self) -> Iterator[None]:
        with super()._context(), self._with_entries():
            yield

    def graphs_run(self, run: Callable[[], object]) -> list[Graph]:
        run()
        return []

    def pooled_bytes(self) -> int:
        if self.prepared.accelerators:
            graphs = (*self._graphs_of_targets(), *self.graphed)
            pools = {pool for own in graphs for pool in own.pools()}
            return devices.idle_pool_bytes(self.prepared.device, pools)
        return tensors.bytes_beyond(self._weights_in_use(), self.prepared.guard.tensors)

    def _weights_in_use(self) -> Iterator[torch.Tensor]:
        """Those that the models have while a call lasts."""
        for faster in filter(is_from_fast, self.installed):
            if isinstance(faster.owner, torch.nn.Module) and self.prepared.kind != "training":
                with torch.no_grad():
                    weights = faster.through(AROUND_WEIGHTS, _parameters)(faster.owner)
                yield from weights

    def afresh(self, options: Mapping[str, Any]) -> Coded:
        return self.for_keeping()

    def for_keeping(self) -> Coded:
        return Coded(self._typed, self.config)

    def close(self) -> None:
        self.functions, self._entries, self.installed = [None] * len(self.targets), [], []
        self._whole, self.graphed = None, []
        self.targets = [replace(target, plain=None) for target in self.targets]
        self.prepared = replace(self.prepared, targets=self.targets)
