"""What the tuner tries next, and why it leaves the rest: pure functions of the trials so far."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from compile_magic.backends.config import UNCOMPILED, Config
from compile_magic.tune.attempts import Candidate, TrialRecord, TrialState, best_of
from compile_magic.tune.moves.extent import BLOCKS, DERIVATIVES, SHARED_BLOCKS
from compile_magic.tune.moves.generation import BLOCK_SIZES, STATIC_CACHE
from compile_magic.tune.moves.launches import CUDA_GRAPHS
from compile_magic.tune.moves.move import Move
from compile_magic.tune.moves.weights import INT8_WEIGHTS
from compile_magic.tune.moves.whole_graph import WHOLE_GRAPH
from compile_magic.tune.shares import Shares

_LEAST_GAIN = 0.025
"""A little over the least gap that a timing can show."""
_CHEAP, _COSTLY = 1.2, 2.0
"""In plain compiles."""
_SURE_GAIN = 0.15
"""A cheap move that promises this much goes ahead of the other plain modes."""
_FIRST_GAIN = _SURE_GAIN / 2
"""The same, by eager's profile. Compiling shortens the rest of the step, so a share grows."""
_LAUNCH_BOUND = 0.5
"""With this share of Python and launches, a graph is compiled before it has gained alone."""
_KEPT_SEATS = 3
"""For the trial of all moves at once, the same in one graph, and the check's second compile."""
_ALIVE = TrialState.RUNNING, TrialState.TIMED


@dataclass(frozen=True, kw_only=True)
class Situation:
    """What is known before the first trial."""

    default: Config = field(default_factory=Config)
    asked: tuple[Config, ...] = ()
    """The modes that the user named."""
    moves: tuple[Move, ...] = ()
    """Those that can be made on this step's compiled code."""
    uncompiled_moves: tuple[Move, ...] = ()
    """Those that can be made with no compiler."""
    shares: Shares = field(default_factory=Shares)
    eager_fits: bool = True
    is_short_of_time: bool = False
    is_too_large: bool = False
    """Whether a compile of the whole model may not fit the budget."""
    seats: int = 8
    """How many trials can run side by side."""

    @property
    def plain(self) -> list[Config]:
        """The modes that the winner must beat."""
        # With a cache that grows, each token would record a CUDA graph of its own.
        has_graphs = CUDA_GRAPHS in self.moves and STATIC_CACHE not in self.moves
        graphs = CUDA_GRAPHS.apply(self.default) if has_graphs else None
        return [self.default, *filter(None, [graphs]), *self.asked]


