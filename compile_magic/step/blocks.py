"""Find a model's repeated blocks. Compiling only those is quick: one graph serves them all."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import torch

from compile_magic.step.prepare import PreparedStep

_LEAST_SHARE = 0.25
_MOST_SHAPES = 4  # each costs a compile, and Dynamo allows eight


def _size(module: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _shapes(block: torch.nn.Module) -> tuple[Any, ...]:
    return tuple(parameter.shape for parameter in block.parameters())


def _stacks_in(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    children = list(module.children())
    is_list = isinstance(module, torch.nn.ModuleList | torch.nn.Sequential)
    alike = len(set(map(type, children))) == 1 and all(map(_size, children))
    if is_list and alike and 2 * len(set(map(_shapes, children))) <= len(children):
        if not isinstance(children[0], torch.nn.ModuleList | torch.nn.ModuleDict):
            yield module
            return
    for child in children:
        yield from _stacks_in(child)


def stacks_of(prepared: PreparedStep) -> list[torch.nn.Module]:
    """The lists of like blocks, if together they are a good part of the model."""
    models = prepared.models
    stacks = [stack for model in models for stack in _stacks_in(model)]
    shapes = {_shapes(block) for block in blocks_in(stacks)}
    large = sum(map(_size, stacks)) >= _LEAST_SHARE * sum(map(_size, models))
    return stacks if large and len(shapes) <= _MOST_SHAPES else []


def blocks_in(stacks: list[torch.nn.Module]) -> list[torch.nn.Module]:
    return list(itertools.chain.from_iterable(stack.children() for stack in stacks))
