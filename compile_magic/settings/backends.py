"""What each kind of backend can do."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Traits:
    """The defaults are those of every backend of ``torch.compile``."""

    uses_dynamo: bool = True
    """If so it has guards and recompiles, and ``--locate`` can cut its graphs."""
    works_in_place: bool = True
    """Whether it can compile any function or ``forward`` where it is, as ``--vs`` needs."""


OWN_BACKENDS = {"jit": Traits(uses_dynamo=False, works_in_place=False)}
"""By the name that ``--backend`` takes, those that are not ``torch.compile``'s."""


def traits_of(backend: object) -> Traits:
    return OWN_BACKENDS.get(backend, Traits()) if isinstance(backend, str) else Traits()
