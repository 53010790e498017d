"""Check each index before its op runs.

On a GPU an index out of range is no error to catch: it ends the CUDA context. In a compiled CPU
kernel it aborts the process. So a step that the user never took is first run eagerly, like this.
"""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any

import torch

from compile_magic.compiler import tensors
from compile_magic.compiler.eager_mode import EagerMode

_BY_DIMENSION = re.compile(r"(index_(select|copy|add|fill|reduce)|gather|scatter(_add|_reduce)?)_?")
_BY_LIST = re.compile(r"(_unsafe_|_)?index(_put)?(_impl)?_?")
_BY_CLASS = re.compile(r"nll_loss(2d|_nd)?(_forward)?|cross_entropy_loss")
_PROBABILITIES = re.compile(r"binary_cross_entropy|bernoulli")
_CHECKED = re.compile(
    "|".join(kind.pattern for kind in (_BY_DIMENSION, _BY_LIST, _BY_CLASS, _PROBABILITIES))
    + r"|_?embedding(_bag\w*)?|take|put_?|one_hot|multi_margin_loss|multinomial|_assert_async"
)


class BadIndex(IndexError):
    """An op was about to be given a value that its GPU kernel would assert on."""


def _ranges(name: str, args: tuple[Any, ...], op: Any) -> Iterator[tuple[torch.Tensor, int, int]]:
    """Each tensor of indexes, the least that is allowed, and the length that it indexes into."""
    if "embedding" in name and not name.endswith("backward"):
        yield args[1], 0, len(args[0])
    elif name in ("take", "put", "put_"):
        yield args[1], -args[0].numel(), args[0].numel()
    elif name == "one_hot" and len(args) > 1 and args[1] > 0:
        yield args[0], 0, args[1]
    elif name == "multi_margin_loss":
        yield args[1], 0, args[0].shape[-1]
    elif _BY_CLASS.fullmatch(name) and not args[1].is_floating_point():
        given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False))
        targets = args[1].masked_fill(args[1] == given.get("ignore_index", -100), 0)
        yield targets, 0, args[0].shape[min(args[0].dim() - 1, 1)]
    elif _BY_DIMENSION.fullmatch(name) and args[0].dim():
        length = args[0].shape[args[1]]
        yield args[2], -length if name.startswith("index_fill") else 0, length
    elif _BY_LIST.fullmatch(name):
        dimension = 0
        for index in args[1]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask:
                yield index, -args[0].shape[dimension], args[0].shape[dimension]
            dimension += index.dim() if is_mask else 1


def _has_numbers(tensor: torch.Tensor) -> bool:
    is_capturing = tensor.is_cuda and torch.cuda.is_current_stream_capturing()
    is_ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_nested
    return is_ordinary and not (tensor.is_meta or is_capturing)


@functools.cache
def _checked_name(op: Any) -> str | None:
    name: str = op.__name__.partition(".")[0]
    return name if _CHECKED.fullmatch(name) and op.namespace == "aten" else None


def check_indexes(op: Any, args: tuple[Any, ...]) -> bool:
    """Raise BadIndex for a value that the op would assert on. Says if the op is one we check."""
    if (name := _checked_name(op)) is None:
        return False
    if not all(map(_has_numbers, tensors.leaves(args))):
        return True
    for index, least, length in _ranges(name, args, op):
        wide = index.long()  # a narrow dtype cannot hold the bounds
        if bool(((wide >= length) | (wide < least)).any()):
            raise BadIndex(f"an index of {name} is out of range for a length of {length}")
    if name == "multinomial":
        if not (args[0].isfinite() & (args[0] >= 0)).all() or not args[0].any(-1).all():
            raise BadIndex("multinomial was given a probability that is negative or not finite")
    elif _PROBABILITIES.fullmatch(name) and op._overloadname != "p":
        if not ((args[0] >= 0) & (args[0] <= 1)).all():
            raise BadIndex(f"{name} was given a probability outside 0 to 1")
    elif name == "_assert_async" and not args[0].all():
        raise BadIndex("an assertion on a tensor failed")
    return True


class CheckedIndexes(EagerMode):
    """Checks each op's indexes, and follows integers cast from floats, which rounding moves."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._from_floats: set[int] = set()
        self.rounded_indexes: list[int] = []
        """The sum of each tensor of indexes that derives from floats."""

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        cut = [t for t in _whole_numbers(args) if tensors.storage_id(t) in self._from_floats]
        if check_indexes(op, args):
            self.rounded_indexes += [int(tensor.sum()) for tensor in cut]
        result = op(*args, **(kwargs or {}))
        is_cast = op.__name__.startswith(("_to_copy", "to.")) and args[0].is_floating_point()
        if cut or is_cast:
            self._from_floats.update(map(tensors.storage_id, _whole_numbers(result)))
        return result


def _whole_numbers(values: Any) -> list[torch.Tensor]:
    found = (t for t in tensors.leaves(values) if t.dtype in (torch.int32, torch.int64))
    return [tensor for tensor in found if _has_numbers(tensor) and tensor.layout == torch.strided]


def on_a_gpu_checking_indexes() -> contextlib.AbstractContextManager[Any]:
    """Check indexes in a block of eager code if CUDA is in use. A CPU raises by itself."""
    return CheckedIndexes() if torch.cuda.is_initialized() else contextlib.nullcontext()
