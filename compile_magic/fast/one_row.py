"""Let Inductor write the products of one row, and the attention of one query, itself.

A library's kernels are made for many rows. As a sum of elementwise products, one row's is fused
with the ops around it, such as a norm, an activation or the widening of 8-bit weights.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from compile_magic.fast.installing import Function

_PRODUCTS = "mm", "bmm", "addmm"
_ATTENTIONS = (
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_flash_attention_for_cpu",
)
_SUMMED_IN_FLOAT32 = torch.float16, torch.bfloat16, torch.float32
_PASS_VERSION = "one row 1"
"""A part of the key under which torch caches the code. Change it along with what is written."""
Replacement = tuple[Function, list[torch.fx.Node]]
"""A function to put in the place of an op, and its arguments."""


def _row_times(row: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    """``row @ matrix``, in float32."""
    return (row.float().unsqueeze(-1) * matrix.float().unsqueeze(-3)).sum(-2)


def _product(row: torch.Tensor, matrix: torch.Tensor, *bias: torch.Tensor) -> torch.Tensor:
    return sum(bias, _row_times(row, matrix)).to(row.dtype)


def _attention(
    scale: float | None,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *mask: torch.Tensor,
) -> tuple[torch.Tensor, None]:
    """Like torch's kernels, it gives zeros for a query from which all is masked."""
    key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], 1) for t in (key, value))
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = sum(mask, _row_times(query, key.mT) * scale)
    top = scores.amax(-1, keepdim=True)
    weights = (scores - top).exp()
    weights = torch.where(top == -math.inf, 0.0, weights / weights.sum(-1, keepdim=True))
    return _row_times(weights, value).to(query.dtype), None


def _has_one_row(node: torch.fx.Node) -> bool:
    rows, dtype = node.meta["val"].shape[-2], node.meta["val"].dtype
    return isinstance(rows, int) and rows == 1 and dtype in _SUMMED_IN_FLOAT32


def _for_product(node: Any) -> Replacement | None:
    *bias, row, matrix = node.args
    return (_product, [row, matrix, *bias]) if _has_one_row(row) and not node.kwargs else None


def _for_attention(node: Any) -> Replacement | None:
    """Not in training, where the backward pass reads the kernel's other results."""
    names = (argument.name for argument in node.target._schema.arguments)
    given = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    is_plain = not (given.get("dropout_p") or given.get("is_causal"))
    is_inference = all(user.args[1] == 0 for user in node.users)
    if not (is_plain and is_inference and _has_one_row(given["query"])):
        return None
    tensors = map(given.get, ("query", "key", "value", "attn_bias", "attn_mask"))
    return functools.partial(_attention, given.get("scale")), list(filter(None, tensors))


def _rewrite(
    replacement_for: Callable[[Any], Replacement | None], match: Any, *_: Any, **__: Any
) -> None:
    if replacement := replacement_for(match.output_node()):
        match.replace_by_example(*replacement)


@functools.cache
def one_row_pass() -> Any:
    """For Inductor's ``post_grad_custom_pre_pass``. By then casts and 8-bit weights are plain ops."""
    from torch._inductor import pattern_matcher
    from torch._inductor.custom_graph_pass import CustomGraphPass

    patterns = pattern_matcher.PatternMatcherPass()
    for names, replacement_for in ((_PRODUCTS, _for_product), (_ATTENTIONS, _for_attention)):
        ops = [getattr(torch.ops.aten, name).default for name in names]
        pattern = pattern_matcher.CallFunctionVarArgs(ops)
        register = pattern_matcher.register_graph_pattern(pattern, pass_dict=patterns)
        register(functools.partial(_rewrite, replacement_for))

    class OneRowPass(CustomGraphPass):
        def __call__(self, graph: torch.fx.Graph) -> None:
            patterns.apply(graph)

        def uuid(self) -> str:
            return _PASS_VERSION

    return OneRowPass()
