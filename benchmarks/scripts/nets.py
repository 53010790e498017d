"""The models and the data that the scripts beside this file share."""

import torch
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.mix = nn.LayerNorm(width), nn.Linear(width, 2 * width)

    def forward(self, h):
        value, gate = self.mix(self.norm(h)).chunk(2, -1)
        return h + 0.5 * value * gate * (1 + torch.tanh(0.8 * (gate + 0.04 * gate**3)))


class Net(nn.Module):
    """From sequences of 16 features to a score for each class."""

    def __init__(self, classes=10, width=32):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(16, width), Block(width), Block(width))
        self.head = nn.Linear(width, classes)

    def forward(self, x):
        return self.head(self.body(x).mean(-2))


def sequences(count, length=128):
    x = torch.randn(count, length, 16)
    return torch.utils.data.TensorDataset(x, x.mean(1)[:, :10].argmax(-1))
