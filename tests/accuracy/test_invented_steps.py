"""Steps that the user never took neither abort the process nor ruin a CUDA context."""

import subprocess
import sys

import pytest
import torch
from torch.nn import functional as F

from compile_magic.compiler.indexes import BadIndex, CheckedIndexes

SCRIPT = """
import torch, torch._inductor.config, compile_magic
from torch import nn
torch._inductor.config.cpp.dynamic_threads = True  # an error inside OpenMP aborts
torch.set_default_device({device!r}); torch.manual_seed(0)
{program}
variant = compile_magic.bench(step, (x,), repeat=2, **flags).variants[0]
print(variant.status, variant.accuracy.passed, torch.ones(2).sum().item())
"""
PROGRAMS = {
    "a cache that is nearly full": """
class Ring(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("slots", torch.zeros(3, 512, 128))
        self.register_buffer("at", torch.tensor([1]))
    def forward(self, x):
        self.slots[self.at] = x.cos()[None]; self.at.add_(1)
        return self.slots.amax(0)
step, x, flags = Ring(), torch.randn(512, 128), {}
""",
    "a weight that chooses a row": """
class Bins(nn.Module):
    def __init__(self):
        super().__init__()
        self.width, self.rows = nn.Parameter(torch.full([2048], 7.5)), nn.Embedding(8, 256)
    def forward(self, x):
        return self.rows((x * self.width).int()).cos() * self.width[:256]
step, x, flags = Bins().bfloat16(), torch.rand(2048).bfloat16(), {"train": True}
""",
    "labels that run past the classes": """
model, labels = nn.Linear(8, 4), torch.ones(6, dtype=torch.long)
def step(x):
    nn.functional.cross_entropy(model(x), labels).backward(); labels.add_(1)
x, flags = torch.randn(6, 8), {"backend": "aot_eager"}
""",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_right_code_is_checked_and_the_process_lives(device, name):
    script = SCRIPT.format(device=device, program=PROGRAMS[name])
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.split() == ["ok", "True", "2.0"], done.stderr[-2000:]


OPS = {
    "embedding": lambda table, index: F.embedding(index, table),
    "embedding_bag": lambda table, index: F.embedding_bag(index[None], table),
    "gather": lambda table, index: table[:, 0].gather(0, index),
    "index": lambda table, index: table[index],
    "take": lambda table, index: table[:, 0].take(index),
    "cross_entropy": lambda table, index: F.cross_entropy(table[:1], index),
    "one_hot": lambda table, index: F.one_hot(index, 4),
    "binary_cross_entropy": lambda table, index: F.binary_cross_entropy(index / 3, table[0, :1]),
}


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("bad", [4, -5])
def test_a_bad_index_is_refused_before_its_op_runs(device, name, bad):
    table = torch.rand(4, 4, device=device)
    with CheckedIndexes():
        OPS[name](table, torch.tensor([3], device=device))
        with pytest.raises((BadIndex, RuntimeError)) as raised:
            OPS[name](table, torch.tensor([bad], device=device))
    assert raised.type is BadIndex or (name, device) == ("one_hot", "cpu")
    assert table.sum().item() > 0
