"""The default process group's store, and a way out of a collective that will never finish."""

from __future__ import annotations

import contextlib
from datetime import timedelta
from typing import Any

import torch

_UNUSED_TAG = 2**30


def store(prefix: str, *, own_connection: bool = False) -> Any:
    """A part of the store. A thread needs its own connection, or it waits behind the main one."""
    from torch._C._distributed_c10d import PrefixStore  # absent from some builds

    whole: Any = torch.distributed.distributed_c10d._get_default_store()
    return PrefixStore(prefix, whole.clone() if own_connection else whole)


def abort() -> None:
    """Make pending collectives fail. The group cannot be used again."""
    with contextlib.suppress(Exception):  # the run is ending in an error already
        group = torch.distributed.distributed_c10d._get_default_group()
        if "gloo" in torch.distributed.get_backend_config(group):
            _close_gloo(group)
        group.abort()


def _close_gloo(group: Any) -> None:
    """Gloo ignores ``abort``, but closes all connections of a context when a receive times out."""
    peer = (group.rank() + 1) % group.size()
    for tag in range(_UNUSED_TAG, _UNUSED_TAG + 4):  # the tag picks among its network interfaces
        with contextlib.suppress(RuntimeError):
            group.recv([torch.empty(1, device="cpu")], peer, tag).wait(timedelta(milliseconds=50))
