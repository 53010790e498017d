"""Be told of a kernel's first launch from its wrapper, at no cost to the later ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any


def wrapper_globals(key: str) -> list[dict[str, Any]]:
    """The globals of each module that torch has loaded from one wrapper file."""
    from torch._inductor.codecache import PyCodeCache

    return [vars(module) for module in PyCodeCache.modules if getattr(module, "key", None) == key]


class FirstLaunch:
    """Takes a kernel's place in a wrapper's globals until its first launch, which it reports."""

    def __init__(
        self, scope: dict[str, Any], name: str, kernel: Any, before: Callable[[Sequence[Any]], None]
    ) -> None:
        self._scope, self._name, self._kernel = scope, name, kernel
        self._before: Callable[[Sequence[Any]], None] | None = before
        scope[name] = self

    def remove(self) -> None:
        self._before = None
        if self._scope.get(self._name) is self:
            self._scope[self._name] = self._kernel

    def _notice(self, arguments: Sequence[Any]) -> None:
        before = self._before
        self.remove()
        if before is not None:
            before(arguments)

    def __call__(self, *arguments: Any) -> Any:
        self._notice(arguments)
        return self._kernel(*arguments)

    def run(self, *arguments: Any, **keywords: Any) -> Any:
        self._notice(arguments)
        return self._kernel.run(*arguments, **keywords)
