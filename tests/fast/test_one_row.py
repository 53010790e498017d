"""A bias is added apart from a product of one row, and the answer stays."""

import pytest
import torch

from compile_magic import fast
from compile_magic.fast.one_row import add_biases_apart

pytestmark = pytest.mark.slow


class Layers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(64, 96), torch.nn.Linear(96, 96, bias=False)

    def forward(self, x):
        hidden = self.second(self.first(x)).flatten(0, 1)
        return torch.addmm(self.first.bias, hidden, self.second.weight)


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("casts", [False, True])
def test_only_one_row_is_split_and_its_dtype_stays(rows, casts):
    model, x, sums = Layers(), torch.randn(1, rows, 64), []

    def backend(graph, inputs):
        add_biases_apart(graph)
        sums.append(graph.code.count(" + "))
        return graph

    with torch.autocast("cpu", enabled=casts):
        want, got = model(x), fast.compile(model, backend=backend)(x)
    torch.testing.assert_close(got, want, **({"atol": 0.02, "rtol": 0.02} if casts else {}))
    assert sums == [2 if rows == 1 else 0]


@pytest.mark.gpu
def test_under_coordinate_descent_no_product_is_the_librarys():
    from torch._inductor.utils import run_and_get_code

    model, x = Layers().cuda(), torch.randn(1, 1, 64, device="cuda")
    with torch.no_grad():
        want = model(x)
        fast.compile(model, options={"coordinate_descent_tuning": True})
        got, (code,) = run_and_get_code(model, x)
    torch.testing.assert_close(got, want)
    assert "extern_kernels." not in code
