"""Say which input shapes a result holds for, and what another costs."""

from __future__ import annotations

from compile_magic.explain.unrolled import unrolled_in
from compile_magic.measure.measurements import StepFacts, VariantMeasurements
from compile_magic.report.labels import NO_BACKEND
from compile_magic.report.units import seconds
from compile_magic.settings.backends import traits_of

_MOST_TENSORS = 4
_OF_ONE_GRAPH = (
    "The graph is replayed from about the fifth call. Another shape, or another number that the "
    "code reads, runs without it until that has come often enough for a graph of its own. A "
    "learning rate may change freely, and so may a number that the code names as `varying`."
)


def _listed(tensors: tuple[str, ...]) -> str:
    more = len(tensors) - _MOST_TENSORS
    return f"`{', '.join(tensors[:_MOST_TENSORS])}`" + (f" and {more} more" if more > 0 else "")


def holds_for(variant: VariantMeasurements, step: StepFacts) -> str:
    shapes = [tensors for tensors in (variant.check.shapes if variant.check else ()) if tensors]
    if variant.rewrites.has_decode_loop and variant.is_correct:
        again = "" if variant.backend == NO_BACKEND else " Another batch size compiles again."
        return f"It holds for greedy search and sampling, with texts of any length.{again}"
    if variant.rewrites.is_graphed and variant.is_correct:
        return _OF_ONE_GRAPH
    is_dynamos = variant.backend != NO_BACKEND and traits_of(variant.backend).uses_dynamo
    if not (shapes and variant.is_correct and is_dynamos) or variant.compile_s is None:
        return ""
    cost = f"compiles again, which took {seconds(variant.compile_s)} here"
    if (variant.own_compile or variant.capture).cache_hits:
        cost = "compiles again, and takes longer than this compile did from the cache"
    graphs = " Each new shape also records a CUDA graph." if variant.wants_cuda_graphs else ""
    given = _listed(shapes[0])
    if step.kind == "generation" and not variant.has_static_cache:
        return f"It holds for this batch size, and a cache that grows. Another size {cost}.{graphs}"
    if step.kind == "generation":
        return f"It holds for this batch size and cache length. Another size {cost}.{graphs}"
    if variant.dynamic:
        return (
            f"It was compiled for varying sizes, and timed with {given}. Another dtype or rank, "
            f"a size of 1, or a size that a guard rules out {cost}.{graphs}"
        )
    if len(shapes) > 1:
        return (
            f"It holds for the step's {len(shapes)} shapes, such as {given}. A change in a size "
            f"that did not vary {cost}.{graphs}"
        )
    if unrolled_in(variant.graphs_run):
        return f"It holds for inputs of {given}. Another shape {cost}.{graphs}"
    advice = " `--dynamic` compiles once for most sizes." if variant.dynamic is None else ""
    return f"It holds for inputs of {given}. Another shape {cost}.{graphs}{advice}"
