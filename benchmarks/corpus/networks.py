"""Three small networks with all that a fault can spoil: weights, dropout, a cache, a buffer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

WIDTH = 32
STEPS = ("inference", "training", "generation")
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
Job = tuple[Callable[..., Any], tuple[Any, ...]]
"""What to hand to ``bench``: a function, and its arguments."""


class Network(nn.Module):
    """From a sequence to scores for the next item. ``cache["past"]`` holds what came before."""

    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.dropout = dropout
        self.norm, self.up = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH)
        self.down, self.head = nn.Linear(2 * WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.register_buffer("items", torch.randn(WIDTH, WIDTH))
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def mix(self, x: torch.Tensor, past: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        raise NotImplementedError

    def forward(self, x: torch.Tensor, cache: dict[str, torch.Tensor]) -> torch.Tensor:
        self.calls.add_(1)
        h, past = self.mix(x, cache["past"])
        cache["past"] = past.detach().to(x.dtype)
        h = self.norm(h)
        h = h + self.down(F.gelu(self.up(h)))
        if self.dropout:
            h = F.dropout(h, self.dropout)
        return self.head(h)

    def generate(self, x: torch.Tensor, cache: dict[str, torch.Tensor]) -> torch.Tensor:
        chosen, x = [], x[:, -1:].clone()
        for _ in range(6):
            scores = self(x, cache).reshape(len(x), -1)[:, :WIDTH].float().nan_to_num()
            chosen.append(torch.multinomial(scores.softmax(-1), 1))
            x = self.items[chosen[-1]]
        return torch.cat(chosen, 1)


class Convolutional(Network):
    def __init__(self, dropout: float) -> None:
        super().__init__(dropout)
        self.layers = nn.Sequential(
            nn.Conv1d(WIDTH, WIDTH, 3), nn.BatchNorm1d(WIDTH), nn.ReLU(), nn.Conv1d(WIDTH, WIDTH, 3)
        )

    def mix(self, x: torch.Tensor, past: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        whole = torch.cat([past, x], 1)
        return self.layers(whole.mT).mT, whole[:, -4:].contiguous()


class Transformer(Network):
    def __init__(self, dropout: float) -> None:
        super().__init__(dropout)
        self.query, self.key = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def mix(self, x: torch.Tensor, past: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        keys = torch.cat([past, self.key(x)], 1)
        q, k = (t.unflatten(-1, (2, -1)).transpose(1, 2) for t in (self.query(x), keys))
        attended = F.scaled_dot_product_attention(q, k, k).transpose(1, 2).flatten(2)
        return x + attended, keys[:, -4:].contiguous()


class Recurrent(Network):
    def __init__(self, dropout: float) -> None:
        super().__init__(dropout)
        self.gates = nn.Linear(2 * WIDTH, 2 * WIDTH)

    def mix(self, x: torch.Tensor, past: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        states = list(past.unbind(1))
        for item in x.unbind(1):
            keep, new = self.gates(torch.cat([item, states[-1]], -1)).chunk(2, -1)
            states.append(keep.sigmoid() * states[-1] + (-keep).sigmoid() * new.tanh())
        return torch.stack(states[4:], 1), torch.stack(states[-4:], 1)


NETWORKS = {"convolutional": Convolutional, "transformer": Transformer, "recurrent": Recurrent}


def job(network: str, dtype: str, step: str, device: str, *, dropout: float, mixed: bool) -> Job:
    """With ``mixed``, the weights stay float32 and the call runs under autocast."""
    torch.manual_seed(0)
    own = torch.float32 if mixed else DTYPES[dtype]
    model = NETWORKS[network](dropout).train(step == "training").to(device, own)
    x, past = (torch.randn(8, length, WIDTH).to(device, own) for length in (6, 4))
    labels = torch.randint(WIDTH, (8 * 6,)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)

    def train(x: torch.Tensor, cache: dict[str, torch.Tensor]) -> None:
        optimizer.zero_grad()
        with torch.autocast(device, DTYPES[dtype], enabled=mixed):
            scores = model(x, cache)
        F.cross_entropy(scores.reshape(-1, WIDTH).float(), labels).backward()
        optimizer.step()

    function = {"inference": model, "training": train, "generation": model.generate}[step]
    return function, (x, {"past": past})
