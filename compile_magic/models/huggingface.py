"""Hugging Face models by name, with their usual head, and random inputs that fit it."""

from __future__ import annotations

from typing import Any

import torch

from compile_magic.errors import SettingsError, first_line, unknown
from compile_magic.models.spec import ModelSpec

DEFAULT_SEQ_LEN = 128
_AUDIO_SAMPLES = 16_000

_ROBERTA = {"max_position_embeddings": 514, "type_vocab_size": 1, "layer_norm_eps": 1e-5}
_LARGE = {"hidden_size": 1024, "num_attention_heads": 16, "intermediate_size": 4096}
_BASE = {"hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 3072}
_BART_BASE = {"layers": 6, "attention_heads": 12, "ffn_dim": 3072}

KNOWN: dict[str, tuple[str, dict[str, Any]]] = {
    "google-bert/bert-base-uncased": ("bert", {}),
    "google-bert/bert-base-cased": ("bert", {"vocab_size": 28996}),
    "google-bert/bert-large-uncased": ("bert", {**_LARGE, "num_hidden_layers": 24}),
    "distilbert/distilbert-base-uncased": ("distilbert", {}),
    "FacebookAI/roberta-base": ("roberta", _ROBERTA),
    "FacebookAI/xlm-roberta-base": ("xlm-roberta", {**_ROBERTA, "vocab_size": 250002}),
    "albert/albert-base-v2": ("albert", _BASE),
    "google/electra-small-generator": ("electra", {}),
    "openai-community/gpt2": ("gpt2", {}),
    "distilbert/distilgpt2": ("gpt2", {"n_layer": 6}),
    "facebook/opt-125m": ("opt", {}),
    "HuggingFaceTB/SmolLM2-135M": (
        "llama",
        {
            "vocab_size": 49152,
            "hidden_size": 576,
            "intermediate_size": 1536,
            "num_hidden_layers": 30,
            "num_attention_heads": 9,
            "num_key_value_heads": 3,
            "max_position_embeddings": 8192,
            "tie_word_embeddings": True,
        },
    ),
    "google-t5/t5-small": ("t5", {"decoder_start_token_id": 0}),
    "facebook/bart-base": (
        "bart",
        {"d_model": 768}
        | {f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in _BART_BASE.items()},
    ),
    "google/vit-base-patch16-224": ("vit", {"num_labels": 1000}),
    "microsoft/resnet-50": ("resnet", {"num_labels": 1000}),
    "openai/whisper-tiny": ("whisper", {}),
}
"""Models that build with no network: each one's architecture, and its non-default settings."""

_HEADS = (
    "SPEECH_SEQ_2_SEQ",
    "SEQ_TO_SEQ_CAUSAL_LM",
    "IMAGE_CLASSIFICATION",
    "MASKED_LM",
    "CAUSAL_LM",
    "CTC",
)


def repository(name: str) -> str:
    """Expand a known short name: ``bert-base-uncased`` to ``google-bert/bert-base-uncased``."""
    return next((known for known in KNOWN if known.partition("/")[2] == name), name)


def _config(name: str) -> Any:
    import transformers

    if name in KNOWN:
        return transformers.AutoConfig.for_model(KNOWN[name][0], **KNOWN[name][1])
    if name in transformers.CONFIG_MAPPING:
        return transformers.AutoConfig.for_model(name)
    try:
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # the hub's client has many kinds
        raise SettingsError(
            f"The configuration of {name} could not be fetched ({first_line(error)}). "
            f"With no network, give a folder, an architecture such as hf:bert, or a built-in name. "
            + unknown("built-in model", name, KNOWN)
        ) from error


def build(name: str, *, pretrained: bool) -> torch.nn.Module:
    import transformers

    config = _config(name := repository(name))
    mappings = (getattr(transformers, f"MODEL_FOR_{head}_MAPPING") for head in _HEADS)
    mapping = next((m for m in mappings if type(config) in m), transformers.MODEL_MAPPING)
    if type(config) not in mapping:
        raise SettingsError(f"transformers has no model for {name}. Build it in a script.py.")
    kind = mapping[type(config)]
    kind = kind[0] if isinstance(kind, tuple) else kind
    model = kind.from_pretrained(name) if pretrained else kind(config)
    model.config.use_cache = False  # one forward pass has no use for it
    return model  # type: ignore[no-any-return]


def _tokens(config: Any, spec: ModelSpec) -> torch.Tensor:
    length, most = spec.seq_len or DEFAULT_SEQ_LEN, getattr(config, "max_position_embeddings", None)
    if most is not None and 0 < most < length:
        raise SettingsError(f"{spec} takes at most {most} tokens. Lower --seq-len.")
    vocabulary = config.get_text_config().vocab_size
    return torch.randint(min(5, vocabulary - 1), vocabulary, (spec.batch_size or 1, length))


def inputs_for(model: Any, spec: ModelSpec, *, train: bool) -> dict[str, torch.Tensor]:
    """Make random inputs. For training they include labels, so the model computes its own loss."""
    config, batch, main = model.config, spec.batch_size or 1, model.main_input_name
    if main == "input_ids":
        first = _tokens(config, spec)
    elif main == "pixel_values":
        own = getattr(config, "image_size", 224)
        side = spec.image_size or (own if isinstance(own, int) else own[0])
        first = torch.randn(batch, getattr(config, "num_channels", 3), side, side)
    elif main == "input_features" and hasattr(config, "max_source_positions"):
        first = torch.randn(batch, config.num_mel_bins, 2 * config.max_source_positions)
    elif main == "input_values":
        first = torch.randn(batch, _AUDIO_SAMPLES)
    else:
        raise SettingsError(f"{spec} takes {main}, which cannot be made up. Use a script.py.")
    inputs = {main: first}
    has_head = model.base_model is not model or config.is_encoder_decoder
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = _tokens(config, spec)
    if train and has_head and main == "pixel_values":
        inputs["labels"] = torch.randint(config.num_labels, (batch,))
    elif train and has_head and main != "input_values":
        inputs["labels"] = _tokens(config, spec)
    return inputs
