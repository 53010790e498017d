"""The Trainer of transformers."""

import sys

import torch
import transformers
from nets import Net, sequences


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def forward(self, x, labels):
        return {"loss": torch.nn.functional.cross_entropy(self.net(x), labels)}


class Printing(transformers.TrainerCallback):
    def on_log(self, args, state, control, logs, **_):
        if "loss" in logs:
            print(f"loss {logs['loss']:.5f}")


def main():
    torch.manual_seed(0)
    model, data = Classifier(), [{"x": x, "labels": y} for x, y in sequences(64 * 50)]
    arguments = transformers.TrainingArguments(
        "out",
        max_steps=int(sys.argv[2]),
        per_device_train_batch_size=64,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=[Printing()])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()  # the step
    torch.save(model.state_dict(), "weights.pt")


if __name__ == "__main__":
    main()
