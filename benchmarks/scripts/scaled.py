"""Accumulation with a GradScaler."""

import sys

import torch
from nets import DEVICE, Net, sequences


def main(steps, every=4):
    torch.manual_seed(0)
    model, scaler = Net().to(DEVICE), torch.amp.GradScaler(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters())
    data = sequences(640)
    sampler = torch.utils.data.RandomSampler(data, num_samples=64 * steps)
    for index, (x, y) in enumerate(torch.utils.data.DataLoader(data, 64, sampler=sampler)):
        x = x.to(DEVICE)
        with torch.autocast(DEVICE, torch.float16, enabled=DEVICE == "cuda"):
            loss = torch.nn.functional.cross_entropy(model(x), y.to(DEVICE)) / every
        scaler.scale(loss).backward()
        if (index + 1) % every == 0:
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)  # the step
            scaler.update()
            optimizer.zero_grad()
        print(f"loss {loss.item():.5f}")
    torch.save(model.state_dict(), "weights.pt")


main(int(sys.argv[2]))
