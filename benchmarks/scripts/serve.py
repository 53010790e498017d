"""A loop over requests of varying length."""

import queue
import sys

import torch
from nets import DEVICE, Net


def serve(model, requests):
    while not requests.empty():
        request = requests.get()
        x = request["features"].to(DEVICE)
        with torch.no_grad():
            answer = model(x)  # the step
        print(f"loss {answer.max().item():.5f}")


def main():
    torch.manual_seed(0)
    requests, features = queue.Queue(), torch.randn(64, 256, 16)
    for number in range(int(sys.argv[2])):
        requests.put({"features": features[:, : 192 + 16 * (number % 5)].contiguous()})
    serve(Net().eval().to(DEVICE), requests)


if __name__ == "__main__":
    main()
