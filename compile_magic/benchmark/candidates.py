"""What the tuner tries next, and why it leaves the rest."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from compile_magic.backends.config import Config
from compile_magic.benchmark.generation_moves import ON_OUR_CACHE, STATIC_CACHE
from compile_magic.benchmark.ladder import Ladder
from compile_magic.benchmark.moves import BLOCKS, CUDA_GRAPHS, DYNAMIC, MOVES, Move
from compile_magic.benchmark.rewriting_moves import REWRITING_MOVES
from compile_magic.benchmark.shares import Shares
from compile_magic.settings import Settings
from compile_magic.step.prepare import PreparedStep

_LEAST_GAIN = 0.025
"""A little over the least gap that a timing can show."""
_CHEAP, COSTLY = 1.2, 2.0
"""In plain compiles."""
_SURE_GAIN = 0.15
"""A cheap move that promises this much goes ahead of the other plain modes."""
_FIRST_GAIN = _SURE_GAIN / 2
"""The same, by eager's profile. Compiling shortens the rest of the step, so a share grows."""


@dataclass(frozen=True)
class Candidate:
    config: Config
    reason: str
    base: Config | None = None
    """The trial that it builds on."""
    move: Move | None = None
    more_s: float = 0.0

    @property
    def name(self) -> str:
        return self.move.name if self.move and self.base else self.config.label

    @property
    def parent(self) -> str | None:
        return self.base.label if self.base else None

    @property
    def cost(self) -> float:
        return self.move.cost if self.move else 1.0

    @property
    def changes_answer(self) -> bool:
        """Whether it does so in a way that its base does not."""
        own, base = self.config.rewrites, (self.base or Config()).rewrites
        return (own.precision, own.quantization) != (base.precision, base.quantization)


class Candidates:
    """Each move is made once, from the best configuration of the moment."""

    def __init__(
        self, prepared: PreparedStep, settings: Settings, configs: Sequence[Config], ladder: Ladder
    ) -> None:
        self._ladder, self._moves = ladder, list[Move]()
        self.default = replace(configs[0], mode=None)
        for move in (*MOVES, DYNAMIC, *REWRITING_MOVES):
            if not move.is_listed(prepared, settings):
                continue
            if obstacle := move.obstacle(prepared, settings):
                ladder.skip(move.name, obstacle)
            else:
                self._moves.append(move)
        # With a cache that grows, each token would record a CUDA graph of its own.
        has_graphs = CUDA_GRAPHS in self._moves and STATIC_CACHE not in self._moves
        graphs = CUDA_GRAPHS.apply(self.default) if has_graphs else None
        asked = [config for config in configs if config.mode not in (None, "default")]
        self.plain = [self.default, *filter(None, [graphs]), *asked]
        self.shares = Shares()
        self.wants_blocks: str | None = None
        self.is_short_of_time = False

    @property
    def has_fallback(self) -> bool:
        return BLOCKS in self._moves or STATIC_CACHE in self._moves

    def _by_moves(self, best: Config | None) -> Iterator[Candidate]:
        for move in sorted(self._moves, key=lambda move: -move.worth(self.shares)):
            config = move.apply(best or self.default)
            if config is not None and config.label not in self._ladder:
                reason, more_s = move.evidence(self.shares), move.more_s(self.shares)
                yield Candidate(config, reason, best, move, more_s)

    def _in_order(
        self, best: Config | None, *, is_refused: bool, needs_room: bool
    ) -> Iterator[Candidate]:
        made = [(c, c.move, c.move.gain(self.shares)) for c in self._by_moves(best) if c.move]
        plain = [
            Candidate(config, "The winner must beat it.", self._plain_base(config))
            for config in self.plain
            if config.label not in self._ladder
        ]
        for cached in (c for c, move, _ in made if move is STATIC_CACHE and not is_refused):
            yield from self._with_graphs_at_once(cached)
            yield cached
        if self.wants_blocks:
            blocks = (c for c, move, _ in made if move is BLOCKS)
            yield from (replace(c, reason=self.wants_blocks) for c in blocks)
        if is_refused:  # what the compiler refuses, no option mends
            yield from plain
            return
        if best is None and not self.is_short_of_time:  # so that each rung shows what it buys
            yield from plain[:1]
        yield from (c for c, move, _ in made if needs_room and move.saves_memory)
        if best is None:  # the first trial costs a whole compile, whichever move it makes
            by_gain = sorted(made, key=lambda item: -item[2])
            yield from (
                c for c, move, gain in by_gain if move.cost <= _CHEAP and gain >= _FIRST_GAIN
            )
        yield from (c for c, move, gain in made if move.cost <= _CHEAP and gain >= _SURE_GAIN)
        yield from (c for c, move, gain in made if move.cost <= 0.5 and gain >= _LEAST_GAIN)
        if best and best.rewrites.static_cache and best.wants_cuda_graphs:
            # Plain modes and blocks pay for each token's launches, which these graphs have spared.
            made = [item for item in made if item[1] is not BLOCKS or item[2] >= _LEAST_GAIN]
            yield from (c for c, _, gain in made if gain >= _LEAST_GAIN)
        yield from plain
        yield from (c for c, move, gain in made if move.cost < COSTLY and gain >= _LEAST_GAIN)
        yield from (c for c, move, _ in made if move is BLOCKS)
        yield from (c for c, _, gain in made if gain >= _LEAST_GAIN)

    def _with_graphs_at_once(self, cached: Candidate) -> Iterator[Candidate]:
        """A static cache pays by what it allows, and a compile for each of those may not fit."""
        graphs = CUDA_GRAPHS.apply(cached.config) if CUDA_GRAPHS in self._moves else None
        if graphs is None:
            return
        whole = graphs
        for move in filter(self._moves.__contains__, ON_OUR_CACHE):
            whole = move.apply(whole) or whole
        for config in (whole, graphs):
            if config.label not in self._ladder:
                yield Candidate(config, cached.reason)

    def _plain_base(self, config: Config) -> Config | None:
        return (
            self.default if config != self.default and self.default.label in self._ladder else None
        )

    def after(self, best: Config | None, *, is_refused: bool, needs_room: bool) -> Candidate | None:
        """``needs_room`` says that the best, or else eager, takes more memory than is allowed."""
        candidate = next(self._in_order(best, is_refused=is_refused, needs_room=needs_room), None)
        if candidate is not None and candidate.move is not None:
            self._moves.remove(candidate.move)
        return candidate

    def skip_the_rest(self, best: Config | None, *, interrupted: bool) -> None:
        base, stopped = best or self.default, "The search was interrupted."
        for config in self.plain:
            if config.label not in self._ladder:
                self._ladder.skip(config.label, stopped)
        for move in (move for move in self._moves if not move.is_in(base)):
            if (made := move.apply(base)) is None:
                self._ladder.skip(move.name, f"It does not add to {base.label}.")
            elif made.label in self._ladder:
                continue
            elif move.gain(self.shares) < _LEAST_GAIN:
                self._ladder.skip(move.name, f"Little to gain. {move.evidence(self.shares)}")
            else:
                self._ladder.skip(move.name, stopped if interrupted else "Nothing compiled right.")
