"""Hand-written Triton kernels. With no GPU they run in Triton's interpreter, or are only built."""

import subprocess
import sys

import pytest

from compile_magic.compiler import own_triton, profiler
from compile_magic.compiler.captured import Graph, SourceOp
from compile_magic.compiler.inductor.cache_files import stage_text
from compile_magic.compiler.inductor.wrapper import parse
from compile_magic.compiler.observed import Launched
from compile_magic.explain.kernels import listing
from compile_magic.explain.texts import Texts
from compile_magic.explain.work import of_launches
from tests.compiler.recordings import rows_of, trace_from, wrapper

KERNELS = """
import triton, triton.language as tl

@triton.jit
def add_into(total, x, N: tl.constexpr):
    i = tl.arange(0, N)
    tl.store(total + i, tl.load(total + i) + tl.load(x + i))

def bench(call, quantiles):
    call()
    return [next(times)] * 3

times = iter([2.0, 1.0])
configs = [triton.Config({"BLOCK": 16}, num_warps=1), triton.Config({"BLOCK": 32}, num_warps=2)]

@triton.autotune(configs, key=[], do_bench=bench)
@triton.jit
def double(x, out, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, 2 * tl.load(x + i))

total, ones = torch.zeros(64, device=device), torch.ones(64, device=device)
def launch(half):
    add_into[(1,)](total, half, N=64)
if device == "cpu":  # Dynamo cannot trace the interpreter
    launch = torch.compiler.disable(launch)
def f(x):
    launch(x * 0.5 + 0.5)
    return total.log1p()
"""


@pytest.fixture
def kernels(shell, device, monkeypatch):
    pytest.importorskip("triton")
    if device == "cpu":
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    shell.run(KERNELS)


def users(variant):
    return [kernel for kernel in variant.kernels if kernel.is_users]


def test_a_cell_that_only_launches_one_shows_its_source_line_and_settings(shell, kernels, device):
    ran = shell.run("%%show_kernels\nfor _ in range(3):\n    add_into[(1,)](total, ones, N=64)")
    (kernel,) = ran.variant.kernels
    assert shell["total"][0] == kernel.calls == 3
    assert (kernel.name, kernel.language, kernel.is_users) == ("add_into", "triton", True)
    assert ran.report.sources[kernel.source_id].startswith("@triton.jit\ndef add_into(total")
    assert [(o.line, o.code.strip()) for o in kernel.origins] == [
        (3, "add_into[(1,)](total, ones, N=64)")
    ]
    assert (kernel.launch.config["N"], kernel.shapes) == (64, "f32[64], f32[64]")
    assert (kernel.time_s is None) == (device == "cpu")
    assert ran.report.summary.startswith("1 Triton kernel")
    staged = shell.run("%show_kernels --stage ptx")
    assert ("interpreter" in staged.notes) == (not staged.variant.kernels[0].stages)
    assert bool(staged.variant.kernels[0].stages) == (device == "cuda")


def test_the_autotuners_choice_is_shown_and_its_trials_are_not(shell, kernels):
    run = sys.modules["triton"].JITFunction.run
    ran = shell.run("%%show_kernels\ndouble[lambda meta: (64 // meta['BLOCK'],)](ones, total)")
    (kernel,) = ran.variant.kernels
    assert (kernel.calls, kernel.origins[0].line) == (1, 2)
    assert kernel.launch.config.items() >= {"BLOCK": 32, "num_warps": 2}.items()
    assert "@triton.autotune(" in ran.report.sources[kernel.source_id]
    assert sys.modules["triton"].JITFunction.run is run


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_in_a_benchmark_it_has_its_own_line_and_time(shell, kernels, backend):
    ran = shell.bench("f(ones)", f"--backend {backend} --repeat 3")
    (kernel,) = users(ran.variant)
    assert shell["total"][0] == 1
    assert [origin.code.strip() for origin in kernel.origins] == [
        "add_into[(1,)](total, half, N=64)"
    ]
    assert (kernel.ops, kernel.fusion, kernel.calls) == ([], None, 1)
    assert kernel.time_s > 0
    assert ran.report.eager.split.launches == 4
    others = [other for other in ran.variant.kernels if not other.is_users]
    assert not [o for other in others for o in other.origins if "add_into" in o.code]


def test_one_inside_a_custom_op_is_listed_too(shell, kernels):
    shell.run("""
        @torch.library.custom_op("own_triton::added", mutates_args=())
        def added(x: torch.Tensor) -> torch.Tensor:
            out = x.clone()
            add_into[(1,)](out, x, N=64)
            return out
        added.register_fake(torch.empty_like);
    """)
    (kernel,) = users(shell.bench("added(ones).sin()", "--backend eager --repeat 3").variant)
    assert kernel.origins[0].code.strip() == "add_into[(1,)](out, x, N=64)"


