"""A variant's code: what is run to measure it, and what the user is handed. Plain data."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Code:
    imports: tuple[str, ...] = ()
    definitions: tuple[str, ...] = ()
    """Functions that were cut from the user's lines. They are run as made from those lines, so
    that kernels and findings point there."""
    lines: tuple[str, ...] = ()
    step: str | None = None
    """The step's lines as they must then read; None if they stay as they are."""
    enclosed: tuple[str, ...] = ()
    """Names in ``lines`` that are no variables of the user's, but those of a closure."""
    traced_after: str | None = None
    """The error of ``torch.jit.script``, where the target was traced instead."""

    @property
    def snippet(self) -> str:
        """The code to run once, before the step."""
        names = ", ".join(self.enclosed)
        where = [f"# These lines go in the function that defines {names}."] if names else []
        if not self.definitions:
            return "\n".join([*self.imports, *where, *self.lines])
        parts = "\n".join(self.imports), *self.definitions, "\n".join([*where, *self.lines])
        return "\n\n".join(filter(None, parts))
