"""A gradient that rounding moved across a kink passes, and a wrong one does not."""

import pytest

from tests.state.twin import bench_like_a_plain_run
from tests.training.models import SKEWED

# In each branch, one input of the ReLU is 2e-7 above zero. The backend rounds it to below.
ON_THE_EDGE = """
class Branches(nn.Module):
    def __init__(self, x):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 32) for _ in range(12))
        for layer in self.layers:
            layer.bias.data[0] = 2e-7 - x[0].double() @ layer.weight.data[0].double()

    def forward(self, x):
        return sum(layer(x).relu() for layer in self.layers)

def rounding(backward=lambda gradients: gradients):
    def forward(graph, inputs):
        for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.relu.default):
            with graph.graph.inserting_before(node):
                node.args = (graph.graph.call_function(torch.sub, (node.args[0], 5e-7)),)
        graph.recompile()
        return make_boxed_func(graph)

    def changed(graph, inputs):
        return make_boxed_func(lambda *args: backward(graph(*args)))

    return aot_autograd(fw_compiler=forward, bw_compiler=changed)

torch.manual_seed(0)
x = torch.randn(64, 4)
model = Branches(x)
"""
FLAGS = "--backend rounded --repeat 2 --no-profile"
STEP = "model(x).sum().backward()"


def test_a_relu_that_rounding_flips_is_no_mismatch_and_the_weights_are_put_back(shell):
    setup = SKEWED + ON_THE_EDGE + "rounded = rounding()\npending = model(x).square().sum()"
    ran = bench_like_a_plain_run(shell, setup, STEP, FLAGS, then="pending.backward()")
    assert (ran.variant.status, ran.variant.accuracy.passed) == ("ok", True)
    assert "at weights 0.1% away" in ran.variant.accuracy.reason


@pytest.mark.parametrize(
    "factor",
    ["1.01", "1 + 0.002 * next(calls) * model.layers[0].bias.equal(first)"],
    ids=["everywhere", "erratic at these weights alone"],
)
def test_a_wrong_backward_pass_at_a_kink_fails(shell, factor):
    shell.run(SKEWED + ON_THE_EDGE)
    shell.run(f"""
        import itertools
        calls, first = itertools.count(1), model.layers[0].bias.detach().clone()
        def scaled(gradients):
            factor = {factor}
            return [None if g is None else g * factor for g in gradients]
        rounded = rounding(scaled)
    """)
    assert shell.bench(STEP, FLAGS).variant.status == "mismatch"
