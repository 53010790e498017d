"""Agree with the other ranks of a distributed run, and never wait for one that is gone.

Ranks talk through the process group's key-value store, not through collectives, so they stay out
of the way of the step's own. Each rank beats a counter there; a thread watches the others'.
"""

from __future__ import annotations

import contextlib
import itertools
import pickle
import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any, TypeVar

import torch.distributed as dist

from compile_magic.compiler import process_group
from compile_magic.errors import RankError, first_line
from compile_magic.runtime import interrupts
from compile_magic.runtime.ranks import Ranks

T = TypeVar("T")
_RUNS = itertools.count()
_FAILED = "failed"


def _started(function: Callable[..., T], *args: Any) -> futures.Future[T]:
    """Call the store on a thread that can be left behind: a frozen host never answers."""
    future: futures.Future[T] = futures.Future()

    def work() -> None:
        try:
            future.set_result(function(*args))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future


class Peers(Ranks):
    """This process's view of the other ranks."""

    def __init__(self, timeout_s: float) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._timeout_s = timeout_s
        self._prefix = f"compile_magic/{next(_RUNS)}"
        self._store = process_group.store(self._prefix)
        self._turn = 0
        self._stop = threading.Event()
        self.problem: str | None = None

    def _exchange(self, turn: int, message: bytes, patience_s: float) -> list[bytes]:
        keys = [f"{turn}/{rank}" for rank in range(self.size)]
        start = time.monotonic()
        self._store.set(keys[self.rank], message)
        while not self._store.check(keys):
            waited_s = time.monotonic() - start
            if waited_s > patience_s or self._stop.wait(min(waited_s / 20, 0.05)):
                raise RankError("The other ranks went on without this one.")
        messages: list[bytes] = self._store.multi_get(keys)
        self._store.delete_key(f"{turn - 2}/{self.rank}")
        return messages

    def gather(self, value: T, *, patience_s: float | None = None) -> list[T]:
        self._turn += 1
        message = pickle.dumps((patience_s is not None, value))
        exchange = _started(self._exchange, self._turn, message, patience_s or float("inf"))
        while not interrupts.allowed(lambda: futures.wait([exchange], 0.2).done):
            if self.problem:
                raise RankError(self.problem)
        try:
            answers = [pickle.loads(item) for item in exchange.result()]
        except dist.DistError as error:
            raise RankError(self.problem or _STORE_GONE) from error
        if len({failing for failing, _ in answers}) > 1:
            rank, text = next((r, text) for r, (failing, text) in enumerate(answers) if failing)
            raise RankError(f"Rank {rank} failed, so all ranks stop. {text}")
        return [item for _, item in answers]

    def leave_unless_all_fail(self, error: BaseException) -> None:
        try:
            self.gather(first_line(error), patience_s=min(self._timeout_s, 10))
        except RankError as alone:
            if self.problem or self.lost_connection(error):
                raise RankError(self.problem or _peer_gone(error)) from error
            raise RankError(f"Rank {self.rank} failed alone. {first_line(error)}") from alone

    @staticmethod
    def lost_connection(error: BaseException) -> bool:
        return any(words in str(error) for words in ("by peer", "Connection closed", "NCCL"))

    def announce(self, error: BaseException) -> None:
        """Tell the other ranks of an error. If one of them failed first, that is the cause."""
        text = f"Rank {self.rank} stopped, so all ranks stop. {first_line(error)}"
        text = str(error) if isinstance(error, RankError) else text
        with contextlib.suppress(dist.DistError, TimeoutError):
            first = _started(self._store.compare_set, _FAILED, "", text).result(2).decode()
            if first != text and self.lost_connection(error):
                self.problem = self.problem or first

    def _look(self, store: Any, beats: dict[int, tuple[int, float]]) -> str | None:
        store.add(f"beat/{self.rank}", 1)
        if store.check([_FAILED]):
            return str(store.get(_FAILED).decode())
        now = time.monotonic()
        for rank in range(self.size):
            beat = store.add(f"beat/{rank}", 0)
            if rank not in beats or beat != beats[rank][0]:
                beats[rank] = beat, now
            elif now - beats[rank][1] > self._timeout_s:
                return (
                    f"Rank {rank} has been silent for {self._timeout_s:g} s: it died, or has not "
                    "called bench(). Every rank must call it; timeout= sets the wait."
                )
        return None

    def _watch(self, store: Any) -> None:
        beats: dict[int, tuple[int, float]] = {}
        problem = None
        while problem is None and not self._stop.wait(min(0.5, self._timeout_s / 4)):
            try:
                problem = _started(self._look, store, beats).result(self._timeout_s)
            except (dist.DistError, TimeoutError):
                problem = _STORE_GONE
        if problem is not None and not self._stop.is_set():
            self.problem = problem
            interrupts.interrupt_with(RankError(problem))
            if not self._stop.wait(2):  # the main thread is inside a collective
                process_group.abort()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        store = process_group.store(self._prefix, own_connection=True)
        thread = threading.Thread(target=self._watch, args=(store,), daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._stop.set()
            thread.join()


_STORE_GONE = "The ranks' store is gone: its host, usually rank 0, has died or frozen."


def _peer_gone(error: BaseException) -> str:
    return f"Another rank died or stopped during the step ({first_line(error)})."


@contextlib.contextmanager
def joined(timeout_s: float) -> Iterator[Ranks]:
    """The ranks of this run: all of them once there is a process group, else this one alone."""
    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        yield Ranks()
        return
    peers = Peers(timeout_s)
    try:
        with peers.watching():
            peers.align()
            yield peers
            peers.align()
    except BaseException as error:
        peers.announce(error)
        if not isinstance(error, RankError) and (peers.problem or peers.lost_connection(error)):
            raise RankError(peers.problem or _peer_gone(error)) from error
        raise
