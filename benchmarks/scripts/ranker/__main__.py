import sys

import torch
from nets import sequences

from .engine import Engine

torch.manual_seed(0)
engine = Engine(torch.utils.data.DataLoader(sequences(64 * 10), batch_size=64))
engine.fit(epochs=int(sys.argv[2]) // 10)
torch.save(engine.model.state_dict(), "weights.pt")
