"""Compile as in a fresh kernel, and leave the user's own compiled functions as they are.

Dynamo keeps cache entries, the recompile budget and skip flags on the code object, and its only
reset is global. So while a variant is active, each function that Dynamo has met before runs a
private copy of its code. The variant also has its own record of shapes and its own CUDA graphs.
"""

from __future__ import annotations

import atexit
import collections
import contextlib
import gc
import re
import shutil
import sys
import tempfile
import types
from collections.abc import Iterator
from typing import Any

import torch

from compile_magic.compiler.captured import Capture
from compile_magic.compiler.features import Unavailable, optional

_GENERATED = re.compile(
    r"__(compiled_fn|resume_at|builtins_dict|import_|gen_rand|comprehension)|___unnamed_scope"
)
# Before, a cache entry that outlives its backend crashes the process when it is next looked up.
_ENTRIES_OWN_THEIR_BACKEND = torch.__version__ >= "2.10"


def _seen_code() -> dict[int, types.CodeType]:
    from torch._dynamo import convert_frame

    alive = (reference() for reference in list(convert_frame.input_codes.seen))
    return {id(code): code for code in alive if code is not None}


def _is_traced(code: types.CodeType) -> bool:
    """Whether Dynamo traces this code: not its own output, nor what it always skips."""
    from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list
    from torch._dynamo import convert_frame, trace_rules

    if code in convert_frame.output_codes:
        return False
    return bool(_debug_get_cache_entry_list(code)) or not trace_rules.check(code)


def _copy(code: types.CodeType, copies: dict[int, types.CodeType]) -> types.CodeType:
    if id(code) not in copies:  # nested code too: closures made at run time come from it
        consts = (_copy(c, copies) if isinstance(c, types.CodeType) else c for c in code.co_consts)
        copies[id(code)] = code.replace(co_consts=tuple(consts))
    return copies[id(code)]


def _private_code() -> list[tuple[types.FunctionType, types.CodeType, types.CodeType]]:
    """Each function that Dynamo has met, its code, and a copy that Dynamo has not met."""
    codes = {key: code for key, code in _seen_code().items() if _is_traced(code)}
    copies: dict[int, types.CodeType] = {}
    return [
        (function, function.__code__, _copy(function.__code__, copies))
        for function in (gc.get_objects() if codes else ())
        if type(function) is types.FunctionType and id(function.__code__) in codes
    ]


def _forget_parsed_code() -> None:
    """Clear Dynamo's bytecode cache.

    It is keyed on equality, so it would hand a copy the original's nested code.
    """
    from torch._dynamo import bytecode_transformation

    bytecode_transformation._cached_cleaned_instructions.cache_clear()


class Sandbox:
    """One variant's share of Dynamo. Make it after ``torch.compile``, which may add a frame."""

    def __init__(self, unavailable: list[Unavailable]) -> None:
        self._unavailable = unavailable
        self._swaps: list[tuple[types.FunctionType, types.CodeType, types.CodeType]] = []
        self._met: dict[int, types.CodeType] = {}
        self._shapes: Any = None
        self._graph_pools: dict[int, Any] = {}
        self._modules: list[types.ModuleType] = []
        with optional("Isolation from earlier compiles", unavailable):
            self._swaps = _private_code()

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for part, feature in (
                (self._own_code, "Isolation from earlier compiles"),
                (self._own_shapes, "Isolation from earlier compiles' shapes"),
                (self._own_cuda_graphs, "Isolation from your own CUDA graphs"),
                (self._own_modules, "Freeing the generated code"),
            ):
                with optional(feature, self._unavailable):
                    stack.enter_context(part())
            yield

    @contextlib.contextmanager
    def _own_code(self) -> Iterator[None]:
        from torch._dynamo import convert_frame

        seen = convert_frame.input_codes.seen
        count = len(seen)
        _forget_parsed_code()
        for function, _, private in self._swaps:
            function.__code__ = private
        try:
            yield
        finally:
            for function, shared, _ in self._swaps:
                function.__code__ = shared
            _forget_parsed_code()
            alive = (reference() for reference in seen[count:])
            self._met.update({id(code): code for code in alive if code is not None})

    @contextlib.contextmanager
    def _own_shapes(self) -> Iterator[None]:
        from torch._dynamo import pgo

        if self._shapes is None:
            self._shapes = collections.defaultdict(pgo.CodeState)
        shared, pgo._CODE_STATE = pgo._CODE_STATE, self._shapes
        try:
            with torch.compiler.config.patch(job_id=None):  # type: ignore[attr-defined]
                yield
        finally:
            pgo._CODE_STATE = shared

    @contextlib.contextmanager
    def _own_cuda_graphs(self) -> Iterator[None]:
        """Use private CUDA graph pools: the shared one would overwrite outputs the user holds."""
        if not torch.cuda.is_initialized():
            yield
            return
        from torch._inductor import cudagraph_trees

        pools = cudagraph_trees.get_obj(cudagraph_trees.local, "tree_manager_containers")
        shared = dict(pools)
        pools.clear()
        pools.update(self._graph_pools)
        try:
            yield
        finally:
            self._graph_pools = dict(pools)
            pools.clear()
            pools.update(shared)

    @contextlib.contextmanager
    def _own_modules(self) -> Iterator[None]:
        from torch._inductor.codecache import PyCodeCache

        count = len(PyCodeCache.modules)
        try:
            yield
        finally:
            self._modules += [m for m in PyCodeCache.modules[count:] if hasattr(m, "call")]

    def graph_pools(self) -> set[tuple[int, ...]]:
        """The ids of the memory pools of this variant's CUDA graphs."""
        return {tuple(manager.cuda_graphs_thread_pool) for manager in self._managers()}

    def frozen_weights(self) -> list[torch.Tensor]:
        """The constants that this variant's generated code holds."""
        held = (value for module in self._modules for value in vars(module).values())
        return [value for value in held if isinstance(value, torch.Tensor)]

    def _managers(self) -> list[Any]:
        return [pool.tree_manager for pool in self._graph_pools.values() if pool.tree_manager]

    def close(self) -> None:
        """Drop all that was compiled in here."""
        with optional("Dropping the compiled code", self._unavailable):
            from torch._C._dynamo.eval_frame import reset_code
            from torch._inductor.codecache import PyCodeCache

            for code in self._met.values():
                if _is_traced(code):
                    reset_code(code)
            for manager in self._managers():
                manager.shutdown()
            for module in self._modules:  # they hold frozen weights and recorded graphs
                _forget_module(PyCodeCache, module)
        self._met, self._swaps, self._graph_pools, self._modules = {}, [], {}, []