class _State:
    """What follows from the trials so far."""

    def __init__(self, situation: Situation, attempts: Sequence[TrialRecord]) -> None:
        self.situation = situation
        self.by_label = {attempt.config.label: attempt for attempt in attempts}
        self.uncompiled = [attempt for attempt in attempts if not attempt.config.is_compiled]
        self.gained_alone = [a for a in self.uncompiled if a.outcome.ending is TrialState.TIMED]
        rejected = (a for a in self.uncompiled if a.outcome.ending is TrialState.REJECTED)
        # One that only took too much memory may fit once it is compiled.
        refused = {move for a in rejected if a.outcome.fits for move in a.candidate.moves}
        failed = (a.config.rewrites for a in attempts if a.outcome.ending is TrialState.REJECTED)
        if any(own.shared_blocks and not own.is_lossy for own in failed):
            refused.add(SHARED_BLOCKS)  # so the model is compiled whole
        self.possible = [move for move in situation.moves if move not in refused]
        """The moves for compiled code, less those that are known to fail."""
        self.attempts = attempts = [attempt for attempt in attempts if attempt.config.is_compiled]
        self.best = best_of(attempts)
        self.base = self.best.config if self.best else None
        """What moves are made from: the best, or a trial under way that is sure to beat it."""
        for attempt in attempts:
            own = attempt.candidate
            is_next = self.base is None or (own.is_sure and own.base == self.base)
            if attempt.outcome.ending is TrialState.RUNNING and (is_next or own.is_all_at_once):
                self.base = attempt.config
        profiles = (attempt.shares for attempt in reversed(attempts) if attempt.shares)
        self.shares = next(profiles, situation.shares)
        if (
            self.base
            and self.base.wants_cuda_graphs
            and self.base != getattr(self.best, "config", None)
        ):
            self.shares = self.shares.without_overhead()

    def is_new(self, config: Config) -> bool:
        return config.label not in self.by_label

    def unspent(self) -> list[Move]:
        """A move gets another go if its trial came to nothing, and perhaps not by its own fault."""

        def was_fair(attempt: TrialRecord) -> bool:
            own = attempt.candidate
            base = self.by_label.get(own.base.label) if own.base else None
            has_base = base is None or base.outcome.ending in _ALIVE
            return attempt.outcome.ending in _ALIVE or (has_base and not own.is_all_at_once)

        spent = {move for a in self.attempts if was_fair(a) for move in a.candidate.moves}
        return [move for move in self.possible if move not in spent]

    def by_moves(self) -> Iterator[tuple[Candidate, Move, float]]:
        """Each with its move and the gain that it promises, the most worthwhile first."""
        for move in sorted(self.unspent(), key=lambda move: -move.worth(self.shares)):
            config, gain = move.apply(self.base or self.situation.default), move.gain(self.shares)
            if config is not None and self.is_new(config):
                more_s = move.more_s(self.shares)
                is_sure = move.cost <= _CHEAP and gain >= _SURE_GAIN
                yield Candidate(config, self.base, (move,), more_s, is_sure), move, gain

    def with_no_compile(self) -> Iterator[Candidate]:
        """Each takes seconds, so they go one at a time, and each builds on the best before it."""
        if any(attempt.outcome.ending is TrialState.RUNNING for attempt in self.uncompiled):
            return
        if (best := best_of(self.uncompiled, compiled=False)) is None:
            yield from _made_again(self.uncompiled)
        spent = {move for attempt in self.uncompiled for move in attempt.candidate.moves}
        gains = {m: m.gain(self.situation.shares) for m in self.situation.uncompiled_moves}
        for move in sorted(gains, key=lambda move: -gains[move]):
            config = move.apply(best.config if best else UNCOMPILED)
            if config is not None and move not in spent and gains[move] >= _LEAST_GAIN:
                yield Candidate(config, best.config if best else None, (move,))

    def _with_all(self, base: Config | None, moves: Sequence[Move]) -> Iterator[Candidate]:
        config, made = base or self.situation.default, list[Move]()
        for move in moves:
            if (more := move.apply(config)) is not None:
                config, made = more, [*made, move]
        if made and self.is_new(config):
            yield Candidate(config, base, tuple(made), is_sure=True)

    def _is_sure_alone(self, attempt: TrialRecord) -> bool:
        """Whether it is a graph under way, of a step that is mostly launches."""
        is_graph = (
            attempt.outcome.ending is TrialState.RUNNING and attempt.config.rewrites.is_graphed
        )
        return is_graph and self.situation.shares.overhead >= _LAUNCH_BOUND

    def waits_for_uncompiled(self) -> bool:
        """Whether a trial with no compile has yet to show what is worth compiling."""
        running = [a for a in self.uncompiled if a.outcome.ending is TrialState.RUNNING]
        spent = {move for attempt in self.uncompiled for move in attempt.candidate.moves}
        left = (m.apply(UNCOMPILED) for m in self.situation.uncompiled_moves if m not in spent)
        may_trade = any(config and config.rewrites.is_lossy for config in left)
        return bool(running) and (may_trade or not all(map(self._is_sure_alone, running)))

    def alone(self) -> list[TrialRecord]:
        """The uncompiled trials that have gained, or are sure to."""
        return [*self.gained_alone, *filter(self._is_sure_alone, self.uncompiled)]

    def in_blocks(self) -> Iterator[Candidate]:
        """The blocks alone, inside whatever has gained with no compile."""
        moves = [BLOCKS, *(move for attempt in self.alone() for move in attempt.candidate.moves)]
        made = self._with_all(None, moves) if BLOCKS in self.unspent() else ()
        yield from (replace(own, is_sure=False) for own in made if len(own.moves) > 1)

    def all_at_once(self) -> Iterator[Candidate]:
        """What an expert would write, in one compile: all that gained alone, and the customary."""
        situation, alone = self.situation, self.alone()
        is_graphed = any(attempt.config.rewrites.is_graphed for attempt in alone)
        shares = situation.shares.without_overhead() if is_graphed else situation.shares
        moves = [move for attempt in alone for move in attempt.candidate.moves]
        moves += (m for m in self.possible if m.is_customary and m.gain(shares) >= _LEAST_GAIN)
        moves += [CUDA_GRAPHS] if is_graphed and CUDA_GRAPHS in situation.moves else []
        # Inductor's graphs come last, for where no graph of ours is around the compiled code.
        moves.sort(key=lambda move: (move is CUDA_GRAPHS, move is not DERIVATIVES))
        base = None if self.is_new(situation.default) else situation.default
        # A token's time goes to reading the weights: smaller ones, or tuned kernels, may cut it.
        more = [INT8_WEIGHTS, BLOCK_SIZES] if shares.decodes and is_graphed else []
        # Compiling may leave a busy GPU waiting for launches, which eager's profile cannot show.
        more += [WHOLE_GRAPH] if situation.seats > 1 and not is_graphed else []
        choices = [[*moves, move] for move in more if move in self.possible]
        # Those take longest, so the best starts first, unless the plain one would have to wait.
        choices.insert(0 if situation.seats == 1 else 1, moves)
        for made in (made for chosen in choices for made in self._with_all(base, chosen)):
            if len(made.moves) > 1 or made.config.rewrites.decoding or is_graphed:
                yield replace(made, is_all_at_once=True)

    def with_static_cache(self) -> Iterator[Candidate]:
        """A static cache and no other move, in case one of those spoils the trial of them all.

        It goes first with CUDA graphs, which are most of its gain, to spare a compile.
        """
        for cached in (own for own, move, _ in self.by_moves() if move is STATIC_CACHE):
            has_graphs = CUDA_GRAPHS in self.situation.moves
            graphs = CUDA_GRAPHS.apply(cached.config) if has_graphs else None
            if graphs is not None and self.is_new(graphs):
                yield Candidate(graphs)
            yield cached

    def combined(self) -> Iterator[Candidate]:
        """The base with every move that gained in another trial; and then with each alone."""
        gains = []
        for attempt in (*self.attempts, *self.gained_alone):
            own = attempt.candidate
            parent = self.by_label.get(own.base.label) if own.base else None
            before = parent.speedup if parent else 0.0 if own.config.is_compiled else 1.0
            if before and attempt.speedup > (1 + _LEAST_GAIN) * before and len(own.moves) == 1:
                gains.append((attempt.speedup / before, own.moves[0]))
        moves = [move for _, move in sorted(gains, key=lambda item: -item[0])]
        for chosen in [moves, *([move] for move in moves)] if self.base else []:
            yield from self._with_all(self.base, chosen)

    def needs_blocks(self) -> bool:
        """Whether the whole model takes too long to compile, or does not in one piece."""
        plain = [a.outcome for a in self.attempts if a.config in self.situation.plain]
        has_failed = any(o.ending is TrialState.STOPPED or not o.is_whole for o in plain)
        return has_failed or self.situation.is_too_large

    def plain(self) -> list[Candidate]:
        default = self.situation.default
        base = None if self.is_new(default) else default
        return [Candidate(config, base) for config in filter(self.is_new, self.situation.plain)]


