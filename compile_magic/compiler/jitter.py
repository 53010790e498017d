"""Run code as it is, but with other rounding errors: how far can an honest answer stray?

Each value is moved by about one rounding of its own dtype. Sums get moved inputs, since their
error follows the size of their terms; other arithmetic gets a moved result.
"""

from __future__ import annotations

import contextlib
import functools
import re
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from compile_magic.compiler import tensors
from compile_magic.compiler.eager_mode import EagerMode
from compile_magic.compiler.eager_trace import written

_PRODUCTS = re.compile(r"\w{0,5}mm|mv|addmv|dot|linear|matmul|einsum|\w*attention\w*")
_CONVOLUTIONS = re.compile(r"\w*conv(olution|\dd|_transpose)\w*")
_SUMS = re.compile(
    r"\w*(sum|mean|norm|softmax|avg_pool|loss|cross_entropy|fft|linalg|upsample|grid_sampler)\w*"
    r"|var|std|prod|cumprod|\w*cdist\w*|embedding_dense_backward|index_add|scatter_add"
)
_LONG_SUMS = re.compile(r"(nan)?sum|mean|var|std|linalg_vector_norm|dot|(mse|smooth_l1|huber)_loss")
_LONG_SUM, _MOST_DRIFT = 1024, 256
_EXACT = re.compile(
    r"clone|where|neg|abs|sign|relu|relu6|clamp\w*|hardtanh\w*|maximum|minimum|masked_fill"
    r"|nan_to_num|threshold\w*|floor|ceil|round|trunc|copysign"
)
_JUMPS = re.compile(r"topk|arg(max|min|sort)|sort|kthvalue|round|floor|ceil|trunc|sign|bucketize")
_TF32_EPS = 2**-10
_SPREAD = 0.6  # of a unit in the last place, either way: somewhat more than rounding itself


def _uses_tf32(name: str, tensor: torch.Tensor) -> bool:
    if tensor.dtype != torch.float32 or not tensor.is_cuda:
        return False
    if torch.cuda.get_device_capability(tensor.device) < (8, 0):
        return False
    if _CONVOLUTIONS.fullmatch(name):
        return _allows_tf32(getattr(torch.backends.cudnn, "conv", torch.backends.cudnn))
    return bool(_PRODUCTS.fullmatch(name)) and _allows_tf32(torch.backends.cuda.matmul)


def _allows_tf32(backend: Any) -> bool:
    """Whether a backend may use TF32. Torch 2.8 has only ``allow_tf32``; later ones may raise."""
    precision = getattr(backend, "fp32_precision", None)
    return bool(backend.allow_tf32 if precision is None else precision == "tf32")


class Jitter(EagerMode):
    """Runs ops with other rounding errors. An odd ``seed`` mirrors the even one before it."""

    def __init__(self, seed: int, strength: float = 1.0) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._seed, self._strength = seed, strength * (-1) ** seed
        self._generators: dict[torch.device, torch.Generator] = {}
        self.coarsest_eps = 0.0
        """The largest epsilon among the formats that the arithmetic was done in."""
        self.has_jumps = False
        """Whether an op turns a small difference into a large one, as picking an expert does."""

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, op.__name__.partition(".")[0]
        if tensors.are_traced(args):
            return op(*args, **kwargs)
        is_op = hasattr(op, "_schema")
        is_custom = not is_op or op.namespace not in ("aten", "prim", "profiler", "c10d")
        if is_custom or any(kind.fullmatch(name) for kind in (_PRODUCTS, _CONVOLUTIONS, _SUMS)):
            kept = set(map(id, written(op, args, kwargs))) if is_op else set()
            move = functools.partial(self._moved, name)
            result = op(
                *tree_map_only(torch.Tensor, lambda t: t if id(t) in kept else move(t), args),
                **kwargs,
            )
            return self._drifted(args[0], result) if _LONG_SUMS.fullmatch(name) else result
        result = op(*args, **kwargs)
        if _JUMPS.fullmatch(name) or op.__name__ in ("max.dim", "min.dim"):
            self.has_jumps |= any(t.is_floating_point() for t in tensors.leaves(args))
        if torch.Tag.pointwise not in op.tags or _EXACT.fullmatch(name.removesuffix("_")):
            return result
        if not isinstance(result, torch.Tensor) or (moved := self._moved(name, result)) is result:
            return result
        # A whole number, such as a position, is exact however it is worked out.
        return result.copy_(torch.where(result == result.round(), result, moved))

    def _drifted(self, terms: Any, result: Any) -> Any:
        """Shift a long sum as if added in turn, where like terms round alike. Eager adds pairs."""
        if type(result) is not torch.Tensor or result.dtype not in (torch.float32, torch.float64):
            return result
        count = terms.numel() // (result.numel() or 1)
        if count < _LONG_SUM:
            return result
        last_places = min(count / 16, _MOST_DRIFT)
        return result.mul_(1 + self._strength * last_places * torch.finfo(result.dtype).eps)

    def _moved(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            return tensor
        if (
            tensor.layout != torch.strided
            or not tensors.is_plain(tensor)
            or not all(tensor.stride())
        ):
            return tensor
        is_tf32 = _uses_tf32(name, tensor)
        eps = _TF32_EPS if is_tf32 else torch.finfo(tensor.dtype).eps
        self.coarsest_eps = max(self.coarsest_eps, eps)
        if tensor.device not in self._generators:
            self._generators[tensor.device] = torch.Generator(tensor.device).manual_seed(
                self._seed // 2
            )
        wide = torch.promote_types(tensor.dtype, torch.float32)
        share = torch.empty_like(tensor, dtype=wide)
        share.uniform_(-1, 1, generator=self._generators[tensor.device])
        moved = (
            share.mul_(_SPREAD * eps * self._strength).mul_(tensor).add_(tensor).to(tensor.dtype)
        )
        moved = torch.where(moved.isfinite(), moved, tensor)
        if moved.stride() == tensor.stride():
            return moved
        # Attention kernels need the alignment that a padded mask's strides give.
        like = torch.empty_strided(
            tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
        )
        with contextlib.suppress(RuntimeError):  # its elements overlap
            return like.copy_(moved)
        return tensor
