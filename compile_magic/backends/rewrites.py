"""What the tuner may change of a step beside the compiler's switches. Plain data, with no torch.

The wrappers are held as source, so that the code to paste is the very code that was measured.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum


class Precision(Enum):
    TF32 = "tf32"
    BF16 = "bf16"
    FP16 = "fp16"

    @property
    def dtype(self) -> str | None:
        """The one for autocast."""
        return {Precision.BF16: "bfloat16", Precision.FP16: "float16"}.get(self)


class Quantization(Enum):
    INT8 = "int8"
    INT8_WEIGHTS = "int8 weights"
    FLOAT8 = "float8"

    @property
    def config(self) -> str:
        """The name of torchao's class."""
        return {
            Quantization.INT8: "Int8DynamicActivationInt8WeightConfig",
            Quantization.INT8_WEIGHTS: "Int8WeightOnlyConfig",
            Quantization.FLOAT8: "Float8DynamicActivationFloat8WeightConfig",
        }[self]


class Attention(Enum):
    """Named as in ``SDPBackend``."""

    CUDNN_ATTENTION = "cuDNN attention"
    FLASH_ATTENTION = "flash attention"
    MATH = "unfused attention"


class Optimizer(Enum):
    FUSED = "fused optimizer"
    COMPILED = "compiled optimizer"


_INNER = """\
def {name}(function):
    @functools.wraps(function, updated=())
    def call(*args, **kwargs):
        with {contexts}:
            return function(*args, **kwargs)
    return call"""
_OUTER = """\
def as_float32(function):
    def widened(tensor):
        return tensor.float() if tensor.dtype == torch.{dtype} else tensor
    @functools.wraps(function, updated=())
    def call(*args, **kwargs):
        result = function(*args, **kwargs)
        return torch.utils._pytree.tree_map_only(torch.Tensor, widened, result)
    return call"""


@dataclass(frozen=True)
class Wrapper:
    """A function as source. Most take a function, and give what to call in its place."""

    name: str
    source: str


MASK_HOOK = "create_masks_for_generate"
"""If a model has this attribute, ``generate`` calls it to prepare the mask for a static cache."""
PADDED_MASK = Wrapper(
    "padded_mask",
    """\
def padded_mask(attention_mask, **kwargs):  # in one shape, from which compiled code makes the rest
    if attention_mask is None:
        return None
    cache = kwargs.get("cache", kwargs.get("past_key_values"))
    spare = cache.layers[0].max_cache_len - attention_mask.shape[1]
    return torch.nn.functional.pad(attention_mask, (0, spare))""",
)


@dataclass(frozen=True, kw_only=True)
class Rewrites:
    precision: Precision | None = None
    quantization: Quantization | None = None
    attention: Attention | None = None
    static_cache: bool = False
    mask: bool = False
    """Whether the model makes a static cache's causal mask, which ``generate`` would do eagerly."""
    deferred_stop: bool = False
    """Whether ``generate`` looks for the end a token late, so as not to wait for the GPU."""
    loss: bool = False
    """Whether the loss is compiled with the model."""
    optimizer: Optimizer | None = None
    memory_budget: float | None = None
    """The share of the activations that are kept for the backward pass, and not worked out anew."""

    def __bool__(self) -> bool:
        return self != Rewrites()

    @property
    def is_lossy(self) -> bool:
        return self.precision is not None or self.quantization is not None

    @property
    def reach_outside(self) -> bool:
        """Whether they change the ops that run outside the compiled code."""
        return bool(self.loss or self.optimizer or self.static_cache or self.mask)

    @property
    def dtype(self) -> str | None:
        return self.precision.dtype if self.precision else None

    @property
    def labels(self) -> list[str]:
        chosen = self.optimizer, self.attention, self.precision, self.quantization
        labels = ["static cache"] * self.static_cache + ["mask compiled"] * self.mask
        labels += ["deferred stop"] * self.deferred_stop + ["loss compiled"] * self.loss
        labels += [choice.value for choice in chosen if choice is not None]
        return labels + [f"memory budget {self.memory_budget}"] * (self.memory_budget is not None)

    def inner(self, device: str) -> Wrapper | None:
        """It is compiled too: torch 2.11's cache does not tell the dtypes of autocast apart."""
        contexts = [f'torch.autocast("{device}", dtype=torch.{self.dtype})'] * bool(self.dtype)
        if self.attention is not None:
            module = "torch.nn.attention"
            contexts.append(f"{module}.sdpa_kernel({module}.SDPBackend.{self.attention.name})")
        name = f"in_{self.dtype}" if self.dtype else "with_attention"
        source = _INNER.format(name=name, contexts=", ".join(contexts))
        return Wrapper(name, source) if contexts else None

    def outer(self) -> Wrapper | None:
        return Wrapper("as_float32", _OUTER.format(dtype=self.dtype)) if self.dtype else None
