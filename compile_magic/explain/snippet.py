"""The code to paste, for the same result as was measured."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterator

from compile_magic.backends.recipe import CompileCall, Recipe
from compile_magic.backends.rewrites import (
    MASK_HOOK,
    PADDED_MASK,
    Optimizer,
    Precision,
    Rewrites,
    Wrapper,
)
from compile_magic.integrations.trainers import Library, Trainer
from compile_magic.measure.measurements import Measurements
from compile_magic.settings.values import AUTOCAST_DTYPES

_ASSIGNABLE = re.compile(r"\w+(\.\w+|\[[^\[\]]+\])*")
_TRAINER_TAKES = re.compile(r'(backend|mode)="[\w-]+"')
_DECODING_WITH = """\
import functools

def decoding_with(compiled_forward, eager_forward):
    @functools.wraps(eager_forward)
    def forward(*args, **kwargs):  # the call that makes the static cache must stay eager
        caches = [getattr(value, "self_attention_cache", value) for value in kwargs.values()]
        made = any(getattr(cache, "is_initialized", False) for cache in caches)
        return (compiled_forward if made else eager_forward)(*args, **kwargs)
    return forward

{forward} = {result}"""
"""``integrations.transformers.decoding_with``, as code to paste."""
_DEFERRED_STOP = """\
# If it takes the model for its own compiled code, generate does not wait for the GPU at each token
{0}.generation_config.disable_compile = False
{0}.get_compiled_call = lambda config, model={0}: model"""
"""``integrations.transformers.as_if_self_compiled``, as code to paste."""
TF32 = 'torch.set_float32_matmul_precision("high")'
_FUSED = """\
for group in {0}.param_groups:  # as if it had been made with fused=True
    group.update(fused=True, foreach=None)
{0}.load_state_dict({0}.state_dict())"""
_FRAMED = "lambda forward: lambda *args, **kwargs: forward(*args, **kwargs)"
_NO_COPIES = "Make any deepcopy first: one made after this would run the original's weights"
_SKIPPED = "Dynamo skips a built-in forward unless other code calls it"


def as_python(name: str) -> str:
    """A module inside a list is named as named_modules() names it, which is not Python."""
    return re.sub(r"\.(\d+)\b", r"[\1]", name)


def _compiled(function: str, call: CompileCall) -> str:
    return (
        f"{call.compiler}({', '.join([function, *call.arguments])})" if call.compiler else function
    )


def _around(wrapper: Wrapper | None, function: str) -> str:
    return function if wrapper is None else f"{wrapper.name}({function})"


def _defined(call: CompileCall, inner: Wrapper | None, outer: Wrapper | None) -> Iterator[str]:
    name = call.target if call.is_loss else "step"
    yield f"{call.definition}\n"
    yield f"{name} = {_around(outer, _compiled(_around(inner, name), call))}"
    if not call.is_loss:
        yield f"step({call.usage})"
        return
    yield "# Then, in your step, put this in place of the lines that the function holds:"
    yield textwrap.indent(call.usage or "", "#     ")


def _lines(call: CompileCall, inner: Wrapper | None, outer: Wrapper | None) -> Iterator[str]:
    if call.definition is not None:
        yield from _defined(call, inner, outer)
        return
    name = function = as_python(f"{call.target}.forward" if call.in_place else call.target)
    rebinds = call.is_method and not call.eager_prefill  # or a deepcopy would run these weights
    function = _around(inner, function + ".__func__" * rebinds)
    if call.needs_frame:
        variable = re.sub(r"\W+", "_", name).strip("_")
        yield f"{variable} = {function}  # {_SKIPPED}"
        function = f"lambda *args, **kwargs: {variable}(*args, **kwargs)"
    if call.in_place and not rebinds:
        yield f"# {_NO_COPIES}"
    if call.eager_prefill:
        decoding = f"decoding_with({_compiled(function, call)}, {_around(inner, name)})"
        yield _DECODING_WITH.format(forward=name, result=_around(outer, decoding))
        return
    result = name if _ASSIGNABLE.fullmatch(name) else "compiled"
    binding = f".__get__({as_python(call.target)})" * rebinds
    yield f"{result} = {_around(outer, _compiled(function, call))}{binding}"


def _generating(model: str, rewrites: Rewrites) -> Iterator[str]:
    if rewrites.static_cache:
        yield f'{model}.generation_config.cache_implementation = "static"'
    if rewrites.mask:
        yield f"\n{PADDED_MASK.source}\n"
        yield f"{model}.{MASK_HOOK} = {PADDED_MASK.name}"
    if rewrites.deferred_stop:
        yield _DEFERRED_STOP.format(model)


def _rewriting(recipe: Recipe) -> Iterator[str]:
    """All but the wrappers."""
    rewrites, models = recipe.rewrites, list(map(as_python, recipe.models))
    if rewrites.precision is Precision.TF32:
        yield f"{TF32}  # for the whole process"
    if (kind := rewrites.quantization) is not None:
        yield f"from torchao.quantization import {kind.config}, quantize_"
        for model in models:
            yield f"quantize_({model}, {kind.config}(set_inductor_config=False))  # for good"
    if recipe.generator is not None:
        yield from _generating(as_python(recipe.generator), rewrites)
    if rewrites.memory_budget is not None:
        yield "import torch._functorch.config"
        yield f"torch._functorch.config.activation_memory_budget = {rewrites.memory_budget}"
    for name in map(as_python, recipe.optimizers):
        if rewrites.optimizer is Optimizer.COMPILED:
            yield f"{name}.step = torch.compile({name}.step)"
        else:
            yield _FUSED.format(name)


def _compiling(recipe: Recipe, device: str) -> Iterator[str]:
    inner, outer = recipe.rewrites.inner(device), recipe.rewrites.outer()
    if inner is not None:
        yield "import functools\n"
        yield from (f"{wrapper.source}\n" for wrapper in filter(None, (inner, outer)))
    for name in recipe.wrappers:
        yield f'{name} = getattr({name}, "_orig_mod", {name})  # take the earlier torch.compile off'
    yield from _rewriting(recipe)
    if recipe.freezes:
        yield "torch._inductor.config.freezing = True  # later updates to the weights are ignored"
    for model in recipe.channels_last:
        yield f"{as_python(model)}.to(memory_format=torch.channels_last)"
    if any(stack.needs_frame for stack in recipe.stacks):
        yield f"framed = {_FRAMED}  # {_SKIPPED}"
    for stack in recipe.stacks:
        forward = "block.forward" + ".__func__" * stack.is_method
        forward = f"framed({forward})" if stack.needs_frame else forward
        yield from [f"# {_NO_COPIES}"] * (not stack.is_method)
        yield f"for block in {as_python(stack.target)}:"
        yield (
            f"    block.forward = {_compiled(forward, stack)}" + ".__get__(block)" * stack.is_method
        )
    for call in recipe.calls:
        yield from _lines(call, inner, outer)


def _in_autocast(lines: list[str], recipe: Recipe, run: Measurements, dtype: str) -> list[str]:
    device = run.environment.device.partition(":")[0]
    contexts = [f'torch.autocast("{device}", dtype=torch.{dtype})']
    contexts += ["torch.no_grad()"] * (not run.step.grad)
    is_expression = any(call.definition and not call.is_loss for call in recipe.calls[:1])
    *before, last = lines if is_expression else [*lines, run.step.code]
    return [*before, f"with {', '.join(contexts)}:", textwrap.indent(last, "    ")]


def _in_a_trainer(trainer: Trainer, recipe: Recipe) -> list[str]:
    """The library's own way to compile, if it can say the same."""
    if not recipe.calls or recipe != Recipe(calls=recipe.calls):
        return []
    call = recipe.calls[0]
    if trainer.library is Library.LIGHTNING:
        lines = [f"{trainer.model} = {_compiled(trainer.model, call)}  # and pass this to fit()"]
        return [] if call.in_place or call.compiler != "torch.compile" else lines
    own = [f"torch_compile_{text}" for text in call.arguments if _TRAINER_TAKES.fullmatch(text)]
    if len(own) < len(call.arguments) or call.compiler != "torch.compile":
        return []
    arguments = ", ".join([f"{trainer.name}.args", "torch_compile=True", *own])
    return [
        "import dataclasses",
        f"args = dataclasses.replace({arguments})  # for your next Trainer",
    ]


def snippet(recipe: Recipe, run: Measurements) -> str:
    if recipe.edits:
        return "# An edited kernel cannot be pasted. The module that --keep NAME binds has it."
    if recipe == Recipe():
        return ""
    trainer = run.step.trainer
    lines = _in_a_trainer(trainer, recipe) if trainer else []
    if lines and trainer and trainer.library is Library.TRANSFORMERS and run.step.abilities.tf32:
        lines.append("# transformers may then also turn TF32 on, which changes the answer")
    lines = lines or list(_compiling(recipe, run.environment.device.partition(":")[0]))
    if (name := run.step.compiles_itself) and not recipe.rewrites.deferred_stop:
        lines.append(f"{name}.generation_config.disable_compile = True  # or it compiles again")
    if run.precision == "tf32":
        lines.insert(0, TF32)
    elif run.precision is not None:
        lines = _in_autocast(lines, recipe, run, AUTOCAST_DTYPES[run.precision])
    return "\n".join(lines)
