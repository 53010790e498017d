"""Notice when a model's weights change, so that no copy of them goes stale."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from compile_magic.fast.installing import Faster, Function, Stage, holding, method_of
from compile_magic.fast.tensors import is_dense_tensor, span_of

_SAMPLED = 8
"""How many values of each weight are compared at every call."""
_QUICK_TO_CAST = 1 / 128
"""The share of a GPU's memory that it casts in about the time for which a wait leaves it idle."""
_version_of = operator.attrgetter("_version")
Replacements = Iterable[tuple[dict[str, Any], str, torch.Tensor]]
"""Each is a module's table of parameters, a name in it, and the tensor to use there."""


@contextlib.contextmanager
def _unobserved() -> Iterator[None]:
    """Keep our own ops from the caller's dispatch and function modes."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        yield


def _few_values(tensor: torch.Tensor) -> torch.Tensor:
    """A view of some values, spread over its memory."""
    count = min(_SAMPLED, span := span_of(tensor))
    return tensor.detach().as_strided((count,), (max((span - 1) // max(count - 1, 1), 1),))


def _has_values(value: Any) -> bool:
    return is_dense_tensor(value) and value.numel() > 0 and not value.is_meta


class Weights:
    """The parameters, buffers and other tensors of some modules, as they are now."""

    def __init__(self, models: Iterable[torch.nn.Module]) -> None:
        modules = list({id(m): vars(m) for model in models for m in model.modules()}.values())
        names = "_parameters", "_buffers", "_modules"
        self._tables = [own[name].values() for own in modules for name in names if own[name]]
        """Views, which follow the modules' tables."""
        self._others = [(own, k) for own in modules for k, v in own.items() if torch.is_tensor(v)]
        self._objects = self._present_objects()
        self._tensors = list({id(t): t for t in self._objects if _has_values(t)}.values())
        self._counted = [tensor for tensor in self._tensors if not tensor.is_inference()]
        self._views: dict[Any, list[torch.Tensor]] = {}
        with _unobserved():
            for tensor in self._tensors:
                self._views.setdefault((tensor.device, tensor.dtype), []).append(
                    _few_values(tensor)
                )
            self._marks, self._values = self._present_marks(), self._present_values()

    def _present_objects(self) -> list[Any]:
        listed = itertools.chain.from_iterable(self._tables)
        return [*listed, *(own.get(name) for own, name in self._others)]

    def _present_marks(self) -> list[int]:
        return [*map(torch.Tensor.data_ptr, self._tensors), *map(_version_of, self._counted)]

    def _present_values(self) -> list[torch.Tensor]:
        return [torch.cat(views).view(torch.uint8) for views in self._views.values()]

    def were_replaced_or_updated(self) -> bool:
        """All that can be told without a look at their values."""
        objects = self._present_objects()
        if len(objects) != len(self._objects) or not all(map(operator.is_, objects, self._objects)):
            return True
        with _unobserved():
            return self._present_marks() != self._marks

    def have_other_values(self) -> bool:
        """Neither a write through ``.data`` nor a fused optimizer moves a version counter."""
        with _unobserved():
            return not all(map(torch.equal, self._present_values(), self._values))

    def had_other_values_before(self, work: Callable[[], Any]) -> tuple[bool, Any]:
        """The same, and the result of some work. A GPU is given that first, so it never idles."""
        for device, stream in self._streams.items():
            stream.wait_stream(torch.cuda.current_stream(device))
        result = work()
        with contextlib.ExitStack() as stack:
            for stream in self._streams.values():
                stack.enter_context(torch.cuda.stream(stream))
            return self.have_other_values(), result

    @functools.cached_property
    def _streams(self) -> dict[torch.device, Any]:
        gpus = (device for device, _ in self._views if device.type == "cuda")
        return {device: torch.cuda.Stream(device, priority=-1) for device in gpus}


def once_per_generate(
    faster: Faster, stage: Stage, context: Callable[[], contextlib.AbstractContextManager[Any]]
) -> None:
    """If the model has a ``generate``, hold a context for all of it and not token by token."""

    def layer(generate: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            with context():
                return generate(*args, **kwargs)

        return call

    if hasattr(faster.owner, "generation_config") and faster.name != "generate":
        method_of(faster.owner, "generate").add(stage, layer)


def _is_quick_to_cast(weights: list[torch.Tensor]) -> bool:
    devices = {weight.device for weight in weights}
    if len(devices) != 1 or not weights[0].is_cuda:
        return False
    memory_bytes = torch.cuda.get_device_properties(*devices).total_memory
    return bool(sum(weight.nbytes for weight in weights) <= _QUICK_TO_CAST * memory_bytes)


class Copies:
    """Converted copies that take the place of a model's weights while it is called."""

    def __init__(
        self,
        faster: Faster,
        convert: Callable[[torch.nn.Module], Replacements],
        *,
        are_casts: bool = False,
    ) -> None:
        """Comparing values waits for a GPU. So small copies that ``are_casts`` are cast again."""
        if not isinstance(faster.owner, torch.nn.Module):
            raise TypeError("This converts a module's weights. Pass the module, or a method of it.")
        self._model, self._convert, self._are_casts = faster.owner, convert, are_casts
        self._cast_again: Callable[[], Any] | None = None
        self._weights: Weights | None = None
        self._copies: list[tuple[dict[str, Any], str, torch.Tensor]] = []
        self.replaced: Replacements = ()
        """The weights that the copies stand for."""
        self.lock, self._are_in_place = threading.RLock(), False

    def _convert_anew(self) -> None:
        self._weights, self._copies, self.replaced, self._cast_again = None, [], (), None
        with _disable_current_modes(), torch.inference_mode(False), torch.no_grad():
            self._copies = list(self._convert(self._model))
            self.replaced = [(table, name, table[name]) for table, name, _ in self._copies]
            weights = [weight.data for *_, weight in self.replaced]
            if self._are_casts and _is_quick_to_cast(weights):
                copies = [copy.data for *_, copy in self._copies]  # so their versions stay
                self._cast_again = functools.partial(torch._foreach_copy_, copies, weights)
        self._weights = Weights([self._model])

    def _refresh(self) -> None:
        if self._weights is None or self._weights.were_replaced_or_updated():
            self._convert_anew()
        # A graph would not keep the copies alive. The comparison's wait refuses its capture.
        elif self._cast_again and not torch.cuda.is_current_stream_capturing():
            with _unobserved():
                self._cast_again()
        elif self._weights.have_other_values():
            self._convert_anew()

    def _versions(self) -> list[int]:
        with _unobserved():
            return [copy._version for *_, copy in self._copies]

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """Threads take turns, since each would take the other's copies for the weights."""
        with self.lock:
            if self._are_in_place:
                yield
                return
            self._refresh()
            before = self._versions()
            with holding([*self._copies, (vars(self), "_are_in_place", True)]):
                yield
            for (table, name, copy), old, new in zip(
                self._copies, before, self._versions(), strict=True
            ):
                if new != old:  # the call itself has updated this weight
                    table[name].detach().copy_(copy)

    def unless_training(self, function: Function) -> Function:
        """A layer. With gradients on, it uses the weights themselves."""

        def call(*args: Any, **kwargs: Any) -> Any:
            with self.lock if torch.is_grad_enabled() else self.in_place():
                return function(*args, **kwargs)

        return call
