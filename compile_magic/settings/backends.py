"""What each kind of backend can do."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Traits:
    """What a backend can do. The defaults hold for every backend of ``torch.compile``."""

    uses_dynamo: bool = True
    """Whether Dynamo traces for it, so it has guards and recompiles, and ``--locate`` works."""
    works_in_place: bool = True
    """Whether it can compile any function or ``forward`` where it is, as ``--vs`` needs."""


OWN_BACKENDS = {"jit": Traits(uses_dynamo=False, works_in_place=False)}
"""The backends that are not ``torch.compile``'s, keyed by the name that ``--backend`` takes."""


def traits_of(backend: object) -> Traits:
    return OWN_BACKENDS.get(backend, Traits()) if isinstance(backend, str) else Traits()
