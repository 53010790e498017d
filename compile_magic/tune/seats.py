"""Where trials run: in workers that can be ended at any moment, or else in this process."""

from __future__ import annotations

import collections
import functools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from compile_magic.benchmark.experiment import Experiment
from compile_magic.benchmark.sending import (
    CannotBeSent,
    Parcel,
    import_ahead,
    libraries_of,
    unpacked,
)
from compile_magic.errors import CompileMagicError
from compile_magic.runtime.progress import RunStage, Update
from compile_magic.tune.trials import Found, Trials
from compile_magic.workers.channel import Channel
from compile_magic.workers.pool import POLL_S, Pool
from compile_magic.workers.worker import Lost, Worker

Request = Callable[[Trials], Iterator[Found]]


@dataclass(eq=False)
class Seat:
    """A place for one request at a time."""

    worker: Worker | None = None
    is_ready: bool = True
    since_s: float | None = None
    """When it got the request that it is busy with, by ``time.monotonic``."""
    held: set[str] = field(default_factory=set)
    """The labels of the variants that it has compiled."""
    stage: RunStage | None = None
    """How far its request has come."""

    @property
    def is_idle(self) -> bool:
        return self.is_ready and self.since_s is None

    @property
    def busy_s(self) -> float:
        """Less the time for which it was paused."""
        since_s = time.monotonic() if self.since_s is None else self.since_s
        return self.worker.active_s(since_s) if self.worker else time.monotonic() - since_s


Event = tuple[Seat, Found | Lost | None]
"""An answer; the loss of the seat; or None, which says that its request is done."""


class InThisProcess:
    """One seat, whose requests are done by the time that they have been made."""

    count, start_s = 1, 0.0
    is_protected = False

    def __init__(self, experiment: Experiment) -> None:
        self._trials = Trials(experiment, experiment.eager.measured.peak_memory_bytes)
        self._events: collections.deque[Event] = collections.deque()
        self.seats = [Seat()]

    def submit(self, seat: Seat, request: Request) -> None:
        seat.since_s = time.monotonic()
        for found in request(self._trials):
            self._events.append((seat, found))
        self._events.append((seat, None))

    def event(self, timeout_s: float = POLL_S) -> Event | None:
        return self._events.popleft() if self._events else None

    def end(self, seat: Seat) -> None:
        """Give up a request."""
        seat.since_s = None

    retire = end

    def fill(self, count: int | None = None) -> None:
        """Start seats in place of those that were lost."""


def _serve(libraries: list[str], eager_peak_bytes: int | None, channel: Channel) -> Exception:
    """A worker's job. Once it has its parcel, it sends None whenever it awaits a request."""

    def progress(update: Update) -> None:
        channel.send(replace(update, phase=None))

    import_ahead(libraries)
    try:
        with unpacked(channel.receive(), progress) as (experiment, _):
            trials = Trials(experiment, eager_peak_bytes, channel.alone, lambda: channel.paused_s)
            while True:
                trials.release_memory()
                channel.send(None)
                for found in channel.receive()(trials):
                    channel.send(found)
    except (CannotBeSent, CompileMagicError) as error:
        return CannotBeSent(str(error))


class InWorkers:
    """They can start before they have the step. Raises CannotBeSent if it does not work there."""

    is_protected = True

    def __init__(self, experiment: Experiment, pool: Pool, count: int) -> None:
        peak_bytes = experiment.eager.measured.peak_memory_bytes
        self._job = functools.partial(_serve, libraries_of(experiment), peak_bytes)
        self._parcel: Parcel | None = None
        self._pool, self.count, self._progress = pool, count, experiment.progress
        self.seats: list[Seat] = []
        self.start_s = math.inf
        """The least that a worker has taken to be ready."""

    def fill(self, count: int | None = None) -> None:
        while len(self.seats) < (count or self.count):
            self.seats.append(Seat(worker := self._pool.start(self._job), is_ready=False))
            if self._parcel is not None:
                worker.send(self._parcel)

    def deliver(self, parcel: Parcel) -> None:
        """Give the step to the workers that have started, and to all later ones."""
        self._parcel = parcel
        for worker in self._pool.workers:
            worker.send(parcel)

    def close(self) -> None:
        self._pool.close()

    def submit(self, seat: Seat, request: Request) -> None:
        seat.since_s, seat.stage = time.monotonic(), None
        if seat.worker is not None:
            seat.worker.send(request)

    def end(self, seat: Seat) -> None:
        self.seats.remove(seat)
        if seat.worker in self._pool.workers:
            self._pool.stop(seat.worker)

    def retire(self, seat: Seat) -> None:
        """End one, and start none in its place."""
        self.end(seat)
        self.count = min(self.count - 1, len(self.seats))

    def event(self, timeout_s: float = POLL_S) -> Event | None:
        if (received := self._pool.receive(timeout_s)) is None:
            return None
        worker, message = received
        seat = next(seat for seat in self.seats if seat.worker is worker)
        if isinstance(message, Update):
            seat.stage = message.stage
            if seat.is_ready:
                self._progress(message)
            return None
        if isinstance(message, Lost | CannotBeSent):
            self.end(seat)
            if not seat.is_ready:  # perhaps for want of memory
                self.count -= 1
            if not self.count or (isinstance(message, CannotBeSent) and self.start_s == math.inf):
                raise CannotBeSent(str(message).rstrip("."))
            return seat, message if isinstance(message, Lost) else Lost(1, str(message))
        if not seat.is_ready:
            seat.is_ready, self.start_s = True, min(self.start_s, worker.active_s(worker.start_s))
            return None
        return seat, message


def request(method: Callable[..., Iterator[Found]], *arguments: Any) -> Request:
    """A call of one of the methods of ``Trials``, which can be sent to a worker."""
    return functools.partial(_call, method, arguments)


def _call(
    method: Callable[..., Iterator[Found]], arguments: Any, trials: Trials
) -> Iterator[Found]:
    return method(trials, *arguments)
