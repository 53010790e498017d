"""Handlers for the queues, pipes and events that were there before the repeats.

A repeat sees its own items in a queue, and no other thread does. It takes none of the real ones.
"""

from __future__ import annotations

import queue
import time
from typing import Any

from compile_magic.barrier.attempt import (
    GO_ON,
    Attempt,
    Barrier,
    leaving_out,
    noting_made,
    unless_made,
)
from compile_magic.barrier.left_out import Effect
from compile_magic.barrier.own_run import OwnRun
from compile_magic.barrier.stand_ins import Rule
from compile_magic.compiler.captured import Position

_PATIENCE_S = 2.0
_MOST_CHANNELS = 64


def _note_taken(own_run: OwnRun, _: Position, item: Any, channel: Any, *__: Any) -> None:
    """Note an item taken from a queue or pipe, and hold that so that its id is not reused."""
    channels = own_run.answers.setdefault("channels", [])
    if ("taken", id(channel)) not in own_run.answers and len(channels) < _MOST_CHANNELS:
        channels.append(channel)
    if any(channel is known for known in channels):
        own_run.add(("taken", id(channel)), item)


class _Queues(dict[int, tuple[Any, list[Any]]]):
    """By id, each queue that the repeats have met, and the items that it held then."""

    def __init__(self, barrier: Barrier) -> None:
        self._changes = barrier.changes
        self.fed: set[int] = set()
        """The ids of the queues that the step itself puts into."""

    def _first(self, channel: Any) -> list[Any]:
        if id(channel) not in self:
            self[id(channel)] = channel, _waiting_in(channel)
        return list(self[id(channel)][1])

    def items_of(self, channel: Any) -> list[Any]:
        return self._changes.changing(("queue", id(channel)), lambda: self._first(channel))


def _waiting_in(channel: Any) -> list[Any]:
    if not isinstance(channel, queue.Queue):
        return []
    with channel.mutex:
        return list(channel.queue)


def _put(attempt: Attempt, channel: Any, /, *args: Any, **kwargs: Any) -> None:
    attempt.leave_out(Effect.MESSAGE)
    queues = attempt.barrier.tool(_Queues)
    queues.fed.add(id(channel))
    queues.items_of(channel).append(next(iter([*args, *kwargs.values()])))


def _next_in(channel: Any, items: list[Any]) -> Any:
    if isinstance(channel, queue.PriorityQueue):
        return items.pop(min(range(len(items)), key=items.__getitem__))
    return items.pop(-1 if isinstance(channel, queue.LifoQueue) else 0)


def _get(attempt: Attempt, channel: Any, block: bool = True, timeout: float | None = None) -> Any:
    queues, source = attempt.barrier.tool(_Queues), ("taken", id(channel))
    block = block and attempt.original.__name__ != "get_nowait"
    items, answers = queues.items_of(channel), attempt.barrier.own_run.answers
    if block and answers.get(source) and not (items and id(channel) in queues.fed):
        attempt.leave_out(Effect.MESSAGE)
        return attempt.next_answer(source, Effect.MESSAGE)
    if items:
        return _next_in(channel, items)
    if not block:
        raise queue.Empty
    end = time.monotonic() + min(timeout or _PATIENCE_S, _PATIENCE_S)
    while not (coming := _waiting_in(channel)) and time.monotonic() < end:
        time.sleep(0.005)
    if coming:  # from now on the same one, with no wait
        answers[source] = coming[:1]
    elif timeout is not None:
        raise queue.Empty
    return attempt.next_answer(source, Effect.MESSAGE)


def _count(attempt: Attempt, channel: Any) -> int | bool:
    count, name = len(attempt.barrier.tool(_Queues).items_of(channel)), attempt.original.__name__
    if name == "full":
        return bool(0 < getattr(channel, "maxsize", 0) <= count)
    return count if name == "qsize" else not count


def _receive(attempt: Attempt, pipe: Any, /, *_: Any) -> Any:
    attempt.leave_out(Effect.MESSAGE)
    return attempt.next_answer(("taken", id(pipe)), Effect.MESSAGE)


def _nothing(attempt: Attempt, /, *_: Any, **__: Any) -> None:
    """Skip ``task_done`` and ``join``: no other thread has been given anything to finish."""


def _wait(attempt: Attempt, event: Any, timeout: float | None = None) -> Any:
    """End an untimed wait at once if a message was left out: no answer would ever come."""
    has_asked = any(effect is Effect.MESSAGE for effect, _ in attempt.barrier.met)
    return True if has_asked and timeout is None else GO_ON


_OF_THREADS = ("queue:Queue", "queue:SimpleQueue")
_OF_PROCESSES = ("multiprocessing.queues:Queue", "multiprocessing.queues:SimpleQueue")
_JOINABLE = "multiprocessing.queues:JoinableQueue"
_PIPE = "multiprocessing.connection:Connection"
_EVENTS = ("threading:Event", "multiprocessing.synchronize:Event")
_QUEUES = (*_OF_THREADS, *_OF_PROCESSES)
_MESSAGE = leaving_out(Effect.MESSAGE)


def _new_simple_queue(attempt: Attempt, executor: Any, /, *args: Any, **kwargs: Any) -> None:
    """Note a new executor and its parts as a repeat's: ``SimpleQueue`` has no ``__init__``."""
    attempt.original(executor, *args, **kwargs)
    for value in (executor, *vars(executor).values()):
        attempt.barrier.note_made(value)


OWN_RUN_RULES = (
    *(Rule(kind, "get", _note_taken) for kind in _QUEUES),
    Rule(_PIPE, "recv recv_bytes", _note_taken),
)
RULES = (
    *(Rule(kind, "__init__", noting_made) for kind in ("queue:Queue", "threading:Event")),
    Rule("concurrent.futures.thread:ThreadPoolExecutor", "__init__", _new_simple_queue),
    *(Rule(kind, "put put_nowait", unless_made(_put)) for kind in (*_QUEUES, _JOINABLE)),
    *(Rule(kind, "get get_nowait", unless_made(_get)) for kind in _QUEUES),
    *(Rule(kind, "qsize empty full", unless_made(_count)) for kind in _QUEUES),
    *(Rule(kind, "task_done join", unless_made(_nothing)) for kind in ("queue:Queue", _JOINABLE)),
    Rule(_PIPE, "send send_bytes", _MESSAGE),
    Rule(_PIPE, "recv recv_bytes", _receive),
    *(Rule(kind, "set clear", unless_made(_MESSAGE)) for kind in _EVENTS),
    *(Rule(kind, "wait", unless_made(_wait)) for kind in _EVENTS),
)
