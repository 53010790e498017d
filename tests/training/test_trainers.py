"""``trainer.train()`` and ``trainer.fit()`` run once, and one of their steps is timed."""

import pytest
import torch

from tests.shell import QUICK
from tests.training.models import BERT

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("_fresh_accelerate")]

TRANSFORMERS = """
from transformers import Trainer, TrainingArguments
data = [{"input_ids": torch.randint(64, (8,)), "labels": i % 2} for i in range(16)]
arguments = TrainingArguments(
    folder, max_steps=4, per_device_train_batch_size=2, save_steps=2, logging_steps=1,
    eval_on_start=True, use_cpu=device == "cpu", report_to=[], disable_tqdm=True, **more
)
trainer = Trainer(model, arguments, train_dataset=data, eval_dataset=data[:2])
"""
LIGHTNING = """
import lightning as L
class Lit(L.LightningModule):
    def __init__(self, manual):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 4))
        self.automatic_optimization = not manual

    def training_step(self, batch, index):
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss, on_epoch=True, prog_bar=True)
        if not self.automatic_optimization:
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
        return loss

    def validation_step(self, batch, index):
        self.log("validation", self.net(batch[0]).mean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

model = Lit(more.pop("manual", False))
rows = torch.utils.data.TensorDataset(torch.randn(16, 8), torch.randint(4, (16,)))
loader = torch.utils.data.DataLoader(rows, 4, shuffle=True)
trainer = L.Trainer(
    max_epochs=2, default_root_dir=folder, accelerator=device, log_every_n_steps=1,
    logger=L.pytorch.loggers.CSVLogger(folder), **more
)
"""


def trained_twice(shell, tmp_path, setup, more, cell):
    """Plainly and under the magic, to the same weights, random state and files."""
    left = []
    for name, head in (("plain", ""), ("magic", f"%%compile_bench {QUICK}\n")):
        shell.run(f"torch.manual_seed(0)\nfolder, more = {str(tmp_path / name)!r}, {more!r}")
        shell.run(setup)
        ran = shell.run(head + cell)
        files = sorted(str(p.relative_to(tmp_path / name)) for p in (tmp_path / name).rglob("*"))
        logs = [path.read_text().count("\n") for path in (tmp_path / name).rglob("*.csv")]
        left.append((shell["model"].state_dict(), torch.get_rng_state(), files, logs))
    torch.testing.assert_close(left[1][:2], left[0][:2], rtol=0, atol=0)
    assert left[1][2:] == left[0][2:]
    assert ran.report.step.kind == "training"
    assert ran.variant.accuracy.passed, (ran.variant.error, ran.variant.accuracy)
    assert any(output.name.endswith("weight.grad") for output in ran.variant.accuracy.outputs)
    assert "put back" not in ran.notes, ran.notes
    return ran


@pytest.mark.parametrize("more", [{}, {"bf16": True, "gradient_accumulation_steps": 2}])
def test_transformers(shell, device, tmp_path, more):
    cell = "result = trainer.train()\nscores = trainer.evaluate()"
    ran = trained_twice(shell, tmp_path, BERT + TRANSFORMERS, more, cell)
    assert (shell["trainer"].state.global_step, ran.report.step.compiled) == (4, ["model"])
    assert ran.variant.training.optimizer_s
    shell.run(f"{ran.variant.snippet}\ngraphs = torch._dynamo.utils.counters['stats']")
    before = shell["graphs"]["unique_graphs"]
    shell.run("trainer.train();")
    assert shell["graphs"]["unique_graphs"] > before


@pytest.mark.parametrize(
    "more", [{}, {"precision": "bf16-mixed", "gradient_clip_val": 1.0}, {"manual": True}]
)
def test_lightning(shell, device, tmp_path, more):
    ran = trained_twice(shell, tmp_path, LIGHTNING, more, "trainer.fit(model, loader, loader)")
    assert (shell["trainer"].global_step, shell["trainer"].state.finished) == (8, True)
    if not more:
        assert ran.variant.snippet.endswith('(model.training_step, backend="aot_eager")')
        shell.run(
            ran.variant.snippet
            + "\nL.Trainer(max_steps=1, default_root_dir=folder).fit(model, loader)"
        )


def test_evaluation_alone_is_refused_with_a_cell_that_works(shell, device, tmp_path):
    shell.run(BERT + f"folder, more = {str(tmp_path)!r}, {{}}" + TRANSFORMERS)
    message = shell.refusal("trainer.evaluate()")
    assert shell.bench(message.partition("%%compile_bench\n")[2]).variant.accuracy.passed
