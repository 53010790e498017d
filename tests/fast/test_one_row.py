"""Inductor writes the products of one row and the attention of one query, and the answer stays."""

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code

from compile_magic import fast

pytestmark = pytest.mark.slow
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class Layers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(64, 96), torch.nn.Linear(96, 96, bias=False)

    def forward(self, x):
        hidden = self.second(self.first(x).relu())
        return hidden @ self.second.weight.expand(len(x), -1, -1).contiguous()


def attend(query, key, value, mask):
    shared = F.scaled_dot_product_attention(query, key[:, :2], value[:, :2], enable_gqa=True)
    return shared, F.scaled_dot_product_attention(query, key, value, mask, scale=0.3)


def attention_inputs(device, queries, length):
    dtype = torch.float16 if device == "cuda" else torch.float32
    tensors = [torch.randn(2, 4, n, 16).to(device, dtype) for n in (queries, length, length)]
    mask = torch.rand(2, 1, 1, length, device=device) < 0.7
    mask[0] = False
    return *tensors, mask


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("rows", "casts"), [(1, False), (1, True), (3, False)])
def test_only_products_of_one_row_leave_the_library(device, rows, casts):
    model, x = Layers().to(device), torch.randn(1, rows, 64, device=device)
    with torch.no_grad(), torch.autocast(device, enabled=casts):
        want = model(x)
        got, (code,) = run_and_get_code(fast.compile(model, one_row=True), x)
    torch.testing.assert_close(got, want, **({"atol": 0.02, "rtol": 0.02} if casts else {}))
    assert ("extern_kernels." in code) == (rows > 1)


@pytest.mark.parametrize("device", DEVICES)
def test_one_querys_attention_serves_any_length_and_a_row_that_is_all_masked(device):
    compiled = fast.compile(attend, one_row=True)
    for length in (24, 37, 301):
        given = attention_inputs(device, 1, length)
        got, codes = run_and_get_code(compiled, *given)
        want = attend(*(own.cpu().float() for own in given[:3]), given[3].cpu())
        options = {"check_device": False, "check_dtype": False, "atol": 2e-3, "rtol": 2e-3}
        torch.testing.assert_close(got, want, **options)
        assert not any("= torch.ops.aten._scaled_dot_product" in code for code in codes)


def test_training_keeps_the_attention_kernel_and_its_gradients():
    query, *others = attention_inputs("cpu", 1, 24)
    functions = attend, fast.compile(attend, one_row=True)
    want, got = (
        torch.autograd.grad(sum(own(query.requires_grad_(), *others)).sum(), query)
        for own in functions
    )
    torch.testing.assert_close(got, want)


def test_torchs_cache_does_not_serve_it_to_a_plain_compile():
    model, x = Layers(), torch.randn(1, 1, 64)
    with torch.no_grad():
        fast.compile(model, one_row=True)(x)
        _, (code,) = run_and_get_code(fast.compile(model), x)
    assert "extern_kernels." in code