def test_a_mark_inside_another_takes_only_its_own_kernels():
    """A recorded library call launches four kernels. A mark is put around the second launch."""
    rows = rows_of("training")
    outer = next(row for row in rows if row["name"] == f"{profiler._MARK}0")
    launches = [
        row
        for row in rows
        if row["name"].startswith(("cudaLaunch", "cuLaunch", "cudaMemset"))
        and outer["start_ns"] < row["start_ns"] < outer["end_ns"]
    ]
    inner = launches[1] | {"name": f"{profiler._MARK}99", "linked_correlation_id": 0}
    unlinked = [row | {"linked_correlation_id": 0} for row in (*rows, inner)]
    assert [kernel.mark for kernel in trace_from(unlinked).kernels[:4]] == [0, 99, 0, 0]


def test_in_a_wrapper_it_is_not_given_its_neighbours_ops():
    """``record_own_kernel`` made this wrapper. It has no provenance, as after a cache hit."""
    code = wrapper("own-kernel")
    names = ("mul", "add", "triton_kernel_wrapper_mutation", "log1p")
    lines = (1, 1, 2, 3)
    ops = [SourceOp(n, n, ("net.py", at), None, None) for n, at in zip(names, lines, strict=True)]
    graph, texts = Graph((0, 0), "", ops), Texts()
    work = of_launches(Launched(graph, code, launch) for launch in parse(code.code).launches)
    found = listing(work, {}, None, {}, texts).kernels
    assert [(k.is_users, k.ops, [o.line for o in k.origins]) for k in found] == [
        (False, ["mul", "add"], [1]),
        (True, [], [2]),
        (False, ["log1p"], [3]),
    ]
    shown = texts.sources[found[1].source_id].split("\n")[found[1].body_line - 1]
    assert shown.startswith("def add_into(")


@pytest.mark.slow
def test_inductors_scheduler_gives_it_its_line_and_its_neighbours_theirs():
    pytest.importorskip("triton")
    script = (
        "from tests.compiler.record_own_kernel import generated_graph\n"
        "graph = generated_graph()\n"
        "found = graph.wrappers[0].provenance.values()\n"
        "print([[graph.ops[index].op[:6] for index in item.sources] for item in found])"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.strip() == "[['mul', 'add'], ['triton'], ['log1p']]", done.stderr


@pytest.mark.slow
def test_a_kernel_that_triton_built_gives_its_ptx_and_settings(shell, tmp_path, monkeypatch):
    """Triton builds for an H100 without one. Registers are known only once it is loaded."""
    triton = pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    shell.run("""
        import triton, triton.language as tl
        @triton.jit
        def twice(x):
            return 2 * x
        @triton.jit
        def scale(x, N: tl.constexpr):
            tl.store(x + tl.arange(0, N), twice(tl.load(x + tl.arange(0, N))))
    """)
    source = triton.compiler.ASTSource(shell["scale"], {"x": "*fp32", "N": "constexpr"}, {"N": 64})
    target = triton.backends.compiler.GPUTarget("cuda", 90, 32)
    built = triton.compile(source, target=target, options={"num_warps": 2})
    binary = own_triton.binary_of(shell["scale"], {"N": 64}, built)
    assert binary.launch.config.items() >= {"N": 64, "num_warps": 2}.items()
    assert ".entry scale(" in stage_text(binary, "ptx")
    assert "def twice(x):" in own_triton.source_of(shell["scale"])


@pytest.mark.slow
def test_this_torchs_triton_kernels_are_read_and_can_be_edited():
    """Torch 2.16 pastes them into the wrapper as code, where earlier ones quote them."""
    pytest.importorskip("triton")
    script = """
from compile_magic.compiler.inductor import editable, wrapper
from tests.compiler.record_own_kernel import generated_graph, scan_and_softmax
made = generated_graph(scan_and_softmax, cpu_backend="triton").wrappers[0]
parsed = wrapper.parse(made.code)
for launch in parsed.launches:
    definition = parsed.definitions[launch.name]
    original = editable.Original(definition)
    source = editable.module_of(original, editable.cell_text(original)).source
    again = wrapper.parse(made.code.replace(
        definition.text, editable.redefined(definition, source, launch.name)
    ))
    print(
        launch.language,
        source.count("@triton.jit"),
        "filename=__file__" in source,
        len(made.provenance[launch.line].sources),
        [other.name for other in again.launches] == [other.name for other in parsed.launches],
    )
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["triton 2 True 3 True", "triton 1 True 2 True"], done.stderr
