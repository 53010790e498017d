"""Put the result of the accuracy check into words."""

from __future__ import annotations

import collections
from dataclasses import replace

from compile_magic.measure.checked import (
    Agreement,
    Check,
    Deviation,
    Draws,
    Gap,
    Judgement,
    Terms,
    Value,
)
from compile_magic.report.model import Accuracy, OutputCheck
from compile_magic.report.units import count, percent
from compile_magic.settings.backends import traits_of

_MOST_LISTED = 400
_SECOND_COMPILE = "compile for the check alone (`--no-random-check` skips it)"
_REASONS = {
    Judgement.WITHIN_ROUNDING: "Within what rounding explains.",
    Judgement.WITHIN_BOUND: "Within `--max-error`.",
    Judgement.AT_NEARBY_WEIGHTS: "Rounding crossed a corner, such as ReLU's: it matches at "
    "weights 0.1% away.",
    Judgement.ZEROS_FOR_NONE: "It is zeros, where eager leaves None.",
    Judgement.EMPTY: "It is empty.",
    Judgement.NOT_FINITE: "It is all NaN or infinite, in eager too.",
    Judgement.ALL_ROUNDING: "Rounding outweighs it, in eager too.",
    Judgement.OVERFLOWS: "It overflows in eager.",
    Judgement.VARIES: "It differs from call to call, in eager too.",
    Judgement.UNWRITTEN: "It holds only what `torch.empty` left in it.",
    Judgement.RANDOM: "It depends on random draws, which are not eager's.",
    Judgement.ONLY_EAGER: "Only eager gives it.",
    Judgement.ONLY_COMPILED: "Only the compiled code gives it.",
    Judgement.BECAME: "Eager gives {}, and the compiled code {}.",
    Judgement.DETACHED: "It has no gradient function, so a backward pass stops there.",
    Judgement.ALIASES: "It shares memory with `{}`, and eager's does not.",
    Judgement.NO_LONGER_ALIASES: "Eager's shares memory with `{}`, and this is a copy.",
    Judgement.OVERWRITTEN: "The next call overwrites it.",
    Judgement.CLOBBERED: "The compiled code writes to it, and eager does not.",
    Judgement.NAN_DIFFERS: "NaN or infinity differs at {:,} of its places.",
    Judgement.DIFFERS: "{:,} of {:,} values differ.",
    Judgement.BEYOND_ROUNDING: "It is off by {:.2g}, where rounding explains {:.2g}.",
    Judgement.SCALED: "Its scale is off by {:+.1%}, which rounding does not explain.",
    Judgement.STALE: "It does not follow a change to the weights.",
    Judgement.NEVER_VARIES: "Eager's depends on the random seed, and this does not.",
    Judgement.OTHER_DISTRIBUTION: "Its random values have another distribution than eager's.",
    Judgement.OTHER_MASK: "The backward pass uses another random mask than the forward pass.",
}
_GAPS = {
    Gap.CHECK_FAILED: "The check itself failed, though the compiled step runs ({}).",
    Gap.SECOND_COMPILE_FAILED: f"The second {_SECOND_COMPILE} failed: {{}}",
    Gap.LATER_CALL_FAILED: "The compiled code fails in a later step, where eager does not ({}).",
    Gap.TIMED_CODE_NOT_REACHED: "Given eager's inputs, no call ran the code that was timed.",
    Gap.GRAPH_NOT_REACHED: "Given eager's inputs, no call ran one of the graphs that were timed.",
}
_ON_TIMED_CODE = (
    "The timed code draws other random numbers, with eager's distribution. "
    "Its values are from a second"
)
_DRAWS = {
    Draws.EAGERS: "It draws the same random numbers as eager.",
    Draws.SECOND_COMPILE: f"{_ON_TIMED_CODE} {_SECOND_COMPILE}, with eager's draws.",
    Draws.DROPOUT_OFF: f"{_ON_TIMED_CODE} {_SECOND_COMPILE}, with dropout off.",
}
_BY_NUMBERS = (Judgement.DIFFERS, Judgement.BEYOND_ROUNDING, Judgement.SCALED)


def _reason(value: Value) -> str | None:
    if value.result is Judgement.CLOSE:
        return None
    text = _REASONS[value.result].format(*value.details)
    where = [f"step {value.step} in a row"] if value.step > 1 else []
    where += [f"call {value.call}"] if value.call > 1 else []
    shows_late = where and value.result.passed is False
    return f"{text} That shows in {', '.join(where)}." if shows_late else text


def faults(check: Check) -> list[Value]:
    return [value for value in check.values if value.result.passed is False]


def _unchecked(check: Check, *, random_check: bool) -> str:
    if check.gap is not None:
        return _GAPS[check.gap].format(check.error)
    if check.draws is Draws.SKIPPED:
        why = ", and `--no-random-check` skips the compile that shows its values"
        return f"It draws other random numbers than eager{why * (not random_check)}."
    doubts = [value for value in check.values if value.result is Judgement.RANDOM]
    untold = (g for g in check.evidence if not any(value.result.passed for value in g))
    first = next(iter(doubts or next(untold)), None)
    return (
        f"{first.name}: {_reason(first)}"
        if first
        else "The compiled code returns no tensor to compare."
    )


