"""The expression by which the user would reach an object."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from compile_magic.state.reach import Variables, Via, key_of, walk

_MODULE_TABLES = ("_modules", "_parameters", "_buffers")


class Paths:
    """All that some named values lead to, and the shortest way to each."""

    def __init__(
        self,
        roots: Iterable[tuple[str, Any]],
        skip: Callable[[Any], bool] | None = None,
        *,
        most_objects: int | None = None,
        most_links: int | None = None,
        from_roots: bool = False,
    ) -> None:
        """With ``from_roots``, a closure's variable gets a path from a root, not a bare name."""
        self._from_roots = from_roots
        named = ((Via.VARIABLE, name, value) for name, value in roots)
        found = itertools.islice(walk(named, skip, most_links), most_objects)
        self._ways = {key_of(link[2]): (holder, link) for holder, link in found}
        self.objects = [link[2] for _, link in self._ways.values()]

    def __contains__(self, value: Any) -> bool:
        return key_of(value) in self._ways

    def of(self, value: Any) -> str:
        holder, (via, key, _) = self._ways[key_of(value)]
        return self.inside(holder, via, key)

    def inside(self, holder: Any, via: Via, key: Any) -> str:
        """The path of what ``holder`` leads to by this link, whatever that now is."""
        parts = []
        while via is not Via.VARIABLE or (self._from_roots and callable(holder)):
            outer, (outer_via, outer_key, _) = self._ways[key_of(holder)]
            is_table = outer_via is Via.OWN_DICT or _is_module_table(outer_key)
            if via is Via.ATTRIBUTE or (via is Via.ITEM and is_table):
                parts.append("" if _is_module_table(key) else f".{key}")
            elif via is Via.VARIABLE:
                parts.append(f".<closure>.{key}")
            elif via is Via.ITEM:
                is_plain = isinstance(key, str | int | tuple)
                parts.append(f"[{key!r:.60}]" if is_plain else f"[<{type(key).__name__}>]")
            holder, via, key = outer, outer_via, outer_key
        home = holder.scope.get("__name__", "") if isinstance(holder, Variables) else "__main__"
        module = "" if home in ("__main__", "") else f"{home}."
        return module + str(key) + "".join(reversed(parts))

    def holders(self, value: Any) -> Iterator[Any]:
        """The value, and each object on the way back to its root."""
        while value is not None:
            yield value
            value = self._ways[key_of(value)][0]


def _is_module_table(key: Any) -> bool:
    return isinstance(key, str) and key in _MODULE_TABLES
