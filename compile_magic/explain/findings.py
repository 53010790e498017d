"""At most three sentences that explain a result, each from its figures and with a thing to try."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from compile_magic.explain.notes import is_disturbed
from compile_magic.measure.measurements import Abilities
from compile_magic.report.labels import NO_BACKEND
from compile_magic.report.model import (
    Finding,
    GraphBreak,
    Kernel,
    LineTime,
    Origin,
    Recompile,
    Timing,
    Variant,
)
from compile_magic.report.units import count, place, seconds, size

_MOST = 3
_KEEP_AS_TYPED = (
    "That is with no way round. Your own compiled code gives the right answer: keep it."
)


@dataclass(frozen=True, kw_only=True)
class Facts:
    """What findings are drawn from: one variant's figures, and facts that the report lacks."""

    eager: Timing
    variant: Variant
    on_gpu: bool
    training: bool = False
    tuned: bool = False
    may_trade_error: bool = False
    has_memory_limit: bool = False
    against_eager: bool = True
    """Whether the speed-up is against eager, not the cell as typed, which has no profile."""
    on_a_wrong_answer: str = ""
    products_s: float = 0.0
    """Eager's time in matrix products, convolutions and attention."""
    float32: bool = False
    tf32_off: bool = False
    abilities: Abilities = field(default_factory=Abilities)
    can_fuse_optimizer: bool = True
    can_locate: bool = False
    second_derivative: bool = False
    can_compile_loss: bool = False
    stopped_at_break: bool = False
    """Whether a graph break under ``fullgraph`` is why the compile failed."""
    is_right_as_typed: bool = False
    unrolled: tuple[Origin, int] | None = None
    """A line of a loop that the graph holds once for each turn, and the number of turns."""
    has_others: bool = False
    """Whether `--vs` gave other implementations."""
    others: Sequence[Variant] = ()
    lines_are_known: bool = True
    fused_attention: Mapping[tuple[str, int], str] = field(default_factory=dict)
    """The fused attention ops that eager ran, by file and line."""

    @property
    def eager_s(self) -> float:
        return self.eager.median_s or 0.0

    @property
    def compiled_s(self) -> float:
        return self.variant.median_s or 0.0

    def unless_tuned(self, suggestion: str) -> str:
        """Return the suggestion, or nothing after ``--tune``, which has already tried it."""
        return "" if self.tuned else suggestion


def _origin_of(found: GraphBreak | Recompile) -> Origin | None:
    if found.file is None or found.line is None:
        return None
    return Origin(file=found.file, line=found.line, code=found.code or "", cell_id=found.cell_id)


def _blamed(variant: Variant) -> Origin | None:
    """The line that ``--locate`` found."""
    return next(iter(variant.fault.origins), None) if variant.fault else None


def _wrong_answer(facts: Facts) -> Finding | None:
    accuracy = facts.variant.accuracy
    if accuracy is None or accuracy.passed is not False:
        return None
    advice = _KEEP_AS_TYPED if facts.is_right_as_typed else facts.on_a_wrong_answer
    return Finding(text=accuracy.reason, suggestion=advice, origin=_blamed(facts.variant))


def _wrong_other(facts: Facts) -> Finding | None:
    wrong = next((other for other in facts.others if other.status == "mismatch"), None)
    if wrong is None or wrong.accuracy is None or facts.variant.status == "mismatch":
        return None
    return Finding(
        text=f"`{wrong.label}` gives a wrong answer. {wrong.accuracy.reason}",
        suggestion=wrong.fault.summary
        if wrong.fault
        else facts.unless_tuned("Add `--locate` to find the line." if not facts.has_others else ""),
        origin=_blamed(wrong),
    )


