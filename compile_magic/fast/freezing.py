"""Compile with the weights as constants, which Inductor folds and packs for its kernels."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
import torch._inductor.config

from compile_magic.fast.compiling import compiling
from compile_magic.fast.installing import Function, Stage, faster_for, holding, result_for
from compile_magic.fast.weights import Weights, once_per_generate

_MOST_FREEZES = 3
"""Each costs a compile. Weights that change more often than this are not worth freezing."""


class _Frozen:
    """Calls a function frozen while its weights stay as they were, and else compiled as usual."""

    def __init__(self, function: Function, owner: Any, arguments: dict[str, Any]) -> None:
        self._function, self._arguments = function, arguments
        self._owners = [owner] if isinstance(owner, torch.nn.Module) else []
        self._unfrozen = compiling(**arguments)(function)
        self._freezes, self._thread = 0, threading.local()
        self._weights: Weights | None = None
        self._start_again()

    def _start_again(self) -> None:
        graphs: list[torch.nn.Module] = []

        def watch(graph: torch.nn.Module) -> None:
            """A graph holds the weights that it froze, also those of other models that it calls."""
            graphs.append(graph)
            self._weights = Weights([*self._owners, *graphs])

        self._weights = None
        self._freezes += 1
        self._frozen = compiling(**self._arguments, on_graph=watch)(self._function)

    @contextlib.contextmanager
    def checked(self) -> Iterator[None]:
        """Look at the weights now, and not again in the block."""
        own = vars(self._thread)
        if "is_checked" not in own and self._weights is not None and self._weights.have_changed():
            self._start_again()
        with holding([(own, "is_checked", True)]):
            yield

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            with self.checked():
                if self._freezes <= _MOST_FREEZES:
                    # Dynamo must know of freezing too, and it sees none of Inductor's options.
                    with torch._inductor.config.patch(freezing=True):
                        return self._frozen(*args, **kwargs)
        return self._unfrozen(*args, **kwargs)


def compile_frozen(target: Any, **arguments: Any) -> Any:
    """As ``compile``, and with gradients off the weights are frozen into the compiled code.

    When the weights change it compiles again. After the third change it stops freezing them.
    """
    faster, latest = faster_for(target), list[_Frozen]()

    def layer(function: Function) -> Function:
        latest[:] = [_Frozen(function, faster.owner, arguments)]
        return latest[0]

    faster.add(Stage.COMPILE, layer)
    once_per_generate(faster, Stage.DECODING, lambda: latest[0].checked())
    return result_for(faster)
