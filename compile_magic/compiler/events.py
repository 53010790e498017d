"""Read torch's structured trace events into a Capture. This runs inside the compiler."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from compile_magic.compiler.captured import Break, Capture, Graph, Recompiled, Wrapper
from compile_magic.compiler.features import optional


@dataclass(frozen=True)
class _Event:
    compile_id: tuple[Any, Any]
    details: Any
    payload: str


class _Pending:
    """What one event leaves for a later one of the same compile."""

    post_grad = ""
    guard: str | None = None
    last_graphs: dict[tuple[Any, Any], Graph] = {}  # noqa: RUF012


def _graph_of(event: _Event, capture: Capture) -> Graph:
    for graph in reversed(capture.graphs):
        if graph.compile_id == event.compile_id:
            return graph
    # A backward pass is compiled when it first runs, perhaps in a later cell than its forward.
    earlier = _Pending.last_graphs.get(event.compile_id) or Graph(event.compile_id, "")
    capture.graphs.append(replace(earlier, wrappers=[]))
    return capture.graphs[-1]


def _started(event: _Event, capture: Capture) -> None:
    capture.compiles += 1


def _graph(event: _Event, capture: Capture) -> None:
    from compile_magic.compiler.dynamo import graph as dynamo_graph

    # Dynamo may trace a frame twice; only its last graph is used.
    capture.graphs[:] = [
        g for g in capture.graphs if g.finished or g.compile_id != event.compile_id
    ]
    graph = Graph(event.compile_id, event.payload)
    capture.graphs.append(graph)
    _Pending.last_graphs[event.compile_id] = graph
    while len(_Pending.last_graphs) > 32:
        del _Pending.last_graphs[next(iter(_Pending.last_graphs))]
    with optional("Evidence that the compiled code ran", capture.unavailable):
        graph.function_name, scope = dynamo_graph.installed_as()
        if capture.scopes is not None:
            capture.scopes[graph.function_name] = scope
    with optional("The options of this compile", capture.unavailable):
        graph.settings = dynamo_graph.settings()
    with optional("Source lines for kernels", capture.unavailable):
        graph.ops = dynamo_graph.source_ops()


def _bucket(event: _Event, capture: Capture) -> None:
    _graph_of(event, capture).buckets += 1


def _post_grad(event: _Event, capture: Capture) -> None:
    _Pending.post_grad = event.payload


def _output_code(event: _Event, capture: Capture) -> None:
    from compile_magic.compiler.dynamo.graph import repeats_among
    from compile_magic.compiler.inductor import provenance

    graph = _graph_of(event, capture)
    wrapper = Wrapper(event.details["filename"], event.payload, _Pending.post_grad, False)
    wrapper.ahead_of_use = wrapper.is_backward and not graph.finished
    graph.wrappers.append(wrapper)
    with optional("Source lines and fusion for kernels", capture.unavailable):
        wrapper.provenance = provenance.of(wrapper, graph.ops)
        if graph.ops and not graph.finished:
            graph.repeats = repeats_among(graph.ops)


def _cache_hit(event: _Event, capture: Capture) -> None:
    capture.cache_hits += 1
    if found := re.search(r'"time_saved_ns": (\d+)', event.payload):
        capture.saved_s += int(found[1]) / 1e9


def _cache_miss(event: _Event, capture: Capture) -> None:
    capture.cache_misses += 1


def _graph_break(event: _Event, capture: Capture) -> None:
    from compile_magic.compiler.dynamo.graph import caller_position

    if re.search(r"[Rr]ecompile[ _]limit", event.payload):
        capture.hit_limit = True
    capture.breaks.append(Break(event.payload, caller_position()))


def _recompile(event: _Event, capture: Capture) -> None:
    _Pending.guard = event.payload


def _notice_first_use(wrapper: Wrapper) -> None:
    """Wrap the helpers that a wrapper calls first, until the first of them is called."""
    from compile_magic.compiler.inductor.probe import loaded_globals

    scope = loaded_globals(wrapper.key) or {}
    helpers = {n: f for n, f in scope.items() if n.startswith(("empty_strided", "assert_size"))}

    def first_call(helper: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        scope.update(helpers)
        wrapper.ahead_of_use = False
        return helper(*args, **kwargs)

    scope.update({name: functools.partial(first_call, helper) for name, helper in helpers.items()})


def _metrics(event: _Event, capture: Capture) -> None:
    metrics = event.details
    for graph in capture.graphs:
        if graph.compile_id == event.compile_id and not graph.finished:
            graph.finished = True
            for wrapper in graph.wrappers:
                if wrapper.ahead_of_use and capture.scopes is None:
                    _notice_first_use(wrapper)
    if _Pending.guard is not None:
        guard, _Pending.guard = _Pending.guard, None
        from compile_magic.compiler.dynamo.graph import caller_position
        from compile_magic.compiler.positions import is_plumbing

        start = metrics.get("co_filename") or "", metrics.get("co_firstlineno") or 1
        position = caller_position() if is_plumbing(start[0]) else start
        capture.recompiles.append(Recompiled(guard, metrics.get("co_name"), position))
    failure = metrics.get("fail_type") or ""
    if "RecompileLimit" in failure or "recompile limit" in (metrics.get("fail_reason") or ""):
        capture.hit_limit = True
    elif re.search("BackendCompilerFailed|InductorError|InvalidCxx|Triton|GPUTooOld", failure):
        capture.failures.append(metrics.get("fail_reason") or failure)
    _add_phases(metrics, capture.phases_s)


def _add_phases(metrics: dict[str, Any], phases_s: dict[str, float]) -> None:
    """Add a compile's time by phase. Dynamo's timer holds AOTAutograd's, and that Inductor's."""
    total, backend, inductor = (
        (metrics.get(f"{name}_cumulative_compile_time_us") or 0) / 1e6
        for name in ("dynamo", "aot_autograd", "inductor")
    )
    generating = (metrics.get("inductor_code_gen_cumulative_compile_time_us") or 0) / 1e6
    for phase, time_s in (
        ("Dynamo: tracing and guards", total - backend),
        ("Backend: autograd, graph passes, cache", backend - inductor),
        ("Inductor: lowering", inductor - generating),
        ("Inductor: generating and building kernels", generating),
    ):
        if time_s > 0:
            phases_s[phase] = phases_s.get(phase, 0) + time_s


_HANDLERS: dict[str, Callable[[_Event, Capture], None]] = {
    "dynamo_start": _started,
    "dynamo_output_graph": _graph,
    "optimize_ddp_split_child": _bucket,
    "inductor_post_grad_graph": _post_grad,
    "inductor_output_code": _output_code,
    "fx_graph_cache_hit": _cache_hit,
    "fx_graph_cache_miss": _cache_miss,
    "fx_graph_cache_bypass": _cache_miss,
    "dynamo_graph_break_reason": _graph_break,
    "recompile_reasons": _recompile,
    "compilation_metrics": _metrics,
    "bwd_compilation_metrics": _metrics,
}


def handle(destination: Callable[[], Capture], metadata: dict[str, Any], payload: str) -> None:
    """Record one event. Nothing that goes wrong here may fail the user's compile."""
    name, details = next(iter(metadata.items()))
    if name == "artifact":
        name = details.get("name", "")
    if handler := _HANDLERS.get(name):
        capture = destination()
        compile_id = metadata.get("frame_id"), metadata.get("frame_compile_id")
        with optional(f"Torch's {name} record", capture.unavailable, also=(Exception,)):
            handler(_Event(compile_id, details, payload), capture)