def has_cuda_graphs() -> bool:
    """Whether the user's own compiled code has recorded any CUDA graphs."""
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    try:
        pools = trees.get_obj(trees.local, "tree_manager_containers") if trees else {}
        return any(pool.tree_manager for pool in pools.values())
    except AttributeError:  # there is no telling, so assume the worse
        return bool(torch.cuda.is_initialized())


def _forget_module(cache: Any, module: types.ModuleType) -> None:
    if module in cache.modules and module not in cache.modules_no_attr.values():
        cache.modules.remove(module)
        if sys.modules.get(module.__name__) is module:
            del sys.modules[module.__name__]


@contextlib.contextmanager
def leaving_no_trace(
    scopes: list[dict[str, Any]], unavailable: list[Unavailable]
) -> Iterator[None]:
    """Afterwards, drop the backends that Dynamo kept and the names that it put in ``scopes``."""
    before = [(scope, set(scope)) for scope in {id(scope): scope for scope in scopes}.values()]
    backends: dict[int, Any] = {}
    with optional("Dropping the compiled code", unavailable):
        backends = torch._dynamo.eval_frame.cached_backends
    known = set(backends)
    try:
        yield
    finally:
        for key in set(backends) - known if _ENTRIES_OWN_THEIR_BACKEND else ():
            del backends[key]
        for scope, names in before:
            drop_names(scope, {n for n in scope.keys() - names if _GENERATED.match(n)}, unavailable)


def drop_graphs(capture: Capture) -> None:
    """Remove the globals under which Dynamo installed a capture's graphs."""
    while capture.scopes:
        name, scope = capture.scopes.popitem()
        # Torch 2.8 keeps what eager torch.cond compiles, for every later call of it.
        if not scope.get("__name__", "").startswith("torch._higher_order_ops"):
            drop_names(scope, {name}, capture.unavailable)


def drop_names(scope: dict[str, Any], names: set[str], unavailable: list[Unavailable]) -> None:
    """Remove globals that Dynamo installed, and its plans to remove them later."""
    with optional("Dropping Dynamo's own clean-up", unavailable):
        from torch._dynamo.utils import CleanupManager

        for hooks in list(CleanupManager.instance.values.values()):
            hooks[:] = [hook for hook in hooks if not (hook.scope is scope and hook.name in names)]
    for name in names:
        scope.pop(name, None)


@contextlib.contextmanager
def empty_caches() -> Iterator[None]:
    """Compile into an empty folder, which stays until exit so that ``--stage`` can read it."""
    from torch._inductor.utils import fresh_cache

    folder = tempfile.mkdtemp(prefix="compile-magic-cold-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    with fresh_cache(dir=folder, delete=False):
        yield


def error_policy(*, fall_back: bool) -> contextlib.AbstractContextManager[Any]:
    """For a block, a backend's failure raises, or with ``fall_back`` runs the code eagerly."""
    patch: contextlib.AbstractContextManager[Any] = torch._dynamo.config.patch(
        suppress_errors=fall_back
    )
    return patch