def _matched(check: Check) -> str:
    results = collections.Counter(value.result for value in check.values if value.dtype)
    right = sum(number for result, number in results.items() if result.passed)
    text = (
        f"{count(right, 'value matches', 'values match')} eager's in {count(check.calls, 'call')}"
    )
    text += f" of {check.steps} steps in a row" if check.steps > 1 else ""
    if check.sampled is not None:
        text += " ({:,} of the {:,} calls of a step, with each graph)".format(*check.sampled)
    if rounded := results[Judgement.WITHIN_ROUNDING]:
        text += f", {rounded:,} within what rounding explains"
    if bounded := results[Judgement.WITHIN_BOUND]:
        text += f", {bounded:,} within `--max-error`"
    if nearby := results[Judgement.AT_NEARBY_WEIGHTS]:
        text += f", {nearby:,} at weights 0.1% away"
    untold = sum(value.result.passed is None for value in check.values)
    text += f"; {untold:,} cannot be told." if untold else "."
    return (
        f"{text} The next step could not be run ({check.stopped_by})." if check.stopped_by else text
    )


def reason_of(check: Check, *, random_check: bool = True) -> str:
    if wrong := faults(check):
        verb = "differs" if len(wrong) == 1 else "differ"
        lead = f"{len(wrong):,} of {count(len(check.values), 'value')} {verb} from eager's."
        how = {
            Draws.SECOND_COMPILE: f" That is in a second {_SECOND_COMPILE}.",
            Draws.DROPOUT_OFF: f" That is in a second {_SECOND_COMPILE}, with dropout off.",
        }.get(check.draws, "")
        return f"{lead} {wrong[0].name}: {_reason(wrong[0])}{how}"
    if check.passed is False:
        return "The values on another rank differ from eager's."
    if check.passed is None:
        return _unchecked(check, random_check=random_check)
    return f"{_matched(check)} {_DRAWS.get(check.draws, '')}".strip()


def accuracy_of(check: Check | None, *, random_check: bool = True) -> Accuracy | None:
    if check is None:
        return None
    listed = list(check.values)
    if len(listed) > _MOST_LISTED:
        listed.sort(key=lambda value: value.result.passed is not False)
    errors = [value.max_abs_error for value in listed if value.max_abs_error is not None]
    outputs = [
        OutputCheck(
            name=value.name,
            passed=value.result.passed,
            dtype=value.dtype,
            shape=None if value.shape is None else list(value.shape),
            max_abs_error=value.max_abs_error,
            relative_error=value.relative_error,
            reason=_reason(value),
        )
        for value in listed[:_MOST_LISTED]
    ]
    return Accuracy(
        passed=check.passed,
        max_abs_error=max(errors, default=None),
        outputs=outputs,
        reason=reason_of(check, random_check=random_check),
        calls_checked=check.sampled and check.sampled[0],
        calls_made=check.sampled and check.sampled[1],
    )


def with_deviation(accuracy: Accuracy | None, found: Deviation | None) -> Accuracy | None:
    """Add the error against the cell as typed, for a variant that changes the answer on purpose."""
    if accuracy is None or found is None or not accuracy.passed:
        return accuracy
    text = f"Against the cell as typed, its relative RMS error is {percent(found.error)}"
    text += ", run eagerly with dropout off." if found.is_uncompiled else "."
    if (same := found.agreement) is not None:
        text += f" {agreement_text(same).capitalize()}."
    reason = f"{text} Against the same changes run eagerly: {accuracy.reason}"
    return replace(accuracy, traded_error=found.error, reason=reason)


def with_tokens(accuracy: Accuracy | None, found: Deviation | None) -> Accuracy | None:
    """Say so if rounding flipped a generated token, in a variant meant to keep the answer."""
    if accuracy is None or not accuracy.passed or not (same := flipped_tokens(found)):
        return accuracy
    text = (
        f"Left to choose its own, it has {agreement_text(same)} as the cell's: "
        "rounding flipped one, and all that follow depend on it."
    )
    return replace(accuracy, reason=f"{accuracy.reason} {text}")


def flipped_tokens(found: Deviation | None) -> Agreement | None:
    same = found.agreement if found and not found.is_uncompiled else None
    return same if same and same.terms is Terms.TOKENS and same.same < same.total else None


def agreement_text(agreement: Agreement) -> str:
    same, total = agreement.same, agreement.total
    if agreement.terms is Terms.TOKENS:
        return "the same tokens" if same == total else f"{same:,} of {total:,} tokens the same"
    return "the same top class" + (f" in {same:,} of {total:,} rows" if same < total else "")


def advice_on(check: Check, backend: str, *, is_located: bool) -> str:
    """What to try after a wrong answer. Tolerances mend only a difference in the numbers."""
    stages = (
        ""
        if is_located or not traits_of(backend).uses_dynamo
        else "Add `--locate` to find the line, and a way round."
    )
    if not all(v.result in _BY_NUMBERS and (v.relative_error or 0) < 0.1 for v in faults(check)):
        return stages
    if check.drops_casts and backend == "inductor" and not is_located:
        stages += (
            " Inductor leaves out casts between fused ops: "
            "`--option emulate_precision_casts=True` keeps them."
        )
    return f"{stages} If this error will do, set `--rtol` and `--atol`.".strip()


def zero_gradients(check: Check) -> str | None:
    names = [
        v.name.removesuffix(".grad") for v in check.values if v.result is Judgement.ZEROS_FOR_NONE
    ]
    if not names:
        return None
    which = f"`{names[0]}`" + (f" and {len(names) - 1:,} more get" if names[1:] else " gets")
    return (
        f"{which} a gradient of zeros where eager leaves None, because the loss does not use one "
        "of the outputs. An optimizer skips None but not zeros, so weight decay and momentum now "
        "apply there. Freeze that part, or do not return the unused output."
    )