def _failure(facts: Facts) -> Finding | None:
    variant = facts.variant
    if variant.status == "failed" and facts.is_right_as_typed:
        return Finding(text="The compile failed.", suggestion=_KEEP_AS_TYPED)
    was_tried_with_loss = facts.tuned and facts.can_compile_loss
    if variant.status == "failed" and facts.second_derivative and not was_tried_with_loss:
        return Finding(
            text="The step takes a second derivative, which a model compiled alone does not have.",
            suggestion="To be compiled with it, the loss must be worked out in the cell, or in a "
            "function that is called by its own name and is not inside another."
            if facts.tuned
            else "`--tune` compiles the loss together with its `torch.autograd.grad`.",
        )
    if variant.status != "failed" or variant.fault or not facts.can_locate:
        return None
    return Finding(
        text="The compile failed.", suggestion="Add `--locate` to find the line, and a way round."
    )


def _graph_break(facts: Facts) -> Finding | None:
    variant = facts.variant
    to_mend = [found for found in variant.graph_breaks if found.hint or facts.stopped_at_break]
    if not to_mend or (variant.status == "failed" and not facts.stopped_at_break):
        return None
    first, others = to_mend[0], len(to_mend) - 1
    effect = {"failed": "stops `--fullgraph`", "not_compiled": "leaves nothing to compile"}.get(
        variant.status,
        f"splits the step into {variant.graphs} graphs"
        if variant.graphs > 1
        else "leaves a part eager",
    )
    more = f" There {'is' if others == 1 else 'are'} {others} more." if others else ""
    text = f"A graph break at {place(first.file, first.line)} {effect}. {first.reason}{more}"
    return Finding(text=text, suggestion=first.hint, origin=_origin_of(first))


def _recompiles(facts: Facts) -> Finding | None:
    if not (recompiles := facts.variant.recompiles):
        return None
    first = recompiles[0]
    return Finding(
        text=f"{count(len(recompiles), 'recompile')}, because a guard failed: `{first.guard}`.",
        suggestion=first.hint or "Keep that value the same from call to call.",
        origin=_origin_of(first),
    )


def _unrolled(facts: Facts) -> Finding | None:
    if facts.unrolled is None:
        return None
    origin, turns = facts.unrolled
    return Finding(
        text=f"The loop around {place(origin.file, origin.line)} is unrolled: the graph holds its "
        f"body {turns:,} times. So it is slow to compile, and each other length compiles again.",
        suggestion="Make the body a module or a function, and compile it alone with `--module`.",
        origin=origin,
    )


def _idle_gpu(facts: Facts) -> Finding | None:
    variant = facts.variant
    split = variant.split if variant.is_valid and facts.on_gpu else None
    if split is None or split.kernel_s is None or split.kernel_s > 0.6 * facts.compiled_s:
        return None
    share = split.kernel_s / facts.compiled_s
    advice = "Try CUDA graphs, with `--mode reduce-overhead`, or a larger batch."
    if variant.cuda_graphs is not None or facts.tuned or (split.launches or 0) <= 4:
        advice = "Give each step more work, as with a larger batch: that is nearly free."
    if variant.training and variant.training.optimizer_s and facts.can_fuse_optimizer:
        advice += facts.unless_tuned(" An optimizer with `fused=True` launches less.")
    return Finding(
        text=f"The step is launch-bound: the GPU works for only {share:.0%} of "
        f"it, and waits for Python to launch {count(split.launches or 0, 'kernel')}.",
        suggestion=advice,
    )


def _cuda_graphs(facts: Facts) -> Finding | None:
    graphs = facts.variant.cuda_graphs
    if graphs is None or graphs.used is None:
        return None
    if not graphs.used:
        advice = "Keep tensors on the GPU, and leave inputs unchanged inside the model."
        return Finding(
            text=f"CUDA graphs were not used. {graphs.reason}",
            suggestion=advice if facts.on_gpu else "Use the default mode here.",
        )
    # Where the GPU is shared, waiting lengthens the step; so the copy is set against kernels too.
    kernel_s = facts.variant.split.kernel_s if facts.variant.split else None
    copy_s = graphs.copy_s or 0.0
    outweighs_kernels = copy_s > 50e-6 and copy_s >= 0.4 * (kernel_s or math.inf)
    if not copy_s or (copy_s < 0.15 * facts.compiled_s and not outweighs_kernels):
        return None
    amount = f"{size(graphs.copied_bytes)} of inputs" if graphs.copied_bytes else "the inputs"
    return Finding(
        text=f"CUDA graphs copy {amount} into their own buffers on every step. That takes "
        f"{seconds(copy_s)}, {min(copy_s / facts.compiled_s, 1):.0%} of the step.",
        suggestion=facts.unless_tuned(
            "Use `--mode default`, which reads the inputs where they are."
        ),
    )


