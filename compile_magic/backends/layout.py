"""Give convolutions channels-last weights for a while, without converting the user's own."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from compile_magic.step.prepare import PreparedStep


def convertible(prepared: PreparedStep) -> list[torch.Tensor]:
    """What ``model.to(memory_format=torch.channels_last)`` would change."""
    held = (t for model in prepared.models for t in (*model.parameters(), *model.buffers()))
    layout = torch.channels_last
    return list(
        {
            id(t): t for t in held if t.dim() == 4 and not t.is_contiguous(memory_format=layout)
        }.values()
    )


class ChannelsLast:
    """For a step that leaves its weights alone: resetting any other would undo the swap."""

    def __init__(self, prepared: PreparedStep) -> None:
        self._copies = [
            (tensor, tensor.detach().to(memory_format=torch.channels_last))
            for tensor in convertible(prepared)
        ]

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for tensor, converted in self._copies:
                stack.callback(setattr, tensor, "data", tensor.data)
                tensor.data = converted
            yield
