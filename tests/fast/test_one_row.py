"""Inductor writes the products and the attention of one row, and the answer stays."""

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.nn.functional import scaled_dot_product_attention as attention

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


@pytest.mark.parametrize(
    ("dtype", "columns", "is_packed"),
    [(torch.bfloat16, 64, True), (torch.float16, 64, True), (torch.bfloat16, 66, False)],
)
def test_each_int8_weight_meets_its_own_value_of_the_row(device, dtype, columns, is_packed):
    def products(row, weight, other, bias):
        as_stored = row @ other.to(dtype)
        return torch.addmm(bias, row, weight.t().to(dtype)), row @ other.to(dtype).t(), as_stored

    weight, other = torch.randint(-128, 128, (2, columns, columns), device=device).to(torch.int8)
    weight[0], weight[1] = -128, 127
    row, bias = torch.randn(2, 1, columns, device=device, dtype=dtype)
    given = row, weight, other, bias[0]
    got, (code,) = run_and_get_code(fast.compile(products, one_row=True), *given)
    row, weight, other = row.double(), weight.double(), other.double()
    exact = row @ weight.t() + bias, row @ other.t(), row @ other
    torch.testing.assert_close(got, exact, atol=0.01, rtol=0.01, check_dtype=False)
    assert ("torch.int64)" in code) == is_packed


def heads(device, queries=1, keys=24, groups=1, **more):
    sizes = (4, queries), (4 // groups, keys), (4 // groups, keys)
    return [torch.randn(2, *size, 16, device=device, **more) for size in sizes]


def calls_the_library(code):
    return "= torch.ops.aten._scaled_dot_product" in code


def test_one_querys_attention_keeps_to_its_mask_at_every_length(device):
    def masked(query, key, value, mask):
        return attention(query, key, value, mask, scale=3.0)

    compiled = fast.compile(masked, one_row=True, dynamic=True)
    for keys in (24, 40, 304):
        mask = torch.rand(2, 1, 1, keys, device=device) > 0.5
        mask[1] = keys != 40  # a row of padding alone gives zeros
        given = *heads(device, keys=keys), mask
        if keys == 24:  # it resets Dynamo, and the later lengths are to reuse this code
            _, (code,) = run_and_get_code(compiled, *given)
            assert not calls_the_library(code)
        torch.testing.assert_close(compiled(*given), masked(*given), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("sizes", "options", "is_written"),
    [
        ({"groups": 2, "dtype": torch.bfloat16}, {"enable_gqa": True}, True),
        ({"queries": 2}, {}, False),
        ({}, {"is_causal": True}, False),
        ({"requires_grad": True}, {}, False),
    ],
)
def test_other_attention_stays_with_the_library(device, sizes, options, is_written):
    given = heads(device, **sizes)
    compiled = fast.compile(lambda *own: attention(*own, **options), one_row=True)
    got, (code,) = run_and_get_code(compiled, *given)
    torch.testing.assert_close(got, attention(*given, **options), atol=0.01, rtol=0.02)
    assert calls_the_library(code) != is_written


def test_torchs_cache_does_not_serve_it_to_a_plain_compile():
    model, x = Layers(), torch.randn(1, 1, 64)
    with torch.no_grad():
        fast.compile(model, one_row=True)(x)
        _, (code,) = run_and_get_code(fast.compile(model), x)
    assert "extern_kernels." in code
