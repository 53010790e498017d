"""Find out who writes what the step shares with another thread.

Threads cannot be paused. So the step runs a few times, with pauses around it: what changes in a
pause is a thread's. If that also changes at the same instant of each run, the step writes it too.
A thread may write too rarely to be seen, so nothing is the step's alone that its code could write.
"""

from __future__ import annotations

import collections
import operator
import sys
import time
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from compile_magic.runtime import interrupts
from compile_magic.runtime.user_code import is_users
from compile_magic.state.checksums import checksum, smallest_within
from compile_magic.state.contents import Contents
from compile_magic.state.reach import Variables, key_of
from compile_magic.state.records import Record, entry_records, records_of
from compile_magic.state.threads import WHOLE, Sharing

RUNS = 4
_PAUSE_S = 0.3
_INSTANT_S = 2e-3
_MOST_TENSOR_BYTES = 2**28


@dataclass(eq=False)
class _Piece:
    holder: Any
    key: Any
    first: Record
    latest: Record
    moves_in_runs: bool = False
    moves_in_pauses: bool = False
    instants: list[dict[Any, float]] = field(default_factory=list)
    """For each run, the stretches of the step in which it changed, and how long they took."""

    def moved(self) -> bool:
        if has_moved := self.latest.changed():
            self.latest = self.latest.renewed()
        return has_moved

    @property
    def keeps_time_with_the_step(self) -> bool:
        places = set.intersection(*map(set, self.instants)) if len(self.instants) > 1 else ()
        return any(min(run[place] for run in self.instants) < _INSTANT_S for place in places)


def _pieces(sharing: Sharing, objects: Sequence[Any]) -> Iterator[_Piece]:
    for value in filter(sharing.holds, objects):
        records: list[tuple[Any, Record]]
        if isinstance(value, torch.Tensor):
            records = [(WHOLE, Record(value, checksum, lambda *_: None, operator.eq))]
            records *= not isinstance(value, torch.nn.Parameter)
        elif isinstance(value, Variables | dict):
            records = [
                pair for pair in entry_records(value) if sharing.leaves_alone(value, pair[0])
            ]
        else:
            records = [(WHOLE, record) for record in records_of(value)][:1]
        yield from (_Piece(value, key, record, record) for key, record in records)


def _pause(pieces: list[_Piece], seconds: float) -> None:
    interrupts.allowed(lambda: time.sleep(seconds))
    for piece in pieces:
        piece.moves_in_pauses |= piece.moved()


def _run(pieces: list[_Piece], run: Callable[[], object]) -> None:
    """Run the step, checking the pieces that a thread writes after each call in user code."""
    watched = [piece for piece in pieces if piece.moves_in_pauses]
    visits: collections.Counter[Any] = collections.Counter()
    since = time.perf_counter()

    def look(frame: types.FrameType, event: str, _: Any) -> None:
        nonlocal since
        if any(at and is_users(at.f_code.co_filename) for at in (frame, frame.f_back)):
            visits[place := (frame.f_code, frame.f_lasti, event)] += 1
            took_s = time.perf_counter() - since
            for piece in filter(_Piece.moved, watched):
                piece.instants[-1][place, visits[place]] = took_s
            since = time.perf_counter()

    for piece in watched:
        piece.moved()
        piece.instants.append({})
    outer = sys.getprofile()
    sys.setprofile(look if watched else outer)
    try:
        interrupts.allowed(run)
    finally:
        sys.setprofile(outer if callable(outer) else None)
        for piece in pieces:
            piece.moves_in_runs |= piece.moved()


def shares_any(sharing: Sharing, objects: Sequence[Any]) -> bool:
    return next(_pieces(sharing, objects), None) is not None


def settle(
    sharing: Sharing, objects: Sequence[Any], run: Callable[[], object]
) -> list[tuple[Any, Any]]:
    """Note in ``sharing`` what the step alone writes, and put that back. Give what both write."""
    pieces = list(_pieces(sharing, objects))
    held = (piece.holder for piece in pieces if isinstance(piece.holder, torch.Tensor))
    (contents := Contents()).save(smallest_within(held, _MOST_TENSOR_BYTES))
    try:
        _pause(pieces, _PAUSE_S)
        start = time.perf_counter()
        for _ in range(RUNS):
            try:
                _run(pieces, run)
            except Exception:  # steps in a row may run into a limit
                break
        spent_s = time.perf_counter() - start
        if any(piece.moves_in_runs and not piece.moves_in_pauses for piece in pieces):
            _pause(pieces, max(_PAUSE_S, spent_s / RUNS, min(4 * spent_s, 2.0)))
    finally:
        moved = [piece for piece in pieces if piece.moves_in_runs and not piece.moves_in_pauses]
        own = [piece for piece in moved if not sharing.writes.may_write(piece.holder, piece.key)]
        contents.within(p.holder for p in own if isinstance(p.holder, torch.Tensor)).restore()
        for piece in own:
            piece.first.restore()
            sharing.steps.setdefault(key_of(piece.holder), {})[piece.key] = piece.first
    both = (p for p in pieces if p.keeps_time_with_the_step or (p in moved and p not in own))
    return [(piece.holder, piece.key) for piece in both]
