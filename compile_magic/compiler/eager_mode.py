"""The base of our dispatch modes, and the way out of them."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

from torch.utils import _python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

_IN_MODE = "_is_in_non_infra_torch_dispatch_mode"


class EagerMode(TorchDispatchMode):
    """Sees each op, also of code that uses ``torch.cond``, which needs Dynamo even in eager."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __enter__(self) -> Any:
        """Enter the mode unseen by torch 2.8, which would skip for good each frame met in it."""
        if hasattr(TorchDispatchMode, "ignore_compile_internals"):
            return super().__enter__()  # type: ignore[no-untyped-call]
        with patch.object(_python_dispatch, _IN_MODE, getattr(_python_dispatch, _IN_MODE)):
            return super().__enter__()  # type: ignore[no-untyped-call]


def unwatched() -> AbstractContextManager[Any]:
    """Leave every dispatch mode for a block. Dynamo runs no compiled code under one."""
    context: AbstractContextManager[Any] = _python_dispatch._disable_current_modes()
    return context


def is_only_mode(mode: TorchDispatchMode) -> bool:
    return _python_dispatch._get_current_dispatch_mode_stack() == [mode]
