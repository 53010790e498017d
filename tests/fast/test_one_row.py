"""Inductor writes the products of one row, and the answer stays."""

import pytest
import torch
from torch._inductor.utils import run_and_get_code

from compile_magic import fast

pytestmark = pytest.mark.slow


class Layers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(64, 96), torch.nn.Linear(96, 96, bias=False)

    def forward(self, x):
        return self.second(self.first(x.sin()).relu())


@pytest.mark.parametrize(("rows", "casts"), [(1, False), (1, True), (3, False)])
def test_only_products_of_one_row_leave_the_library(device, rows, casts):
    model, x = Layers().to(device), torch.randn(1, rows, 64, device=device)
    with torch.no_grad(), torch.autocast(device, enabled=casts):
        want = model(x)
        got, (code,) = run_and_get_code(fast.compile(model, one_row=True), x)
    torch.testing.assert_close(got, want, **({"atol": 0.02, "rtol": 0.02} if casts else {}))
    assert ("extern_kernels." in code) == (rows > 1)


def test_a_scaled_product_and_the_gradients_stay_right():
    def scaled(row, matrix):
        return torch.addmm(row, row @ matrix, matrix, beta=2, alpha=3).square().sum()

    given = [torch.randn(n, 40, requires_grad=True) for n in (1, 40)]
    functions = scaled, fast.compile(scaled, one_row=True)
    want, got = (torch.autograd.grad(function(*given), given) for function in functions)
    torch.testing.assert_close(got, want, atol=0.05, rtol=1e-4)


def test_torchs_cache_does_not_serve_it_to_a_plain_compile():
    model, x = Layers(), torch.randn(1, 1, 64)
    with torch.no_grad():
        fast.compile(model, one_row=True)(x)
        _, (code,) = run_and_get_code(fast.compile(model), x)
    assert "extern_kernels." in code