def _made_again(attempts: Sequence[TrialRecord]) -> Iterator[Candidate]:
    """The trials of an earlier search, the best first. It must be checked and timed again."""
    earlier = (a for a in attempts if a.is_earlier and a.outcome.ending is TrialState.TIMED)
    for attempt in sorted(earlier, key=lambda a: (not a.outcome.fits, -a.speedup)):
        yield attempt.candidate


def _in_order(state: _State) -> Iterator[Candidate]:
    situation, base, made, plain = (
        state.situation,
        state.base,
        list(state.by_moves()),
        state.plain(),
    )
    yield from state.with_no_compile()
    if base is None:
        yield from _made_again(state.attempts)
    if state.waits_for_uncompiled():
        # The other workers are kept for what those trials show to be worth compiling.
        has_time = not (situation.is_short_of_time or situation.shares.decodes)
        running = sum(attempt.outcome.ending is TrialState.RUNNING for attempt in state.attempts)
        yield from plain if has_time and running < max(situation.seats - _KEPT_SEATS, 1) else ()
        return
    rejected = (a.config for a in state.attempts if a.outcome.ending is TrialState.REJECTED)
    is_refused = state.best is None and any(not config.rewrites for config in rejected)
    at_once = [] if is_refused else list(state.all_at_once())
    for candidate in at_once:  # for these steps, the default mode says little
        own = candidate.config.rewrites
        is_launch_bound = bool(state.alone()) and candidate.config.wants_cuda_graphs
        is_first = own.decoding or own.derivatives or own.graph or is_launch_bound
        yield from [candidate] if is_first and not situation.is_too_large else ()
    yield from () if is_refused else state.with_static_cache()
    yield from (c for c, move, _ in made if move is DERIVATIVES)
    if state.needs_blocks():
        yield from state.in_blocks()
        yield from (c for c, move, _ in made if move is BLOCKS)
    if is_refused:  # what the compiler refuses, no option mends
        yield from plain
        return
    if base is None and not situation.is_short_of_time:  # so that each rung shows what it buys
        yield from plain[:1]
    yield from at_once
    if not (state.best.outcome.fits if state.best else situation.eager_fits):
        yield from (c for c, move, _ in made if move.saves_memory)
    if base is None:  # the first trial costs a whole compile, whichever move it makes
        by_gain = sorted(made, key=lambda item: -item[2])
        yield from (c for c, move, gain in by_gain if move.cost <= _CHEAP and gain >= _FIRST_GAIN)
    yield from state.combined()
    yield from (c for c, _, _ in made if c.is_sure)
    yield from (c for c, move, gain in made if move.cost <= 0.5 and gain >= _LEAST_GAIN)
    if base and base.rewrites.decoding and base.wants_cuda_graphs:
        # Plain modes and blocks pay for each token's launches, which these graphs have spared.
        made = [item for item in made if item[1] is not BLOCKS or item[2] >= _LEAST_GAIN]
        yield from (c for c, _, gain in made if gain >= _LEAST_GAIN)
    yield from plain
    yield from (c for c, move, gain in made if move.cost < _COSTLY and gain >= _LEAST_GAIN)
    yield from state.in_blocks()
    yield from (c for c, move, _ in made if move is BLOCKS)
    yield from (c for c, _, gain in made if gain >= _LEAST_GAIN)


