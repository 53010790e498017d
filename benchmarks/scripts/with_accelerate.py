"""accelerate."""

import sys

import torch
from accelerate import Accelerator
from nets import Net, sequences


def main():
    torch.manual_seed(0)
    accelerator, model = Accelerator(gradient_accumulation_steps=2), Net()
    optimizer = torch.optim.AdamW(model.parameters())
    loader = torch.utils.data.DataLoader(sequences(64 * 20), batch_size=64, shuffle=True)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for _ in range(int(sys.argv[2]) // 20):
        for x, y in loader:
            with accelerator.accumulate(model):
                loss = torch.nn.functional.cross_entropy(model(x), y)
                accelerator.backward(loss)  # the step
                optimizer.step()
                optimizer.zero_grad()
            accelerator.print(f"loss {loss.item():.5f}")
    torch.save(model.state_dict(), "weights.pt")


if __name__ == "__main__":
    main()
