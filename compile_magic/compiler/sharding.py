"""FSDP2's own bookkeeping."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch

from compile_magic.compiler.eager_mode import unwatched

_HOOKS = ("unshard", "wait_for_unshard", "reshard", "post_backward", "finalize_backward")


def is_gathered(module: Any) -> bool:
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group])
    return any(group.is_unsharded for group in groups)


def _apart(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not torch._C._len_torch_dispatch_stack():
            return method(*args, **kwargs)
        with unwatched(), torch._C.DisableTorchFunction():
            return method(*args, **kwargs)

    return call


@contextlib.contextmanager
def bookkeeping_unwatched() -> Iterator[None]:
    """Hide FSDP's hooks from our modes: buffers that it refills must not be saved or widened."""
    from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup as Group

    with contextlib.ExitStack() as stack:
        for name in _HOOKS:
            stack.enter_context(patch.object(Group, name, _apart(getattr(Group, name))))
        yield
