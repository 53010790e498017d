"""Run code in float64 without touching the model: each op's arguments are widened as it runs."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch.nn.attention import flex_attention
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from compile_magic.compiler import backward, tensors
from compile_magic.compiler.eager_mode import EagerMode
from compile_magic.compiler.eager_trace import in_backward, written
from compile_magic.runtime.devices import has_float64

_CASTS = ("to", "type", "type_as", "half", "bfloat16", "float")
_PICK_KERNELS_BY_DTYPE = ("scaled_dot_product_attention", "flex_attention", "lstm", "gru")
_NARROWER = (torch.float32, torch.bfloat16, torch.float16)


def _as(dtype: torch.dtype, value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.to(dtype)
    if isinstance(value, torch.dtype) and value.is_floating_point:
        return dtype
    return value


def _lacks_float64(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not has_float64(value.device)


def _widen(value: Any) -> Any:
    """A float tensor or dtype as float64; float32 on Apple's MPS, which has nothing wider."""
    return _as(torch.float32 if _lacks_float64(value) else torch.float64, value)


def _is_narrow(value: Any) -> bool:
    is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
    return is_float and value.dtype != torch.float64


@dataclass
class Widening:
    """How a float64 run is going."""

    fell_back: bool = False
    """Whether some op had no float64 kernel."""
    rounded_by_cast: bool = False
    """Whether a cast in the code rounded to 16 bits or fewer."""
    in_users_cast: bool = False


@contextlib.contextmanager
def in_float64(widening: Widening | None = None) -> Iterator[None]:
    """Run a block in float64. Casts written in the code still round; those of autocast do not."""
    widening = widening or Widening()

    def also_in_backward(run: Callable[..., Any]) -> Callable[..., Any]:
        """Widen in backward too: checkpointing calls the model there, outside the outer mode."""

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            with _WideCalls(widening):
                return run(*args, **kwargs)

        return wrapper

    with (
        patch.object(torch.nn.RNNBase, "check_input", lambda *args: None),  # it compares dtypes
        patch.object(flex_attention, "_validate_sdpa_input", lambda *args, **kwargs: None),
        backward.wrapped(also_in_backward),
        torch.autograd.set_multithreading_enabled(False),
        _WideCalls(widening),
        _WideOps(widening),
    ):
        yield


class _WideCalls(TorchFunctionMode):
    """Widens calls that refuse mixed dtypes before any op runs, as ``conv2d`` does for a bias."""

    def __init__(self, widening: Widening) -> None:
        super().__init__()
        self._widening = widening

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name in _CASTS:
            self._widening.in_users_cast = True
            try:
                return func(*args, **kwargs)
            finally:
                self._widening.in_users_cast = False
        if name not in _PICK_KERNELS_BY_DTYPE:
            try:
                return func(*args, **kwargs)
            except RuntimeError as error:
                writes = name.endswith("_") or kwargs.get("out") is not None  # a copy would not
                if (
                    writes
                    or name in ("backward", "grad")
                    or isinstance(error, torch.OutOfMemoryError)
                ):
                    raise
                if not any(map(_is_narrow, tree_leaves((args, kwargs)))):
                    raise
        args, kwargs = tree_map_only(torch.Tensor, _widen, (args, kwargs))
        return func(*args, **kwargs)


class _WideOps(EagerMode):
    def __init__(self, widening: Widening) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._widening = widening

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, op.__name__.partition(".")[0]
        if not hasattr(op, "_schema") or tensors.are_traced(args):
            return op(*args, **kwargs)
        self._widening.fell_back |= any(map(_lacks_float64, tensors.leaves(args)))
        # Autograd casts each gradient to its input's dtype, and checks that it got that dtype.
        if name == "_to_copy" and in_backward() and not torch.is_grad_enabled():
            return op(*args, **kwargs)
        if name in ("_to_copy", "to", "type_as") and self._widening.in_users_cast:
            result = op(*args, **kwargs)
            if result is args[0] or not result.is_floating_point():
                return result
            self._widening.rounded_by_cast |= result.element_size() < min(4, args[0].element_size())
            return _widen(result)
        reads_layout = name.startswith("as_strided")  # a widened copy would have no gaps
        if (op.is_view and name not in ("to", "type_as")) or reads_layout or "c10d" in op.namespace:
            return op(*args, **kwargs)
        if name == "_softmax" or name == "_log_softmax":
            args = (*args[:2], False)  # half_to_float
        try:
            return _run(op, args, kwargs, _widen)
        except torch.OutOfMemoryError:
            return _on_host(op, args, kwargs)
        except (RuntimeError, TypeError, AssertionError) as error:
            for dtype in _NARROWER:
                with contextlib.suppress(RuntimeError, TypeError, AssertionError):
                    result = _run(op, args, kwargs, functools.partial(_as, dtype))
                    self._widening.fell_back = True
                    return result
            raise error from None


def _run(op: Any, args: Any, kwargs: dict[str, Any], convert: Callable[[Any], Any]) -> Any:
    """Run an op on converted arguments, and pass on what it writes to the real ones."""
    converted: dict[int, Any] = {}
    own_args, own_kwargs = tree_map(
        lambda value: converted.setdefault(id(value), convert(value)), (args, kwargs)
    )
    result = op(*own_args, **own_kwargs)
    for tensor in written(op, args, kwargs):
        if converted[id(tensor)] is not tensor:
            tensor.copy_(converted[id(tensor)])
            result = tensor if result is converted[id(tensor)] else result
    return result


def _on_host(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an op on the CPU, for when its widened weights do not fit on the device."""
    device = tensors.leaves(args)[0].device
    result = _run(op, args, kwargs, lambda v: _widen(v.cpu() if torch.is_tensor(v) else v))
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), result)
