"""Reading Triton wrappers and GPU profiles, from recordings, so that no GPU is needed."""

import ast

import pytest

from compile_magic.compiler.captured import Graph
from compile_magic.compiler.inductor.probe import define_marked
from compile_magic.compiler.inductor.standalone import file_text
from compile_magic.compiler.inductor.wrapper import body_line, parse
from compile_magic.compiler.observed import Argument, Launched
from compile_magic.compiler.profiler import Marks
from tests.compiler.recordings import trace, wrapper

FUSED = "triton_per_fused_add_addmm_native_layer_norm_relu"


@pytest.mark.parametrize(
    ("name", "launched"),
    [
        ("training", ["extern_kernels.addmm", "triton_per_fused_add_native_layer_norm_relu_0"]),
        ("cuda-graphs", ["extern_kernels.mm", f"{FUSED}_0"]),
        ("template", ["triton_tem_fused_addmm_t_0", f"{FUSED}_1"]),
        ("cpp-wrapper", ["aten.mm", f"{FUSED}_0"]),
    ],
)
def test_launches_come_in_order_with_their_source_nodes(name, launched):
    parsed = parse(wrapper(name).code)
    assert [launch.name for launch in parsed.launches] == launched
    assert parsed.launches[0].source_nodes == ("linear",)
    assert parsed.launches[1].source_nodes[-3:] == ("relu", "layer_norm", "add")
    assert parsed.is_native == (name == "cpp-wrapper")


@pytest.mark.parametrize("name", ["training-backward", "template", "cpp-wrapper"])
def test_each_kernel_is_whole_python_and_opens_at_its_function(name):
    parsed = parse(wrapper(name).code)
    generated = {launch.name for launch in parsed.launches if launch.language == "triton"}
    assert set(parsed.definitions) == generated != set()
    for definition in parsed.definitions.values():
        function = ast.parse(definition.source).body[-1]
        assert (function.name, function.lineno) == (definition.name, body_line(definition))


def test_a_backward_wrapper_is_told_from_a_forward_one():
    assert (wrapper("training").is_backward, wrapper("training-backward").is_backward) == (
        False,
        True,
    )


@pytest.mark.parametrize(
    ("name", "function"), [("training", "call"), ("cuda-graphs", "partition_0")]
)
def test_marking_a_wrapper_builds_no_kernel_and_reaches_its_launches(name, function):
    define_marked(wrapper(name), scope := {})
    assert "__launch__" in scope[function].__code__.co_names
    assert not scope.keys() & parse(wrapper(name).code).definitions.keys()


def test_device_kernels_go_to_the_launch_that_made_them():
    launches = [
        x for n in ("training", "training-backward") for x in parse(wrapper(n).code).launches
    ]
    marks, recorded = Marks(), trace("training")
    for _ in launches:
        marks.begin()
        marks.end().time_s = 0.0
    marks.fill(recorded)
    for launch, span in zip(launches, marks.spans, strict=True):
        assert span.time_s > 0
        assert (span.device_kernels == [launch.name]) == (launch.language == "triton")
    assert len(marks.spans[0].device_kernels) == 4  # one library call
    assert sum(kernel.mark is None for kernel in recorded.kernels) == 7  # the loss, and .grad +=


def test_a_replayed_graph_is_told_from_the_copy_of_its_inputs():
    recorded = trace("cuda-graphs")
    assert [kernel.in_cuda_graph for kernel in recorded.kernels] == [False, True, True, True]
    assert recorded.guards_s == pytest.approx(73.385e-6)


def test_a_saved_triton_kernel_builds_itself_and_runs_on_the_present_stream():
    recorded = wrapper("training")
    launch = parse(recorded.code).launches[1]
    arguments = Argument((32, 64), (64, 1), "float32", "cuda:0"), 32
    text = file_text(Launched(Graph((0, 0), ""), recorded, launch, arguments, (("stream", 7),)))
    ast.parse(text)
    assert f"{launch.name} = async_compile.triton(" in text
    assert "sample((32, 64), (64, 1), torch.float32, 'cuda:0')" in text
    assert "{'stream': torch.cuda.current_stream().cuda_stream}" in text
