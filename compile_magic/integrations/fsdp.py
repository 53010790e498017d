"""FSDP2: modules whose weights are gathered for a call, and freed after it."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from compile_magic.compiler import sharding

is_gathered = sharding.is_gathered


def is_wrapped(value: Any) -> bool:
    library = sys.modules.get("torch.distributed.fsdp")
    return isinstance(value, getattr(library, "FSDPModule", ()))


def set_gathered(module: Any, gathered: bool) -> None:
    """Gather a module's weights, or shard them again. Every rank must do this alike."""
    (module.unshard if gathered else module.reshard)()


@contextlib.contextmanager
def sharded(objects: Iterable[Any]) -> Iterator[None]:
    """A block that starts from the shards, which are the only lasting copy of the weights."""
    modules = list(filter(is_wrapped, objects))
    with contextlib.ExitStack() as stack:
        if modules:
            stack.enter_context(sharding.bookkeeping_unwatched())
        for module in filter(is_gathered, modules):
            module.reshard()
            stack.callback(module.unshard)
        yield


def innermost(models: Iterable[Any]) -> list[Any]:
    """The innermost FSDP modules: the ones to compile, as FSDP's hooks cannot be traced."""
    wrapped = [part for model in models for part in model.modules() if is_wrapped(part)]
    return [part for part in wrapped if sum(map(is_wrapped, part.modules())) == 1]
