"""argparse and main(), with an epoch's training and its test in functions."""

import argparse

import torch
from nets import DEVICE, Net, sequences
from torch.nn import functional


def train(net, loader, optimizer):
    net.train()
    for data, target in loader:
        data, target = data.to(DEVICE), target.to(DEVICE)
        optimizer.zero_grad()
        output = net(data)
        loss = functional.cross_entropy(output, target)
        loss.backward()  # the step
        optimizer.step()
        print(f"loss {loss.item():.5f}")


def evaluate(net, loader):
    net.eval()
    with torch.no_grad():
        right = sum((net(x.to(DEVICE)).argmax(-1).cpu() == y).sum().item() for x, y in loader)
    print(f"right {right}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    steps = parser.parse_args().steps
    torch.manual_seed(0)
    loader = torch.utils.data.DataLoader(sequences(64 * 50), batch_size=64, shuffle=True)
    test_loader = torch.utils.data.DataLoader(sequences(128), batch_size=64)
    model = Net().to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.9)
    for _ in range(max(steps // len(loader), 1)):
        train(model, loader, optimizer)
        evaluate(model, test_loader)
        scheduler.step()
    torch.save(model.state_dict(), "weights.pt")


if __name__ == "__main__":
    main()
