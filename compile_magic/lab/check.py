"""One round of the check: the edit runs, then the original, from the same bytes."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import torch

from compile_magic.accuracy.structure import Pair
from compile_magic.accuracy.values import Tolerance, Yardstick, against_eager
from compile_magic.compiler.inductor.editable import Use
from compile_magic.errors import first_line
from compile_magic.lab import inputs as filling
from compile_magic.lab.arena import Arena, Slab, same
from compile_magic.lab.inputs import bits
from compile_magic.measure.checked import Judgement, Kind
from compile_magic.measure.tried import Compared, Fault, Harm, Inputs

_GLIMPSE = 257
_LINGER_S = 0.01
_NUDGES = 2


class Harmed(Exception):
    def __init__(self, fault: Fault) -> None:
        super().__init__(fault)
        self.fault = fault


@contextlib.contextmanager
def blaming_the_edit(inputs: Inputs | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = error.__cause__ or error
        fault = Fault(harm=Harm.RAISES, message=first_line(cause), detail=str(cause), inputs=inputs)
        raise Harmed(fault) from None


def _threads() -> set[str]:
    try:
        return set(os.listdir("/proc/self/task"))
    except OSError:
        return set()


@dataclass(frozen=True)
class _Difference:
    """The elements of one buffer that either kernel changed."""

    slab: Slab
    places: torch.Tensor | None
    """A mask of the changed elements, or None if all of them changed."""
    pair: Pair


def _at(values: torch.Tensor, places: torch.Tensor | None) -> torch.Tensor:
    """The values at ``places``. Booleans come as bytes: a poisoned one is not true or false."""
    picked = bits(values) if places is None else bits(values)[places]
    return picked if values.dtype == torch.bool else picked.view(values.dtype)


def _last_place_forgiven(pair: Pair) -> Pair:
    """Excuse a narrow type's last place, as the least change in float32 may round the other way."""
    if not pair.expected.is_floating_point() or pair.expected.element_size() > 2:
        return pair
    actual, expected = pair.actual.float(), pair.expected.float()
    is_near = (actual - expected).abs() <= expected.abs() * torch.finfo(pair.expected.dtype).eps
    return replace(pair, actual=torch.where(is_near, expected, actual).to(pair.actual.dtype))


