"""A loop that is bound by its loader."""

import sys
import time

import torch
from nets import DEVICE, Net


class Remote(torch.utils.data.Dataset):
    def __len__(self):
        return 16 * int(sys.argv[2])

    def __getitem__(self, index):
        time.sleep(0.002)
        return torch.randn(128, 16), index % 10


def main():
    torch.manual_seed(0)
    model = Net().to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for x, y in torch.utils.data.DataLoader(Remote(), batch_size=16):
        loss = torch.nn.functional.cross_entropy(model(x.to(DEVICE)), y.to(DEVICE))
        optimizer.zero_grad()
        loss.backward()  # the step
        optimizer.step()
        print(f"loss {loss.item():.5f}")
    torch.save(model.state_dict(), "weights.pt")


if __name__ == "__main__":
    main()