def _kernels_at(line: LineTime, kernels: list[Kernel]) -> list[Kernel]:
    where = line.origin.file, line.origin.line
    return [k for k in kernels if any((o.file, o.line) == where for o in k.origins)]


def _unfused_attention(facts: Facts, line: LineTime) -> Finding | None:
    """Report attention that fell back to matrix products, as when its kernel refuses a mask."""
    kernels = _kernels_at(line, facts.variant.kernels)
    products = [kernel for kernel in kernels if kernel.category == "matmul"]
    fused = facts.fused_attention.get((line.origin.file, line.origin.line))
    if fused is None or not products or any(k.category == "attention" for k in kernels):
        return None
    slowest = max(products, key=lambda kernel: kernel.time_s or 0)
    return Finding(
        text=f"Attention lost its fused kernel, at {place(line.origin.file, line.origin.line)}. "
        f"Eager runs `{fused}` in {seconds(line.eager_s)}. Compiled code writes out every score, "
        f"with matrix products ({slowest.shapes}) and a softmax, in about "
        f"{seconds(line.compiled_s)}.",
        suggestion="The usual cause is a mask that the fused kernel refuses, which transformers "
        "makes only when it is compiled. "
        + facts.unless_tuned("`--tune` tries compiling the layers alone, which leaves that out. ")
        + "Or call it with and without `attention_mask`: which is better depends on the versions.",
        origin=line.origin,
    )


def _slower_line(facts: Facts) -> Finding | None:
    variant = facts.variant
    if not facts.lines_are_known or variant.verdict == "inconclusive":
        return None
    line = max(variant.by_line, key=lambda line: line.compiled_s - line.eager_s, default=None)
    least = 0.03 if variant.verdict == "slower" else 0.1
    if line is None or line.compiled_s - line.eager_s < least * facts.compiled_s:
        return None
    kernels = _kernels_at(line, variant.kernels)
    is_compiled = any(kernel.source_id for kernel in kernels)  # an op that stays eager has no code
    if not (is_compiled and 0 < 1.3 * line.eager_s <= line.compiled_s):
        return None
    if attention := _unfused_attention(facts, line):
        return attention
    kernel = max(kernels, key=lambda kernel: kernel.time_s or 0)
    origin = line.origin
    text = (
        f"`{origin.code[:80]}` ({place(origin.file, origin.line)}) got slower: "
        f"{seconds(line.eager_s)} eager, about {seconds(line.compiled_s)} compiled. Its slowest "
        f"kernel is `{kernel.name}` ({kernel.phase}), at {seconds(kernel.time_s or 0)}."
    )
    is_frozen = bool(variant.options.get("freezing"))
    if kernel.category == "convolution" and not (facts.on_gpu or facts.training or is_frozen):
        cure = "Try `--tune`: with freezing, the weights are laid out once, not on every call."
        return Finding(text=text, suggestion=facts.unless_tuned(cure), origin=origin)
    cure = "that part eager with `torch.compiler.disable`."
    if "max-autotune" in (variant.mode or "") or not facts.abilities.autotunes_products:
        return Finding(text=text, suggestion=f"Leave {cure}", origin=origin)
    advice = facts.unless_tuned(f"Try `--mode max-autotune`, or else leave {cure}")
    return Finding(text=text, suggestion=advice, origin=origin)


