"""A configuration's step with nothing compiled: another implementation, or a rewrite alone."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from compile_magic.backends.config import Config
from compile_magic.backends.eager import Eager
from compile_magic.backends.others import in_place_of
from compile_magic.backends.recipe import Recipe
from compile_magic.backends.rewritten import Holdings, rewritten
from compile_magic.compiler.captured import Capture, Graph
from compile_magic.step.prepare import PreparedStep


class Uncompiled(Eager):
    def __init__(self, prepared: PreparedStep, config: Config) -> None:
        super().__init__(rewritten(prepared, config.rewrites))
        self._typed, self.config, self.capture = prepared, config, Capture()
        self._holdings: Holdings | None = None

    def build(self) -> None:
        self._holdings = Holdings(self._typed, self.config.rewrites, lambda step: step)
        self.functions = [in_place_of(t, self.config.other).eager for t in self.targets]

    @contextlib.contextmanager
    def _context(self) -> Iterator[None]:
        held = self._holdings.applied() if self._holdings else contextlib.nullcontext()
        with super()._context(), held:
            yield

    def graphs_run(self, run: Callable[[], object]) -> list[Graph]:
        run()
        return []

    def pooled_bytes(self) -> int:
        return 0

    def recipe(self) -> Recipe:
        return Recipe()

    def afresh(self, options: Mapping[str, Any]) -> Uncompiled:
        return self.lasting()

    def lasting(self) -> Uncompiled:
        return Uncompiled(self._typed, self.config)

    def close(self) -> None:
        self.functions, self._holdings = [None] * len(self.targets), None
