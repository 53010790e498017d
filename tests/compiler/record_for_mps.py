"""Write the wrapper that Inductor generates for Apple's MPS, from fake tensors on any machine.

python -m tests.compiler.record_for_mps NAME

Only the code generator runs. No Metal compiler has seen the result.
"""

import sys
from unittest.mock import patch

import torch
from torch._inductor.debug import DebugContext
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from tests.compiler.record_on_gpu import without_paths
from tests.compiler.recordings import RECORDED


def block(x, weight):
    h = torch.ops.aten.mm(x.sin(), weight)
    return (h.relu().sum(1),)


def wrapper_code():
    fake = FakeTensorMode(shape_env=ShapeEnv())
    with fake:
        inputs = [torch.empty(32, 64, device="mps"), torch.empty(64, 64, device="mps")]
        module = make_fx(block, select_decomp_table())(*inputs)
    graph = GraphLowering(module, inputs, fake.shape_env, is_inference=True)
    with (
        V.set_fake_mode(fake),
        V.set_graph_handler(graph),
        V.set_debug_handler(DebugContext()),
        patch.object(torch.backends.mps, "get_core_count", lambda: 8, create=True),
    ):
        graph.run(*inputs)
        return graph.codegen()[0].value


if __name__ == "__main__":
    (RECORDED / f"{sys.argv[1]}.txt").write_text(without_paths(wrapper_code()))
