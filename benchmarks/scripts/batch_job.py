"""Batch inference, which writes its predictions to a file."""

import csv
import sys

import torch
from nets import DEVICE, Net, sequences


@torch.inference_mode()
def predict(model, loader, writer):
    for x, _ in loader:
        x = x.to(DEVICE)
        scores = model(x)  # the step
        writer.writerow(scores.argmax(-1).tolist())
        print(f"loss {scores.mean().item():.5f}")


def main():
    torch.manual_seed(0)
    model, data = Net().eval().to(DEVICE), sequences(1280)
    order = [index % len(data) for index in range(128 * int(sys.argv[2]))]
    with open("predictions.csv", "w", newline="") as file:
        predict(model, torch.utils.data.DataLoader(data, 128, sampler=order), csv.writer(file))


if __name__ == "__main__":
    main()
