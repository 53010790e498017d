"""Run the command beside other searches on one GPU, taking turns with them to time.

The waits do not count towards the budget. It also runs a release whose trials have no workers.

    python benchmarks/sharing.py LOCK WORKERS bench SCRIPT --tune
"""

from __future__ import annotations

import fcntl
import importlib.util
import sys
import time
from collections.abc import Callable
from typing import IO, Any

from compile_magic.cli import main


class Turns:
    def __init__(self, lock: IO[str]) -> None:
        self._lock, self._reasons, self.waited_s = lock, set[str](), 0.0

    def want(self, reason: str, is_wanted: bool) -> None:
        start_s = time.monotonic()
        (self._reasons.add if is_wanted else self._reasons.discard)(reason)
        fcntl.flock(self._lock, fcntl.LOCK_EX if self._reasons else fcntl.LOCK_UN)
        self.waited_s += time.monotonic() - start_s

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            self.want(function.__name__, True)
            try:
                return function(*args, **kwargs)
            finally:
                self.want(function.__name__, False)

        return call


def take_turns(turns: Turns, workers: int) -> None:
    from compile_magic.measure import timing

    timing.interleave = turns.around(timing.interleave)
    if importlib.util.find_spec("compile_magic.fast") is None:
        return
    from compile_magic.tune import budget, search, tuning
    from compile_magic.workers.pool import Pool

    hand_over, spent_s = Pool._hand_over, budget.Budget.spent_s

    def hand_over_in_turn(pool: Pool) -> None:
        turns.want("a trial", bool(pool._turns))
        hand_over(pool)

    Pool._hand_over = hand_over_in_turn
    search.Search.result = turns.around(search.Search.result)
    budget.Budget.spent_s = lambda self: spent_s(self) - turns.waited_s
    tuning._MOST_WORKERS = workers


if __name__ == "__main__":
    with open(sys.argv[1], "w") as file:
        take_turns(Turns(file), int(sys.argv[2]))
        sys.exit(main(sys.argv[3:]))
