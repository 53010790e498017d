"""What users of accelerate, PEFT and transformers pass."""

import textwrap

import pytest

from tests.shell import QUICK
from tests.state.twin import bench_like_a_plain_run
from tests.training.models import BERT, EAGER, GPT2, MLP

pytestmark = pytest.mark.slow

STEP = "opt.zero_grad()\nloss = model(**batch).loss\nloss.backward()\nopt.step()"
OPTIMIZER = "\nopt = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])"
LORA = """
from peft import LoraConfig, get_peft_model
model = get_peft_model(model, LoraConfig(task_type="{}", r=2, init_lora_weights=False))
"""


def assert_trains(ran):
    variant = ran.variant
    assert ran.report.step.kind == "training"
    assert variant.status in ("ok", "partial"), (variant.error, variant.accuracy)
    assert variant.accuracy.passed, variant.accuracy.reason
    return [check.name for check in variant.accuracy.outputs if check.name.endswith(".grad")]


@pytest.mark.usefixtures("_fresh_accelerate")
@pytest.mark.parametrize("loop", [False, True], ids=["one step", "accumulating"])
def test_accelerate_with_mixed_precision(shell, device, loop):
    setup = MLP + textwrap.dedent(f"""
        from accelerate import Accelerator, GradScalerKwargs
        accelerator = Accelerator(
            cpu=device == "cpu",
            mixed_precision="bf16" if device == "cpu" else "fp16",
            gradient_accumulation_steps={1 + loop},
            kwargs_handlers=[GradScalerKwargs(init_scale=64)],
        )
        data = torch.utils.data.TensorDataset(torch.randn(12, 8), torch.randint(4, (12,)))
        scheduler = torch.optim.lr_scheduler.StepLR(opt, 1, 0.5)
        model, opt, loader, scheduler = accelerator.prepare(
            model, opt, torch.utils.data.DataLoader(data, 4), scheduler
        )
        x, y = next(iter(loader))
    """)
    cell = textwrap.dedent("""
        loss = criterion(model(x), y)
        accelerator.backward(loss)
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
        opt.step()
        scheduler.step()
        opt.zero_grad()
    """)
    if loop:
        head = "for x, y in loader:\n    with accelerator.accumulate(model):"
        cell = head + textwrap.indent(cell, " " * 8)
    ran = bench_like_a_plain_run(shell, setup, cell, then=cell)
    assert "model.0.weight.grad" in assert_trains(ran)
    assert ran.variant.training.optimizer_s
    assert "clip_grad_norm_" in ran.report.step.code
    assert "scheduler.step()" in ran.report.step.code


def test_a_peft_model_is_judged_by_its_adapters(shell, device):
    ran = bench_like_a_plain_run(shell, BERT + LORA.format("SEQ_CLS") + OPTIMIZER, STEP)
    gradients = assert_trains(ran)
    assert any("lora_A" in name for name in gradients)
    assert not any("embeddings" in name for name in gradients)


def test_generate_on_a_peft_model_reaches_the_compiled_forward(shell):
    shell.run("device = 'cpu'" + GPT2 + LORA.format("CAUSAL_LM") + "model.eval();")
    ran = shell.bench("model.generate(input_ids=ids, **four)", EAGER)
    assert (ran.variant.status, ran.variant.accuracy.passed) == ("ok", True)
    assert ran.variant.tokens_per_s * ran.variant.median_s == pytest.approx(8)
    shell.run(ran.variant.snippet)
    assert {"forward", "_compiled_call_impl"} & set(vars(shell["model"].get_base_model()))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(shell, device, reentrant):
    enable = f"model.gradient_checkpointing_enable({{'use_reentrant': {reentrant}}})"
    ran = bench_like_a_plain_run(shell, BERT + enable + OPTIMIZER, STEP)
    assert "model.bert.encoder.layer.0.output.dense.weight.grad" in assert_trains(ran)


def test_batches_of_varying_length_show_their_recompiles(shell):
    shell.run("device = 'cpu'" + BERT + "batches = [batch_of(n) for n in (5, 7, 9)]" + OPTIMIZER)
    cell = "for batch in batches:\n" + textwrap.indent(STEP, "    ")
    ran = shell.bench(cell, EAGER)
    assert_trains(ran)
    (recompile,) = ran.variant.recompiles
    assert "input_ids" in recompile.guard
    assert any("--dynamic" in f.suggestion and "pad" in f.suggestion for f in ran.report.findings)
    assert not shell.bench(cell, EAGER + " --dynamic").variant.recompiles


def test_a_model_that_device_map_puts_on_one_device(shell, device, tmp_path):
    shell.run(BERT + f"name = {str(tmp_path)!r}\nmodel.save_pretrained(name)")
    shell.run("""
        model = BertForSequenceClassification.from_pretrained(name, device_map="auto")
        batch = {key: value.to(model.device) for key, value in batch.items()}
    """)
    ran = shell.bench("with torch.no_grad(): model(**batch)")
    assert (ran.variant.status, ran.variant.accuracy.passed) == ("ok", True)


def test_an_offloaded_model_is_refused_with_a_cell_that_works(shell, tmp_path):
    shell.run("device = 'cpu'" + BERT)
    shell.run(f"""
        name = {str(tmp_path / "model")!r}
        model.save_pretrained(name)
        model = BertForSequenceClassification.from_pretrained(
            name, device_map={{"bert": "cpu", "classifier": "disk", "dropout": "cpu"}},
            offload_folder={str(tmp_path / "offload")!r},
        )
    """)
    message = shell.refusal("model(**batch)")
    assert "device_map" in message
    ran = shell.bench(message.partition("%%compile_bench\n")[2], QUICK)
    assert ran.variant.status == "ok"
