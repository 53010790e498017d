"""A flat script with a config file. It evaluates first, and fetches ahead inside the step."""

import json
import pathlib
import sys

import torch
from nets import DEVICE, Net, sequences

config = json.loads(pathlib.Path("flat.json").read_text())
steps = int(sys.argv[2])
torch.manual_seed(0)
data = sequences(512)
model = Net().to(DEVICE)
optimizer = torch.optim.AdamW(model.parameters(), config["rate"])
criterion = torch.nn.CrossEntropyLoss()


def get_batch():
    x, y = data[torch.randint(len(data), (config["batch_size"],))]
    return x.to(DEVICE), y.to(DEVICE)


@torch.no_grad()
def estimate_loss():
    model.eval()
    losses = torch.zeros(20)
    for k in range(20):
        x, y = get_batch()
        losses[k] = criterion(model(x), y).item()
    model.train()
    return losses.mean()


x, y = get_batch()
step = 0
while True:
    for group in optimizer.param_groups:
        group["lr"] = config["rate"] * min(1, (step + 1) / 10)
    if step % config["evaluate_every"] == 0:
        print(f"estimate {estimate_loss():.3f}")
        torch.save(model.state_dict(), "first.pt")
    for _ in range(config["micro_steps"]):
        loss = criterion(model(x), y) / config["micro_steps"]
        x, y = get_batch()
        loss.backward()  # the step
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad(set_to_none=True)
    print(f"loss {loss.item():.5f}")
    step += 1
    if step >= steps:
        break
torch.save(model.state_dict(), "weights.pt")
