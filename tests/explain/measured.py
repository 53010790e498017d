"""Measurements built by hand, around wrappers that were recorded on a GPU."""

from dataclasses import replace

from compile_magic.compiler.captured import Capture, Graph, Provenance, SourceOp, Span
from compile_magic.compiler.inductor.wrapper import parse
from compile_magic.compiler.observed import DeviceKernel, Launched, Trace, TracedOp
from compile_magic.explain.benchmark import explain
from compile_magic.measure.checked import Check, Judgement, Kind, Value
from compile_magic.measure.measurements import (
    CompiledProfile,
    EagerMeasurements,
    Measurements,
    StepFacts,
    VariantMeasurements,
)
from compile_magic.measure.timing import Samples, WarmUp
from compile_magic.report.model import Environment
from tests.compiler.recordings import wrapper

PRODUCT, NORM = ("net.py", 7), ("net.py", 8)
"""The lines of the library call, and of the generated kernel."""


def samples(median_s, rounds=20):
    return Samples(1, [median_s * (1 + 0.001 * (turn % 3 - 1)) for turn in range(rounds)])


def op(name, time_s, position=PRODUCT):
    return TracedOp(name, position, None, True, False, Span(time_s, [name]))


def profiled(product_s, norm_s, *, times=1, name="training", others=()):
    """The fields of a variant that launches a matrix product and a fused kernel, ``times`` over."""
    code = wrapper(name)
    launches = parse(code.code).launches
    code.provenance = {x.line: Provenance([i], list(x.aten_ops)) for i, x in enumerate(launches)}
    ops = [SourceOp(n, n, at, None, None) for n, at in (("linear", PRODUCT), ("norm", NORM))]
    graph = Graph((0, 0), "def forward(self): ...", ops, wrappers=[code], finished=True)
    launched = [
        Launched(graph, code, launch, span=Span(time_s / times, [launch.name]))
        for _ in range(times)
        for launch, time_s in zip(launches, (product_s, norm_s), strict=True)
    ]
    replayed = name == "cuda-graphs"
    kernels = [DeviceKernel(x.launch.name, x.span.time_s, None, replayed) for x in launched]
    return {
        "graphs_run": [graph],
        "capture": Capture(graphs=[graph]),
        "profile": CompiledProfile(
            launched, True, Trace([*kernels, *others], 0.0), [*others], 2**29
        ),
    }


def measurements(compiled_s=1.0, *, ops=None, step=None, device="cuda:0", run=None, **variant):
    """Eager takes a second."""
    eager = EagerMeasurements(samples=samples(1.0), ops=ops)
    fields = {
        "samples": samples(compiled_s),
        "warm_up": WarmUp(compiled_s, 10.0),
        "check": Check(
            values=[Value(name="output", kind=Kind.OUTPUT, result=Judgement.CLOSE, dtype="float32")]
        ),
    }
    facts = StepFacts(code="model(x)", targets={"model": False}, on_accelerator=device != "cpu")
    return Measurements(
        environment=Environment(torch="2", device=device, device_name="A device", threads=1),
        step=replace(facts, **(step or {})),
        eager=eager,
        variants=[VariantMeasurements(**fields | variant).against(eager)],
        **(run or {}),
    )


def report_of(*args, **kwargs):
    return explain(measurements(*args, **kwargs)).report
