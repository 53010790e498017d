import torch
from nets import DEVICE, Net


class Engine:
    def __init__(self, loader):
        self.loader, self.model = loader, Net().to(DEVICE)
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.history = []

    def run_batch(self, source, targets):
        self.optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(self.model(source), targets)
        loss.backward()
        self.optimizer.step()
        self.history.append(loss.item())

    def fit(self, epochs):
        for _ in range(epochs):
            for source, targets in self.loader:
                self.run_batch(source.to(DEVICE), targets.to(DEVICE))  # the step
                print(f"loss {self.history[-1]:.5f}")
