"""Let Inductor write the matrix products of one row itself.

A library's kernels are made for many rows. As a sum of elementwise products, one row's is fused
with the ops around it, such as a bias, an activation or the widening of 8-bit weights.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

_SUMMED_IN_FLOAT32 = torch.float16, torch.bfloat16, torch.float32
_PASS_VERSION = "one-row products, version 1"
"""A part of the key under which torch caches the code. Change it along with what is written."""


def _product(row: torch.Tensor, matrix: torch.Tensor, *bias: torch.Tensor) -> torch.Tensor:
    # Unless the row is stored, Inductor works it out again for each column.
    stored = torch.ops._inductor_test.realize(row)
    terms = stored.float().unsqueeze(2) * matrix.float()
    return sum(bias, terms.sum(1)).to(row.dtype)


def _rewrite(match: Any, *args: Any, **scales: Any) -> None:
    *bias, row, matrix = args
    rows, dtype = row.meta["val"].shape[0], row.meta["val"].dtype
    if isinstance(rows, int) and rows == 1 and dtype in _SUMMED_IN_FLOAT32 and not scales:
        match.replace_by_example(_product, [row, matrix, *bias])


@functools.cache
def one_row_pass() -> Any:
    """For Inductor's ``post_grad_custom_pre_pass``, where casts and 8-bit weights are plain ops."""
    from torch._inductor import pattern_matcher
    from torch._inductor.custom_graph_pass import CustomGraphPass

    patterns = pattern_matcher.PatternMatcherPass()
    products = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
    pattern = pattern_matcher.CallFunctionVarArgs(products)
    pattern_matcher.register_graph_pattern(pattern, pass_dict=patterns)(_rewrite)

    class OneRowPass(CustomGraphPass):
        def __call__(self, graph: torch.fx.Graph) -> None:
            patterns.apply(graph)

        def uuid(self) -> str:
            return _PASS_VERSION

    return OneRowPass()