def _overhead(facts: Facts) -> Finding | None:
    variant = facts.variant
    split = variant.split
    if split is None or split.kernel_s is None or (split.other_s or 0) < 0.4 * facts.compiled_s:
        return None
    if (split.launches or 0) <= 4 and (variant.speedup or 0) < 1.02 and not facts.on_gpu:
        return Finding(
            text=f"The step is too small to gain: its kernels take {seconds(split.kernel_s)}, and "
            f"guards, wrappers and launches take {seconds(split.other_s or 0)} a call.",
            suggestion="Compile a larger piece of the program, or use larger inputs.",
        )
    return None


def _optimizer(facts: Facts) -> Finding | None:
    parts = facts.variant.training
    if parts is None or not parts.optimizer_s:
        return None
    share = parts.optimizer_s / (parts.forward_s + parts.backward_s + parts.optimizer_s)
    if share < 0.25 or facts.tuned:
        return None
    return Finding(
        text=f"The optimizer is not compiled, and takes {share:.0%} of the step.",
        suggestion="Make it with `fused=True`, or use a larger batch."
        if facts.can_fuse_optimizer
        else "Time `optimizer.step()` alone to see what compiling it gives, or use a larger batch.",
    )


def _tf32(facts: Facts) -> Finding | None:
    products_s = sum(k.time_s or 0 for k in facts.variant.kernels if k.category == "matmul")
    if (
        not (facts.tf32_off and facts.abilities.tf32)
        or facts.tuned
        or products_s < 0.3 * facts.compiled_s
        or not products_s
    ):
        return None
    return Finding(
        text=f"TF32 is off, and float32 matrix products take "
        f"{min(products_s / facts.compiled_s, 1):.0%} of the step.",
        suggestion='`torch.set_float32_matmul_precision("high")` speeds up eager and compiled '
        "alike, at some cost in precision. `--tune --max-error 1%` measures that cost.",
    )


def _has_fast_16_bits(facts: Facts) -> bool:
    has_them = facts.abilities.bfloat16 or (facts.abilities.float16 and not facts.training)
    return facts.float32 and has_them and not facts.may_trade_error


def _precision(facts: Facts) -> Finding | None:
    """Suggest ``--max-error`` if float32 products dominate after a search that kept the answer."""
    products = ("matmul", "convolution", "attention")
    products_s = sum(k.time_s or 0 for k in facts.variant.kernels if k.category in products)
    if not (facts.tuned and _has_fast_16_bits(facts)) or products_s < 0.4 * facts.compiled_s:
        return None
    return Finding(
        text="Matrix products, convolutions and attention in float32 take "
        f"{min(products_s / facts.compiled_s, 1):.0%} of the compiled step, and this device has "
        "faster 16-bit ones.",
        suggestion="If a small error will do, add `--max-error 1%`.",
    )


def _memory(facts: Facts) -> Finding | None:
    peak, whole = facts.variant.peak_memory_bytes, facts.abilities.memory_bytes
    if not (facts.training and peak and whole) or facts.has_memory_limit or peak < 0.7 * whole:
        return None
    return Finding(
        text=f"The step's peak, {size(peak)}, is {peak / whole:.0%} of the device's memory.",
        suggestion="`--tune --max-memory 60%` trades some speed for room.",
    )


def _products(facts: Facts) -> Finding | None:
    share = facts.products_s / facts.eager_s if facts.eager_s else 0
    # A gain beyond that limit means that the library calls did change, as freezing changes them.
    is_beyond = (facts.variant.speedup or 0) > 1.05 / min(share or 1, 1)
    if share < 0.5 or is_beyond or (facts.tuned and facts.may_trade_error):
        return None
    share = min(share, 0.99)
    is_autotuned = "max-autotune" in (facts.variant.mode or "")
    options = (
        ["`--mode max-autotune`"] if facts.abilities.autotunes_products and not is_autotuned else []
    )
    options = options if facts.on_gpu or facts.training else ["`--tune`"]
    options += ["`--tune --max-error 1%`"] if _has_fast_16_bits(facts) else []
    advice = f"To change those too, try {' or '.join(options)}."
    fate = "Autotuning gained little on them" if is_autotuned else "They stay library calls"
    return Finding(
        text=f"Matrix products, convolutions and attention take {share:.0%} of eager's time. "
        f"{fate}, so fusing the rest can give about {1 / share:.2f}× at best.",
        suggestion=facts.unless_tuned(
            advice if options else "No mode of the compiler runs them faster on this device."
        ),
    )


