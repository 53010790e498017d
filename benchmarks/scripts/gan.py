"""A GAN: two networks and two optimizers in one pass."""

import sys

import torch
from nets import DEVICE, Block, Net, sequences
from torch import nn

torch.manual_seed(0)
generator = nn.Sequential(nn.Linear(4, 16), Block(16)).to(DEVICE)
critic = Net(classes=1).to(DEVICE)
for_generator = torch.optim.Adam(generator.parameters(), 2e-4)
for_critic = torch.optim.Adam(critic.parameters(), 2e-4)
criterion = nn.BCEWithLogitsLoss()
loader = torch.utils.data.DataLoader(sequences(32 * 20), batch_size=32)

for _ in range(int(sys.argv[2]) // 20):
    for batch in loader:
        critic.zero_grad()
        real = batch[0].to(DEVICE)
        label = torch.ones(len(real), 1, device=DEVICE)
        on_real = criterion(critic(real), label)
        on_real.backward()
        fake = generator(torch.randn(len(real), 128, 4, device=DEVICE))
        label.fill_(0)
        on_fake = criterion(critic(fake.detach()), label)
        on_fake.backward()
        for_critic.step()

        generator.zero_grad()
        label.fill_(1)
        loss = criterion(critic(fake), label)
        loss.backward()  # the step
        for_generator.step()
        print(f"loss {loss.item():.5f}")
torch.save(generator.state_dict(), "weights.pt")
