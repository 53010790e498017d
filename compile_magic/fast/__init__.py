"""The techniques that experts use to speed up PyTorch, each safe to leave in a program.

Each function takes a module, a bound method or a function. A module or method is changed in place;
for a function, use the one that is returned. They can be combined in any order, and all keep five
laws: the answer is right on any input, no other model is affected, applying one twice is the same
as once, nothing of them is saved or copied with the model, and outputs are never overwritten.

This package needs only torch.
"""

from compile_magic.fast.attention import prefer_attention
from compile_magic.fast.compiling import compile, compile_blocks, leave_eager
from compile_magic.fast.decoding import decode_loop
from compile_magic.fast.freezing import compile_frozen
from compile_magic.fast.generation import static_cache
from compile_magic.fast.graphing import graphed
from compile_magic.fast.installing import undo
from compile_magic.fast.layout import channels_last
from compile_magic.fast.masks import skip_masks
from compile_magic.fast.mixed_precision import autocast, half_weights
from compile_magic.fast.optimizers import compile_optimizer, fuse_optimizer
from compile_magic.fast.padding import buckets
from compile_magic.fast.quantizing import quantize
from compile_magic.fast.tensor_float import in_tf32, tf32
from compile_magic.fast.vocabulary import pad_vocabulary

__all__ = [
    "autocast",
    "buckets",
    "channels_last",
    "compile",
    "compile_blocks",
    "compile_frozen",
    "compile_optimizer",
    "decode_loop",
    "fuse_optimizer",
    "graphed",
    "half_weights",
    "in_tf32",
    "leave_eager",
    "pad_vocabulary",
    "prefer_attention",
    "quantize",
    "skip_masks",
    "static_cache",
    "tf32",
    "undo",
]
