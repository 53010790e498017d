"""Steps of libraries' models. With ``pretrained`` the weights come from the Hugging Face hub."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch

from benchmarks.corpus.networks import DTYPES, Job

_SMALL = {"vocab_size": 2000, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
_DECODER = _SMALL | {"num_attention_heads": 4, "num_key_value_heads": 2}


@dataclass(frozen=True)
class Model:
    name: str
    hub_name: str | None = None
    sizes: dict[str, Any] = field(default_factory=dict)
    """For a model that is built from its configuration."""
    is_timm: bool = False
    generates: bool = False


MODELS = [
    Model("resnet18", "resnet18.a1_in1k", is_timm=True),
    Model("test_efficientnet", is_timm=True),
    Model("test_convnext", is_timm=True),
    Model("test_vit", is_timm=True),
    Model("bert", "sentence-transformers/all-MiniLM-L6-v2", {"num_hidden_layers": 4}),
    Model("distilbert", "distilbert/distilbert-base-uncased"),
    Model("dinov2", "facebook/dinov2-small", {"num_hidden_layers": 4}),
    Model("gpt2", "distilbert/distilgpt2", {"num_hidden_layers": 4}, generates=True),
    Model("llama", None, _DECODER, generates=True),
    Model("mixtral", None, _DECODER | {"num_local_experts": 4}, generates=True),
]


def _built(spec: Model, pretrained: bool) -> Any:
    hub_name = spec.hub_name if pretrained else None
    if spec.is_timm:
        import timm

        return timm.create_model(hub_name or spec.name, pretrained=bool(hub_name))
    import transformers

    auto = transformers.AutoModelForCausalLM if spec.generates else transformers.AutoModel
    if hub_name:
        return auto.from_pretrained(hub_name)
    return auto.from_config(transformers.AutoConfig.for_model(spec.name, **spec.sizes))


def job(spec: Model, dtype: str, step: str, device: str, *, pretrained: bool) -> Job:
    """Training in 16 bits is mixed precision, with a scaler for float16."""
    torch.manual_seed(0)
    own = torch.float32 if step == "training" else DTYPES[dtype]
    model = _built(spec, pretrained).train(step == "training").to(device, own)
    side = 160 if spec.name == "test_vit" else 56
    x = torch.randint(1000, 2000, (2, 12)).to(device)
    if spec.is_timm or spec.name == "dinov2":
        x = torch.randn(4, 3, side, side).to(device, own)
    if step == "inference":
        return model, (x,)
    if step == "generation":
        model.generation_config.update(max_new_tokens=6, do_sample=True, pad_token_id=0)
        return model.generate, (x,)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    scaler = torch.amp.GradScaler(device, enabled=dtype == "float16")

    def train(x: torch.Tensor) -> None:
        optimizer.zero_grad()
        with torch.autocast(device, DTYPES[dtype], enabled=dtype != "float32"):
            output = model(x)
        scores = (output if spec.is_timm else output[0]).flatten(0, -2).float()
        labels = torch.arange(len(scores), device=device)
        scaler.scale(torch.nn.functional.cross_entropy(scores, labels)).backward()
        scaler.step(optimizer)
        scaler.update()

    return train, (x,)