def _gain(facts: Facts) -> Finding | None:
    variant, before, after = facts.variant, facts.eager.split, facts.variant.split
    if variant.verdict != "faster" or not (before and after and before.launches and after.launches):
        return None
    kernels_s = (before.kernel_s or 0) - (after.kernel_s or 0)
    suggestion = facts.unless_tuned("`--tune` searches for more.")
    if kernels_s < (facts.eager_s - facts.compiled_s) / 2:
        if (before.other_s or 0) <= (after.other_s or 0):  # the profile does not show the gain
            return None
        left = seconds(after.other_s) if after.other_s else "next to nothing"
        return Finding(
            text="Most of the gain is time outside kernels, in Python and launches: "
            f"{seconds(before.other_s or 0)} became {left}.",
            suggestion=suggestion,
        )
    return Finding(
        text=f"Most of the gain is in the kernels: {seconds(before.kernel_s or 0)} in "
        f"{count(before.launches, 'launch', 'launches')} became {seconds(after.kernel_s or 0)} in "
        f"{after.launches:,}.",
        suggestion=suggestion,
    )


def _loss(facts: Facts) -> Finding | None:
    """Say where a slower step lost its time, when no other rule explains it."""
    variant, eager = facts.variant, facts.eager
    parts: dict[str, tuple[float | None, float | None]] = {}
    if eager.split and variant.split and variant.split.kernel_s is not None:
        parts["outside the kernels, in guards, wrappers and Python"] = (
            eager.split.other_s,
            variant.split.other_s,
        )
        parts["in the kernels"] = eager.split.kernel_s, variant.split.kernel_s
    elif eager.training and variant.training:
        parts["in the forward pass"] = eager.training.forward_s, variant.training.forward_s
        parts["in the backward pass"] = eager.training.backward_s, variant.training.backward_s
    if (variant.speedup or 1) > 0.9 or not parts:
        return None
    where, (before_s, after_s) = max(parts.items(), key=lambda p: (p[1][1] or 0) - (p[1][0] or 0))
    before_s, after_s = before_s or 0.0, after_s or 0.0
    if after_s <= before_s:
        return None
    return Finding(
        text=f"Most of the slowdown is {where}: {seconds(before_s)} became {seconds(after_s)}.",
        suggestion="Keep it eager, or compile a larger piece of the program.",
    )


_OF_ANY = (_wrong_answer, _wrong_other, _failure, _idle_gpu, _graph_break, _recompiles, _unrolled)
_OF_A_SPEED_UP = (
    *(_precision, _cuda_graphs, _slower_line, _overhead, _memory),
    *(_optimizer, _tf32, _products, _gain),
)


def findings(facts: Facts) -> list[Finding]:
    """Apply the rules, most important first, and return up to three findings."""
    rules: list[Callable[[Facts], Finding | None]] = [*_OF_ANY]
    disturbed = is_disturbed(facts.eager) or is_disturbed(facts.variant)
    is_explained = facts.against_eager and not disturbed
    if facts.variant.speedup is not None and facts.variant.backend != NO_BACKEND:
        rules += [_cuda_graphs] if disturbed else _OF_A_SPEED_UP
    if not facts.against_eager:
        rules = [rule for rule in rules if rule not in (_slower_line, _products, _gain)]
    if facts.second_derivative:  # eager gives its time to the forward lines, compiled to `grad`'s
        rules = [rule for rule in rules if rule is not _slower_line]
    found = [finding for rule in rules if (finding := rule(facts))][:_MOST]
    return found or list(filter(None, [_loss(facts) if is_explained else None]))