class EditCheck:
    def __init__(
        self,
        arena: Arena,
        original: Callable[[], object],
        edit: Callable[[], object],
        synchronize: Callable[[], None],
        tolerance: Tolerance,
    ) -> None:
        self._arena, self._original, self._edit = arena, original, edit
        self._synchronize, self._tolerance = synchronize, tolerance
        self.left_threads = False

    def run_edit(self, inputs: Inputs) -> dict[Slab, torch.Tensor]:
        """Run the edit on a saved arena, and copy each slab it may have changed. Raises Harmed.

        The first copies are queued straight behind it, as the model's next kernel would be.
        """
        slabs, threads = self._arena.slabs, _threads()
        written = [slab for slab in slabs if slab.buffer.use is not Use.READS]
        spreads = [slab.inside[:: len(slab.inside) // _GLIMPSE | 1] for slab in written]
        glimpses = [spread.clone() for spread in spreads]
        with blaming_the_edit(inputs):
            self._edit()
            for glimpse, spread in zip(glimpses, spreads, strict=True):
                glimpse.copy_(spread)
            # A GPU's driver starts threads of its own.
            self.left_threads |= bool(_threads() - threads) and all(s.bytes.is_cpu for s in slabs)
        after = {slab: slab.bytes.clone() for slab in written}
        with blaming_the_edit(inputs):
            self._synchronize()
        time.sleep(_LINGER_S)
        late = [s for s, a, b in zip(written, glimpses, spreads, strict=True) if not a.equal(b)]
        late += [slab for slab, copy in after.items() if not same(copy, slab.bytes)]
        if late:
            raise Harmed(Fault(harm=Harm.WRITES_LATE, buffer=late[0].buffer.name, inputs=inputs))
        for slab in slabs:
            if (offset := slab.overrun()) is not None:
                fault = Fault(harm=Harm.WRITES_OUTSIDE, buffer=slab.buffer.name, inputs=inputs)
                raise Harmed(replace(fault, offset_bytes=offset))
            if slab not in after and not same(slab.before, slab.bytes):
                after[slab] = slab.bytes.clone()
        return after

    def compare(self, inputs: Inputs, after: Mapping[Slab, torch.Tensor]) -> list[Compared]:
        """Run the original from the saved bytes, and judge what the edit left. Raises Harmed."""
        for slab in after:
            slab.bytes.copy_(slab.before)
        self._original()
        found: list[Compared] = []
        differing: dict[int, _Difference] = {}
        for slab in self._arena.slabs:
            start, end = slab.before, after.get(slab, slab.before)
            is_same = same(end, slab.bytes)
            if slab.buffer.use is Use.SCRATCH or (is_same and (end is start or same(start, end))):
                continue
            was = bits(slab.values(start))
            by_original, by_edit = bits(slab.values()) != was, bits(slab.values(end)) != was
            if slab.buffer.use in (Use.READS, Use.UNKNOWN) and not by_original.any():
                raise Harmed(Fault(harm=Harm.CHANGES_INPUT, buffer=slab.buffer.name, inputs=inputs))
            either = by_original | by_edit
            written = int(either.count_nonzero())
            places = None if written == len(either) else either
            actual, expected = _at(slab.values(end), places), _at(slab.values(), places)
            if is_same:  # a spread then shows as well as the whole whether they are numbers
                actual = expected = expected[:: len(expected) // 2**16 | 1]
            pair = Pair(slab.buffer.name, Kind.OUTPUT, actual, expected)
            value, _ = against_eager(pair, self._tolerance)
            if value.result.passed is False and not self._tolerance.is_given:
                kept = replace(pair, expected=expected.clone())
                differing[len(found)] = _Difference(slab, places, kept)
            found.append(
                Compared(
                    value=replace(value, dtype=slab.buffer.dtype, shape=slab.buffer.shape),
                    inputs=inputs,
                    written=written,
                    skipped=written - int(by_edit.count_nonzero()),
                    extra=written - int(by_original.count_nonzero()),
                )
            )
        return self._allowing_for_rounding(found, differing) if differing else found

    def _allowing_for_rounding(
        self, found: list[Compared], differing: dict[int, _Difference]
    ) -> list[Compared]:
        """Judge again, by how far the original moves when its inputs move by their last place."""
        yardsticks = {
            index: Yardstick(_last_place_forgiven(item.pair), found[index].value, None)
            for index, item in differing.items()
        }
        for _ in range(_NUDGES):
            self._arena.restore()
            filling.nudge(self._arena)
            with contextlib.suppress(RuntimeError):  # a float may be on its way to being an index
                self._original()
                for index, item in differing.items():
                    yardsticks[index].add(_at(item.slab.values(), item.places), 0.0)
        return [
            replace(item, value=yardsticks[index].judged()) if index in yardsticks else item
            for index, item in enumerate(found)
        ]


def worst_of_each(compared: Iterable[Compared]) -> list[Compared]:
    """Each buffer's worst round. One that cannot be told, as where all is NaN, ranks last."""

    def badness(item: Compared) -> tuple[int, bool, float]:
        value = item.value
        rank = {None: 0, True: 1, False: 2}[value.result.passed]
        return rank, value.result is not Judgement.CLOSE, value.relative_error or 0.0

    by_name: dict[str, list[Compared]] = {}
    for item in compared:
        by_name.setdefault(item.value.name, []).append(item)
    found = []
    for rounds in by_name.values():
        worst = max(rounds, key=badness)
        if worst.value.result.passed:  # the largest error may be another round's
            peak = max(item.value.max_abs_error or 0.0 for item in rounds)
            worst = replace(worst, value=replace(worst.value, max_abs_error=peak))
        found.append(worst)
    return found
