"""Take the gradients of one call that the step takes: of its inputs, its outputs, and gradients."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import torch

from compile_magic.compiler.eager_mode import unwatched


def like(gradient: torch.Tensor, root: torch.Tensor) -> torch.Tensor:
    """The gradient in ``root``'s dtype, copied since a compiled backward may overwrite it."""
    return gradient.to(
        root.dtype, copy=all(gradient.stride()) if gradient.layout == torch.strided else True
    )


def _direction(gradient: torch.Tensor) -> torch.Tensor:
    """A random tensor like ``gradient``, the same for eager and compiled in every dtype."""
    with unwatched():
        seeded = torch.Generator().manual_seed(gradient.numel())
        drawn = torch.randn(gradient.shape, generator=seeded, device="cpu").bfloat16()
        return drawn.to(gradient.device, gradient.dtype)


def of_higher_orders(
    roots: Sequence[torch.Tensor],
    incoming: Sequence[torch.Tensor],
    by: Sequence[torch.Tensor],
    sources: Mapping[str, torch.Tensor],
    order: int,
) -> Iterator[tuple[str, int, torch.Tensor]]:
    """Each source's gradients of orders 2 to ``order``, taken through those for ``by``."""
    for reached in range(2, order + 1):
        found = torch.autograd.grad(roots, by, incoming, create_graph=True, allow_unused=True)
        roots = [gradient for gradient in found if gradient is not None and gradient.requires_grad]
        if not roots:
            return
        incoming = list(map(_direction, roots))
        higher = torch.autograd.grad(
            roots, list(sources.values()), incoming, retain_graph=True, allow_unused=True
        )
        yield from ((n, reached, g) for n, g in zip(sources, higher, strict=True) if g is not None)


@contextlib.contextmanager
def without_gradients(leaves: Sequence[torch.Tensor]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for leaf in leaves:
            stack.callback(setattr, leaf, "grad", leaf.grad)
            leaf.grad = None
        yield