def next_candidate(situation: Situation, attempts: Sequence[TrialRecord]) -> Candidate | None:
    """None if nothing more is promising, at least until a trial under way has ended."""
    return next(_in_order(_State(situation, attempts)), None)


def needed_s(candidate: Candidate, attempts: Sequence[TrialRecord]) -> float:
    """A guess at a trial's length, from those that were timed. Zero while there is none."""
    own = (a for a in attempts if a.config.is_compiled and not a.is_earlier)
    timed = [attempt for attempt in own if attempt.outcome.ending is TrialState.TIMED]
    plain_s = [
        max((a.spent_s or 0) - a.candidate.more_s, 0) / a.candidate.cost
        for a in timed
        if a.candidate.cost >= 1
    ]
    # The first also paid to start the compiler.
    own_s = candidate.cost * min([0.6 * plain_s[0], *plain_s[1:]] if plain_s else [0])
    costly_s = 0.0  # a move made from a costly winner pays that cost again
    for attempt in (a for a in timed if a.took_over and candidate.moves):
        if attempt.candidate.cost >= _COSTLY or not attempt.candidate.moves:
            costly_s = (attempt.spent_s or 0) if attempt.candidate.moves else 0.0
    return max(own_s + candidate.more_s, min(candidate.cost, 1) * costly_s)


def left_untried(
    situation: Situation, attempts: Sequence[TrialRecord], otherwise: str
) -> Iterator[tuple[str, str]]:
    """The label of each plain mode and move that was not tried, and why."""
    state = _State(situation, attempts)
    base = state.base or situation.default
    yield from ((config.label, otherwise) for config in filter(state.is_new, situation.plain))
    tried = {move for attempt in attempts for move in attempt.candidate.moves}
    possible = dict.fromkeys((*situation.moves, *situation.uncompiled_moves))
    for move in (move for move in possible if move not in tried and not move.is_in(base)):
        if (made := move.apply(base)) is None:
            yield move.name, f"It does not add to {base.label}."
        elif state.is_new(made) and move.gain(state.shares) < _LEAST_GAIN:
            yield move.name, f"Little to gain. {move.evidence(state.shares)}"
        elif state.is_new(made):
            yield move.name, otherwise
