"""Fill a launch's buffers for one round of the check."""

from __future__ import annotations

import torch

from compile_magic.accuracy.distance import typical_size
from compile_magic.compiler.inductor.editable import Use
from compile_magic.lab.arena import Arena, Slab, tile
from compile_magic.measure.tried import Inputs

POISON = 0xFF
"""The byte that fills an output before a launch. Every float type reads it as NaN."""
_PERIOD = 1_048_573  # a prime: a longer buffer repeats its random values, but no row does
_LARGE = 32.0  # exp overflows at under three times this
BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits(values: torch.Tensor) -> torch.Tensor:
    """View values as integers, which every op takes, and among which NaN equals itself."""
    return values.view(BITS[values.element_size()])


def _normal(slab: Slab) -> torch.Tensor:
    return torch.randn(min(len(slab.values()), _PERIOD), device=slab.bytes.device)


def _given(slab: Slab) -> None:
    """Fill a buffer with the model's values, or with stand-ins if those were not kept.

    Zero is the one safe index, and positive floats suit most ops.
    """
    if slab.buffer.data:
        tile(slab.inside, slab.given)
    elif slab.dtype.is_floating_point:
        tile(slab.values(), _normal(slab).abs_().add_(0.1).to(slab.dtype))
    elif slab.dtype == torch.bool:
        tile(slab.values(), _normal(slab) > 0)
    else:
        slab.inside.zero_()


def _fresh(slab: Slab) -> torch.Tensor:
    """Random values at the scale of the buffer's own, and positive if those are never negative.

    Zeros and ones, as in a new layer's weights, would hide an edit that ignores them.
    """
    sample = slab.values()[:_PERIOD].float()
    size = typical_size(sample)
    noise = _normal(slab) * (size if 1e-12 < size < 1e4 else 1.0)
    return noise.abs_() if sample.min() >= 0 and sample.max() > 0 else noise


def _shuffle(slab: Slab, seed: int) -> None:
    """Shuffle a buffer, always into the same order, since the original is known to take that."""
    values, generator = bits(slab.values()), torch.Generator().manual_seed(seed)
    head = values[:_PERIOD]
    head.copy_(head[torch.randperm(len(head), generator=generator).to(head.device)])
    if len(values) > _PERIOD:
        if slab.dtype.is_floating_point:
            tile(values[_PERIOD:], head)
        else:  # indexes that were distinct must stay so
            values.copy_(values.roll(_PERIOD // 3 + seed))


def fill(arena: Arena, inputs: Inputs) -> None:
    """Fill the arena's buffers with one kind of input, and save it."""
    for number, slab in enumerate(arena.slabs):
        slab.renew_guards()
        is_float = slab.dtype.is_floating_point
        if not slab.buffer.size_bytes:
            continue
        if slab.buffer.use is Use.WRITES:
            # No one byte is wrong for every integer, so theirs differs from round to round.
            slab.inside.fill_(POISON - (0 if is_float else inputs.value))
            continue
        if not (is_float and inputs is Inputs.LARGE):
            _given(slab)
        if inputs is Inputs.GIVEN or slab.buffer.use is Use.SCRATCH:
            continue
        if inputs is Inputs.SHUFFLED:
            _shuffle(slab, number)
        elif is_float:
            noise = _fresh(slab) if inputs is Inputs.FRESH else _normal(slab) * _LARGE
            tile(slab.values(), noise.to(slab.dtype))
        elif slab.dtype == torch.bool:
            tile(slab.values(), _normal(slab) > 0)
    arena.save()


def nudge(arena: Arena) -> None:
    """Move each float by about its last place. Kernels compute narrower types in float32."""
    for slab in arena.slabs:
        if slab.dtype in (torch.float32, torch.float64) and slab.buffer.use is not Use.WRITES:
            factors = torch.empty_like(slab.values())
            tile(factors, _normal(slab).sign_().to(slab.dtype) * torch.finfo(slab.dtype).eps + 1)
            slab.values().mul_(factors)
