"""Reinforcement learning: rollouts with no gradient, and then updates on minibatches."""

import sys

import torch
from nets import DEVICE, Net


class World:
    def __init__(self):
        self.state = torch.randn(8, 128, 16)

    def step(self, actions):
        reward = self.state.mean(1).gather(1, actions[:, None])[:, 0]
        self.state = 0.9 * self.state + 0.4 * torch.randn_like(self.state)
        return reward


if __name__ == "__main__":
    torch.manual_seed(0)
    world, policy = World(), Net(classes=4).to(DEVICE)
    optimizer = torch.optim.Adam(policy.parameters(), 3e-4)
    for _ in range(int(sys.argv[2]) // 10):
        states, actions, rewards = [], [], []
        for _ in range(16):
            states.append(world.state)
            with torch.no_grad():
                actions.append(policy(world.state.to(DEVICE)).softmax(-1).cpu().multinomial(1))
            rewards.append(world.step(actions[-1][:, 0]))
        states, actions, rewards = (torch.cat(t).to(DEVICE) for t in (states, actions, rewards))
        for _ in range(10):
            chosen = torch.randperm(128)[:64]
            scores = policy(states[chosen]).log_softmax(-1)
            loss = -(scores.gather(1, actions[chosen])[:, 0] * rewards[chosen]).mean()
            optimizer.zero_grad()
            loss.backward()  # the step
            optimizer.step()
            print(f"loss {loss.item():.5f}")
    torch.save(policy.state_dict(), "weights.pt")
