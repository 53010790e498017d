"""Let Inductor write the matrix products of one row itself, and the attention of one query.

A library's kernels are made for many rows. As a sum of elementwise products, one row's is fused
with the ops around it, such as a bias, an activation, a mask or the widening of 8-bit weights.
"""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import torch

_aten = torch.ops.aten
_HALVES = torch.float16, torch.bfloat16
_SUMMED_IN_FLOAT32 = *_HALVES, torch.float32
_ATTENTIONS = (
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_flash_attention_for_cpu",
)
"""By name, since they are private: if one moves, ``fast`` must still import."""
_PACKED = 4
"""The 8-bit weights in an int32, and the 16-bit values of a row in an int64."""
_PASS_VERSION = "one row, version 2"
"""A part of the key under which torch caches the code. Change it along with what is written."""


def _stored(tensor: torch.Tensor) -> torch.Tensor:
    """Have a tensor kept in memory. Else Inductor works it out again wherever it is read."""
    stored: torch.Tensor = torch.ops._inductor_test.realize(tensor)
    return stored


def _is_one(size: Any) -> bool:
    """Not for a dynamic size, which may be another at the next call."""
    return isinstance(size, int) and size == 1


def _product(row: torch.Tensor, matrix: torch.Tensor, *bias: torch.Tensor) -> torch.Tensor:
    terms = _stored(row).float().unsqueeze(2) * matrix.float()
    return sum(bias, terms.sum(1)).to(row.dtype)


def _packed_product(row: torch.Tensor, weight: torch.Tensor, *bias: torch.Tensor) -> torch.Tensor:
    """With an int8 weight. Inductor's threads load few elements each, so they load wide ones."""
    values, weights = _stored(row).view(torch.int64), weight.view(torch.int32)

    def terms(place: int) -> torch.Tensor:
        value = (values >> 16 * place).to(torch.int16).view(row.dtype)
        return value.float() * ((weights << 24 - 8 * place) >> 24)

    summed = functools.reduce(operator.add, map(terms, range(_PACKED))).sum(1)
    return sum(bias, summed.unsqueeze(0)).to(row.dtype)


def _packable_weight(matrix: torch.fx.Node) -> torch.fx.Node | None:
    """The int8 input of which a 16-bit matrix is the transpose, if its rows fill whole words."""
    node: Any = matrix
    transposes = 0
    while node.target in (_aten.permute.default, torch.ops.prims.convert_element_type.default):
        transposes += node.target is _aten.permute.default and list(node.args[1]) == [1, 0]
        node = node.args[0]
        if node.meta["val"].dtype not in (torch.int8, *_HALVES):
            return None
    weight = node.meta["val"]
    is_transposed = node.op == "placeholder" and weight.dtype == torch.int8 and transposes == 1
    if not (is_transposed and matrix.meta["val"].dtype in _HALVES and weight.is_contiguous()):
        return None
    return None if weight.shape[1] % _PACKED or weight.storage_offset() % _PACKED else node


def _rewrite_product(match: Any, *args: Any, **scales: Any) -> None:
    *bias, row, matrix = args
    given = row.meta["val"]
    if not _is_one(given.shape[0]) or given.dtype not in _SUMMED_IN_FLOAT32 or scales:
        return
    if given.is_contiguous() and (weight := _packable_weight(matrix)):
        match.replace_by_example(_packed_product, [row, weight, *bias])
    else:
        match.replace_by_example(_product, [row, matrix, *bias])


def _attention(scale: float | None, query: Any, key: Any, value: Any, *bias: Any) -> Any:
    """Two kernels: the scores, and then their softmax along with the weighted sum."""
    groups = query.shape[1] // key.shape[1]
    key, value = (own.repeat_interleave(groups, 1).float() for own in (key, value))
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = sum(bias, (_stored(query).float() * key).sum(-1).unsqueeze(2) * scale)
    # Each column of the values gets a softmax of its own, so that one loop can hold both.
    scores = _stored(scores).expand(-1, -1, value.shape[-1], -1)
    top = scores.amax(-1, keepdim=True)
    weights = (scores - top.where(top > -math.inf, 0)).exp()
    total = weights.sum(-1, keepdim=True).clamp_min(1)  # it is 0 where every key is masked
    return ((weights * value.mT).sum(-1, keepdim=True) / total).mT.to(query.dtype)


def _rewrite_attention(match: Any, *args: Any, **kwargs: Any) -> None:
    node = match.output_node()
    names = (own.name for own in node.target._schema.arguments)
    given = dict(zip(names, node.args, strict=False)) | node.kwargs
    query = given["query"].meta["val"]
    has_backward = any(user.args[1] != 0 for user in node.users)  # which needs the other outputs
    is_plain = not (given.get("dropout_p") or given.get("is_causal") or has_backward)
    if is_plain and _is_one(query.shape[2]) and query.dtype in _SUMMED_IN_FLOAT32:
        tensors = map(given.get, ("query", "key", "value", "attn_bias", "attn_mask"))
        scale = given.get("scale")
        match.replace_by_example(
            lambda *own: (_attention(scale, *own), None), list(filter(None, tensors))
        )


def _share_packed_rows(graph: torch.fx.Graph) -> None:
    """Pack each row once. Inductor fuses two products only if they read the same buffer."""
    if not graph.find_nodes(op="call_function", target=_aten.view.dtype):
        return
    views = _aten.view.default, _aten.reshape.default, _aten.view.dtype
    first: dict[Any, torch.fx.Node] = {}
    for node in list(graph.nodes):
        if node.target in (*views, torch.ops._inductor_test.realize.default):
            if (same := first.setdefault((node.target, node.args), node)) is not node:
                node.replace_all_uses_with(same)
                graph.erase_node(node)


@functools.cache
def one_row_pass() -> Any:
    """For Inductor's ``post_grad_custom_pre_pass``, where casts and 8-bit weights are plain ops."""
    from torch._inductor.custom_graph_pass import CustomGraphPass
    from torch._inductor.pattern_matcher import (
        CallFunctionVarArgs,
        PatternMatcherPass,
        register_graph_pattern,
    )

    patterns = PatternMatcherPass()
    products = CallFunctionVarArgs([_aten.mm.default, _aten.addmm.default])
    attentions = CallFunctionVarArgs([getattr(_aten, name).default for name in _ATTENTIONS])
    register_graph_pattern(products, pass_dict=patterns)(_rewrite_product)
    register_graph_pattern(attentions, pass_dict=patterns)(_rewrite_attention)

    class OneRowPass(CustomGraphPass):
        def __call__(self, graph: torch.fx.Graph) -> None:
            patterns.apply(graph)
            _share_packed_rows(graph)

        def uuid(self) -> str:
            return _PASS_VERSION

    return OneRowPass()
