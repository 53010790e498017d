"""``generate`` and pipelines: the compiled forward is reached, and judged by its logits."""

import pytest

from tests.shell import QUICK
from tests.state.twin import bench_like_a_plain_run
from tests.training.models import BERT, EAGER, GPT2, INDUCTOR, SKEWED, T5, TOKENIZER

pytestmark = pytest.mark.slow

STATIC = "model.generate(ids, cache_implementation='static', **four)"


def assert_generates(ran, tokens):
    variant = ran.variant
    assert ran.report.step.kind == "generation"
    assert variant.status in ("ok", "partial"), (variant.error, variant.accuracy)
    assert variant.accuracy.passed, variant.accuracy.reason
    assert any("logits" in check.name for check in variant.accuracy.outputs)
    for timing in (ran.report.eager, variant):
        assert timing.tokens_per_s * timing.median_s == pytest.approx(tokens)


@pytest.mark.parametrize("setup", [GPT2, T5], ids=["gpt2", "t5"])
def test_a_growing_cache_recompiles(shell, device, setup):
    ran = bench_like_a_plain_run(shell, setup, "out = model.generate(ids, **four)", EAGER)
    assert_generates(ran, 8)
    assert ran.variant.recompiles
    assert "model.compile(" in ran.variant.snippet


@pytest.mark.parametrize("setup", [GPT2, T5], ids=["gpt2", "t5"])
def test_a_static_cache(shell, device, setup):
    shell.run(setup)
    assert_generates(ran := shell.bench(STATIC, EAGER), 8)
    assert "in use it will recompile" not in ran.notes
    assert not ran.variant.recompiles
    shell.run(ran.variant.snippet)
    assert shell.run(STATIC).value.equal(ran.value)


def test_a_cache_that_the_user_passes_is_filled_once(shell):
    shell["device"] = "cpu"
    setup = GPT2 + "from transformers import DynamicCache\ncache = DynamicCache()"
    cell = "out = model.generate(ids, past_key_values=cache, do_sample=True, **four)"
    assert_generates(bench_like_a_plain_run(shell, setup, cell), 8)


def test_a_streamer_gets_the_tokens_of_one_run(shell, device):
    shell.run(GPT2)
    shell.run("""
        from transformers import TextIteratorStreamer
        class Digits:
            def decode(self, ids): return "".join(f"{token} " for token in ids)
        streamer, ids = TextIteratorStreamer(Digits(), skip_prompt=True), ids[:1]
    """)
    assert_generates(shell.bench("model.generate(ids, streamer=streamer, **four)", EAGER), 4)
    assert len("".join(shell["streamer"]).split()) == 4
    assert shell["streamer"].text_queue.empty()


def test_wrong_logits_fail_though_the_tokens_are_the_same(shell):
    shell.run("device = 'cpu'" + GPT2 + SKEWED)
    shell.run("""
        def louder(graph, inputs):
            return lambda *args: [v * 1.01 if v.shape[-1] == 64 else v for v in graph(*args)]
    """)
    ran = shell.bench("model.generate(ids, **four)", "--backend louder --repeat 2 --no-profile")
    assert (ran.variant.status, ran.variant.speedup) == ("mismatch", None)


def test_a_token_that_rounding_flips_is_no_mismatch(shell):
    shell.run("device = 'cpu'" + GPT2)
    shell.run("""
        model.lm_head.weight = nn.Parameter(model.lm_head.weight[:1].repeat(64, 1))  # all tie
        def rounds(graph, inputs):
            noise = lambda v: v.abs() * torch.arange(64) * 1e-7 if v.shape[-1] == 64 else 0
            return lambda *args: [v + noise(v) for v in graph(*args)]
    """)
    ran = shell.bench("model.generate(ids, **four)", "--backend rounds --repeat 2 --no-profile")
    assert_generates(ran, 8)
    shell.run(ran.variant.snippet)
    assert not shell.run("model.generate(ids, **four)").value.equal(ran.value)


def test_a_text_generation_pipeline(shell, device):
    shell.run(GPT2 + TOKENIZER + "from transformers import pipeline")
    shell.run("pipe = pipeline('text-generation', model=model, tokenizer=tokenizer, device=device)")
    ran = shell.bench("pipe('w3 w4 w5', **four)", EAGER)
    assert_generates(ran, 4)
    assert ran.value[0]["generated_text"].startswith("w3 w4 w5")
    assert shell["pipe"].call_count == 1
    shell.run(ran.variant.snippet)
    assert shell["pipe"].model._compiled_call_impl


def test_a_classification_pipeline(shell, device):
    shell.run(BERT + TOKENIZER + "from transformers import pipeline\nmodel.eval();")
    shell.run("pipe = pipeline('text-classification', model, tokenizer=tokenizer, device=device)")
    ran = shell.bench("pipe(['w3 w4 w5', 'w6 w7 w8'])", QUICK)
    assert (ran.variant.status, ran.variant.accuracy.passed) == ("ok", True)
    assert ran.report.step.kind == "inference"


def test_the_cell_that_people_paste_from_a_model_card(shell):
    shell.run("device = 'cpu'" + GPT2 + TOKENIZER)
    cell = """
        inputs = tokenizer("w3 w4 w5", return_tensors="pt").to(device)
        outputs = model.generate(**inputs, num_beams=2, **four)
        print(tokenizer.decode(outputs[0]))
    """
    ran = shell.bench(cell, EAGER)
    assert_generates(ran, 4)
    assert [line.line for line in ran.report.step.lines] == [3]
    assert ran.text.count("w3 w4 w5") == 1


@pytest.mark.gpu
def test_a_static_cache_under_cuda_graphs(shell):
    shell.run("device = 'cuda'" + GPT2)
    ran = shell.bench(STATIC, INDUCTOR + " --mode reduce-overhead")
    assert_generates(ran, 8)
    assert ran.variant.kernels
    assert ran.variant.cuda_graphs.used, ran.variant.cuda_graphs.reason
    assert shell.run(STATIC).value.equal(ran.value)
