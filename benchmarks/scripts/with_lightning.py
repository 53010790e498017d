"""Lightning."""

import sys

import lightning
import torch
from nets import Net, sequences


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def on_train_batch_end(self, outputs, *_):
        print(f"loss {outputs['loss'].item():.5f}")

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def main():
    torch.manual_seed(0)
    model = Classifier()
    loader = torch.utils.data.DataLoader(sequences(64 * 50), batch_size=64)
    trainer = lightning.Trainer(max_steps=int(sys.argv[2]), barebones=True)
    trainer.fit(model, loader)  # the step
    torch.save(model.state_dict(), "weights.pt")


if __name__ == "__main__":
    main()
