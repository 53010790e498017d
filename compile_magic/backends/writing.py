"""Write the code for a configuration: plain torch where that keeps the laws, and else ``fast``."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from compile_magic import fast
from compile_magic.backends.code import Code
from compile_magic.backends.config import Config
from compile_magic.backends.keeping_eager import Place
from compile_magic.backends.others import in_place_of
from compile_magic.backends.rewrites import AppliesTo, Decoding
from compile_magic.backends.variables import CodeNames
from compile_magic.compiler.dynamo.frames import AROUND_HOOKS, original, skips_as_outermost
from compile_magic.fast.installing import attribute_of
from compile_magic.integrations import accelerate
from compile_magic.runtime.user_code import is_users_class
from compile_magic.step import blocks
from compile_magic.step.definition import InAGraph, WithLoss
from compile_magic.step.precision import context_for
from compile_magic.step.prepare import PreparedStep
from compile_magic.step.source import Source
from compile_magic.step.targets import Target


@dataclass(frozen=True)
class Handle:
    """How the code refers to a target."""

    text: str
    value: Any
    owner: Any = None
    """The module or object that is changed in place. None for a variable that is assigned."""
    is_new: bool = False
    """Whether the code defines it, so that nothing can be on it from before."""


class Writer:
    """Make one for each piece of code. ``prepared`` has the configuration's rewrites."""

    def __init__(self, prepared: PreparedStep, config: Config, models: Sequence[Any] = ()) -> None:
        """``models`` are the targets of the step as typed, which a rewrite may have wrapped."""
        self._prepared, self._config = prepared, config
        self._models = models
        self._inner_models = [model for model in models if model not in prepared.models]
        self.variables = CodeNames(prepared)
        self.handles: list[Handle | None] = []
        """For each target, unless the code leaves it alone."""
        self._definitions: list[str] = []
        self._undoing: dict[str, Any] = {}
        """The lines that take earlier code off. Each has the module that it clears, or None."""
        self._lines: dict[str, None] = {}
        self._step: Source | None = None

    @property
    def _fast(self) -> str:
        return self.variables.module(sys.modules[self._config.library or fast.__name__])

    def add(self, line: str) -> None:
        self._lines[line] = None

    def _undo(self, handle: Handle) -> None:
        call, is_module = f"{self._fast}.undo({handle.text})", handle.value is handle.owner
        if handle.owner is None:
            self._undoing[f"{handle.text} = {call}"] = None
        elif f"{handle.text} = {call}" not in self._undoing:
            self._undoing[call] = handle.owner if is_module else None

    def _undoing_lines(self) -> list[str]:
        """Undoing a model clears its parts too, so these go first, and a part needs none."""
        models = (model for model in self._undoing.values() if model is not None)
        parts = {id(part) for model in models for part in model.modules() if part is not model}
        return [line for line, model in self._undoing.items() if id(model) not in parts]

    def replace_in_step(self, old: str, new: str) -> None:
        step = self._prepared.step
        self._step = (self._step or step.source or Source(step.code)).with_expression(old, new)

    def _of_module(self, target: Target) -> Handle:
        module, variables = target.callee, self.variables
        text = variables.name(module, target.name)
        parts = self._prepared.own_compiled.parts if self._prepared.own_compiled else ()
        held = text.partition(".")[0]  # an earlier torch.compile may be around the whole model
        for path in dict.fromkeys([held, text]):
            value = (
                eval(path, dict(variables.scope)) if path.isidentifier() or path == text else None
            )
            is_wrapped = original(value) is not value or any(p.plain is value for p in parts)
            if is_wrapped and isinstance(value, torch.nn.Module) and not path.endswith("]"):
                self._undo(Handle(path, value))
        if target.call is None and target.attribute != AROUND_HOOKS:
            return Handle(f"{text}.forward", module.forward, module)
        return Handle(text, module, module)

    def _of_definition(self, target: Target) -> Handle:
        name, loss = target.callee.__name__, self._prepared.step.with_loss
        self.variables.scope[name] = target.callee
        self._definitions.append(target.definition or "")
        if loss is not None and target.callee is loss.call.callee:
            whole = loss.in_a_graph if self._config.rewrites.graph else None
            self._definitions += [] if whole and whole.caller else filter(None, [loss.caller])
            self._step = self._step if self._config.rewrites.graph else loss.source
        else:
            self.replace_in_step(target.name, f"{name}({target.usage})")
        return Handle(name, target.callee, is_new=True)

    def under_new_name(self, target: Target, typed: str) -> Handle:
        """For what cannot be changed where it is, such as ``F.gelu``. The step calls the copy."""
        if target.definition is not None:
            return self._of_definition(target)
        callee = target.callee
        like = target.name.rpartition(".")[2]
        name = self.variables.new(f"compiled_{like if like.isidentifier() else 'step'}", callee)
        self._definitions.append(f"{name} = {target.name}")
        self.replace_in_step(typed, name)
        return Handle(name, callee)

    def _handle(self, target: Target, typed: str) -> Handle:
        """``typed`` is what the step calls, which under ``--vs`` is not the target."""
        callee, (holder, _, last) = target.callee, target.name.rpartition(".")
        kinds = type(callee).__mro__
        has_own_call = any("__call__" in vars(kind) for kind in filter(is_users_class, kinds))
        # Dynamo says why it cannot trace a recurrent layer only if it is handed the layer itself.
        is_apart = has_own_call or isinstance(callee, torch.nn.RNNBase)
        is_apart &= target.call is not None and typed in self._prepared.step.code
        if isinstance(callee, torch.nn.Module) and not is_apart:
            is_made_in_the_step = typed.endswith((")", "]")) and typed in self._prepared.step.code
            needs_a_name = is_made_in_the_step or typed != target.name
            if needs_a_name and not self.variables.path_to(callee, target.name):
                return self.under_new_name(target, typed)
            handle = self._of_module(target)
        elif attribute_of(callee) == last and holder:
            owner = callee.__self__
            handle = Handle(f"{self.variables.name(owner, holder)}.{last}", callee, owner)
        elif (
            target.name.isidentifier()
            and not target.definition
            and not (has_own_call or isinstance(callee, torch.nn.Module))
        ):
            self.variables.scope[target.name] = callee
            handle = Handle(target.name, callee)
        else:
            return self.under_new_name(target, typed)
        if typed != target.name:
            self.replace_in_step(typed, handle.text)
        return handle

    def _place(self, place: Place) -> str:
        if isinstance(place, tuple):
            return f"({self.variables.name(place[0])}, {place[1]!r})"
        return repr(place) if isinstance(place, str) else self.variables.name(place)

    def _arguments(self) -> list[str]:
        """Those of ``torch.compile``, as they are typed."""
        config, variables = self._config, self.variables
        arguments = config.arguments(with_freezing=False)
        typed = {
            name: variables.literal(value)
            for name, value in arguments.items()
            if name != "backend" or not callable(value)
        }
        if callable(config.backend):
            typed = {"backend": variables.name(config.backend, config.backend_name), **typed}
        texts = [f"{name}={text}" for name, text in typed.items()]
        if config.eager_places:
            package = variables.module(sys.modules["compile_magic"])
            given = ", ".join([*map(self._place, config.eager_places), *texts])
            kept = (text for text in texts if text.startswith("dynamic="))
            return [f"backend={package}.keeping_eager({given})", *kept]
        if config.switches:
            texts.append(f"switches={variables.literal(dict(config.switches))}")
        texts += (f"{flag}=True" for flag in config.rewrites.compile_flags)
        if config.rewrites.memory_budget is not None:
            texts.append(f"activation_budget={config.rewrites.memory_budget}")
        return texts

    def _techniques(self, target: Target, handle: Handle) -> Iterator[tuple[str, list[str]]]:
        """Each function of ``fast`` to apply but for compiling, and its other arguments."""
        rewrites, device = self._config.rewrites, self._prepared.device.type
        is_model = isinstance(handle.owner, torch.nn.Module)
        for technique in rewrites.on(AppliesTo.TARGET, *[AppliesTo.MODEL] if is_model else ()):
            name = self.variables.module(torch) if technique.dtype else ""
            arguments = [a.format(device=device, torch=name) for a in technique.arguments]
            inner = self._inner_models if technique.takes_models and not is_model else ()
            yield technique.function, [*arguments, *map(self.variables.name, inner)]
        if target.eager_prefill:
            yield "decode_loop" if rewrites.has_decode_loop else "static_cache", []
        elif rewrites.decoding is Decoding.GRAPHED_LOOP and is_model:  # an encoder of one size
            yield "graphed", []

    def _is_plain_enough(self, handle: Handle) -> bool:
        """Whether torch's own way to compile it keeps the laws."""
        config, value = self._config, handle.value
        if config.library or config.switches or config.freezes or config.wants_cuda_graphs:
            return False
        if config.rewrites.memory_budget is not None or self._prepared.own_compiled:
            return False
        rewrites = config.rewrites
        if rewrites.compile_flags or rewrites.on(AppliesTo.LAYERS):
            return False
        if not isinstance(value, torch.nn.Module):
            return handle.owner is None and not hasattr(value, "__self__")
        kind, forward = type(value), value.forward
        is_saved_plainly = kind.__getstate__ is torch.nn.Module.__getstate__
        is_skipped = skips_as_outermost(forward) or accelerate.owns(
            getattr(forward, "func", forward)
        )
        is_copied_plainly = is_saved_plainly and not hasattr(kind, "__deepcopy__")
        return handle.owner is None or (is_copied_plainly and not is_skipped)

    def _apply(self, handle: Handle, function: str, arguments: list[str]) -> None:
        call = f"{function}({', '.join([handle.text, *arguments])})"
        self.add(f"{handle.text} = {call}" if handle.owner is None else call)

    def _speed_up(self, target: Target, typed: str) -> Handle | None:
        config = self._config
        compiles = config.is_compiled and not (config.blocks or target.is_sharded)
        if not (config.is_compiled or config.other or config.rewrites):
            return None
        handle = self._handle(target, typed)
        techniques = list(self._techniques(target, handle))
        if compiles and not techniques and self._is_plain_enough(handle):
            if handle.owner is None:
                self._apply(handle, f"{self.variables.module(torch)}.compile", self._arguments())
            else:
                self.add(f"{handle.text}.compile({', '.join(self._arguments())})")
            return handle
        if compiles:
            techniques.append(
                ("compile_frozen" if config.freezes else "compile", self._arguments())
            )
        if (techniques or config.blocks) and not handle.is_new:
            is_forward = target.call is None and handle.text.endswith(".forward")
            whole = Handle(handle.text.removesuffix(".forward"), handle.owner, handle.owner)
            self._undo(whole if is_forward else handle)
        for name, arguments in techniques:
            self._apply(handle, f"{self._fast}.{name}", arguments)
        return handle if techniques or config.other else None

    def _undo_compiled_functions(self) -> None:
        """A function that the user compiled is measured plain, around the models that it calls."""
        targets = {target.call for target in self._prepared.targets}
        for index, call in enumerate(self._prepared.step.calls):
            is_compiled = original(call.callee) is not call.callee and call.name.isidentifier()
            is_function = not isinstance(call.callee, torch.nn.Module)
            if self._config.is_compiled and is_compiled and is_function and index not in targets:
                self.variables.scope[call.name] = call.callee
                self._undo(Handle(call.name, call.callee))

    def _clear_unset(self, cuts: Sequence[WithLoss | InAGraph | None]) -> None:
        """Variables that the new step no longer sets must not seem to hold its latest values."""
        unset = dict.fromkeys(name for cut in filter(None, cuts) for name in cut.call.unset)
        if names := [name for name in unset if name not in self.variables.scope]:
            self.add(f"{' = '.join(names)} = None  # no longer set by the step")

    def write(self) -> Code:
        prepared, config, name = self._prepared, self._config, self.variables.name
        whole = prepared.step.in_a_graph if config.rewrites.graph else None
        self._step = whole.source if whole else None
        self._undo_compiled_functions()
        for target in prepared.targets:
            self.handles.append(self._speed_up(in_place_of(target, config.other), target.name))
        for technique in config.rewrites.on(AppliesTo.LAYERS):
            for model in self._models:
                self.add(f"{self._fast}.{technique.function}({name(model)})")
        for module in config.eager_modules:
            self.add(f"{self._fast}.leave_eager({name(module)})")
        stacks = list(map(name, blocks.stacks_of(prepared) if config.blocks else ()))
        if config.is_compiled and prepared.sharded and not stacks:
            stacks = [f"[{', '.join(map(name, prepared.sharded))}]"]
        if stacks:
            self.add(f"{self._fast}.compile_blocks({', '.join([*stacks, *self._arguments()])})")
        for technique in config.rewrites.on(AppliesTo.OPTIMIZER):
            for optimizer in prepared.optimizers:
                self.add(f"{self._fast}.{technique.function}({name(optimizer, 'optimizer')})")
        if whole is not None:
            self.variables.scope[whole.call.name] = whole.call.callee
            self._definitions += filter(None, [whole.call.definition, whole.caller])
            varying = [f"varying={self.variables.literal(list(whole.varying))}"]
            handle = Handle(whole.call.name, whole.call.callee)
            self._apply(handle, f"{self._fast}.graphed", varying if whole.varying else [])
        self._clear_unset([prepared.step.with_loss if config.rewrites.takes_loss else None, whole])
        return self.code()

    def code(self) -> Code:
        step, source = self._prepared.step, self._step
        if step.precision is not None:
            library = self._fast if step.precision == "tf32" else self.variables.module(torch)
            source = (source or step.source or Source(step.code)).inside(
                f"{library}.{context_for(step, self._prepared.device)}"
            )
        return Code(
            imports=tuple(self.variables.imports),
            definitions=tuple(self._definitions),
            lines=(*self._undoing_lines(), *self._lines),
            step=str(source) if source else None,
            enclosed=self.variables.enclosed(),
        )
