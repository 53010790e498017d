"""The decode loop gives what ``generate`` gives, call after call, beside a plain twin."""

import copy
import io
import operator
import threading

import pytest
import torch

from compile_magic import fast
from compile_magic.fast.installing import Stage

transformers = pytest.importorskip("transformers")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:fast.graphed runs")]

WORDS = {"vocab_size": 99, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = {
    **{"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 32, **WORDS},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.5},
}
MODELS = {
    "llama": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**DECODER)),
    "window": lambda: transformers.MistralForCausalLM(
        transformers.MistralConfig(**DECODER, sliding_window=6)
    ),
    "gpt2": lambda: transformers.GPT2LMHeadModel(
        transformers.GPT2Config(n_layer=1, n_embd=32, n_head=2, initializer_range=0.5, **WORDS)
    ),
    "t5": lambda: transformers.T5ForConditionalGeneration(
        transformers.T5Config(
            **{"num_layers": 1, "d_model": 32, "d_kv": 16, "d_ff": 32, "num_heads": 2, **WORDS},
            **{"decoder_start_token_id": 0, "initializer_factor": 3.0},
        )
    ),
    "whisper": lambda: transformers.WhisperForConditionalGeneration(
        transformers.WhisperConfig(
            **{"encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 32, **WORDS},
            **{"decoder_layers": 2, "decoder_attention_heads": 2, "decoder_ffn_dim": 32},
            **{"d_model": 32, "num_mel_bins": 8, "max_source_positions": 16, "init_std": 0.5},
            **{"decoder_start_token_id": 1, "begin_suppress_tokens": [5, 6]},
        )
    ),
}


class Pair:
    def __init__(self, name, device, make=None):
        torch.manual_seed(0)
        self.name, self.device = name, device
        self.plain = (make or MODELS[name])().to(device).eval()
        self.ours = fast.decode_loop(copy.deepcopy(self.plain))

    @property
    def loop(self):
        return self.ours.generate.call

    def prompt(self, length=5, rows=2):
        if self.name == "whisper":
            return {"input_features": torch.randn(rows, 8, 32, device=self.device)}
        tokens = torch.randint(3, 99, (rows, length), device=self.device)
        tokens[1:, slice(-2, None) if self.name == "t5" else slice(2)] = 0
        return {"input_ids": tokens, "attention_mask": (tokens > 0).long()}

    def same(self, prompt=None, **options):
        """The tokens are the same, and so is the next random number."""
        prompt, seed = prompt or self.prompt(), int(torch.randint(1000, ()))
        found = []
        for model in (self.ours, self.plain):
            torch.manual_seed(seed)
            tokens = model.generate(**prompt, **{"max_new_tokens": 12, **options})
            found.append((tokens.tolist(), torch.rand((), device=self.device).item()))
        assert found[0] == found[1]
        return found[0][0]


class Scores(list):
    """A logits processor that keeps what it is given."""

    def __call__(self, text, scores):
        self.append(scores)
        return scores


@pytest.fixture(autouse=True)
def apart():
    yield
    torch.compiler.reset()


@pytest.mark.parametrize("name", MODELS)
def test_prompts_of_any_length_get_the_same_tokens_from_replays(name, graphing):
    pair = Pair(name, graphing)
    for length in (5, 7, 3, 9, 5, 6, 4, 11, 20, 70):
        pair.same(pair.prompt(length))
    pair.same(pair.prompt(rows=1))
    pair.same(max_new_tokens=1)
    assert pair.loop.refusal is None
    assert pair.loop.replays > 60


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_a_text_that_outgrows_its_cache_goes_on_in_a_larger_one(name, graphing):
    pair = Pair(name, graphing)
    for _ in range(2):
        tokens = pair.same(max_new_tokens=270, min_new_tokens=270, repetition_penalty=1.5)
    assert len(tokens[0]) > 270
    assert pair.loop.replays > 500


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True},
        {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.9, "min_p": 0.01},
        {"repetition_penalty": 1.7, "suppress_tokens": list(range(40, 90))},
        {"no_repeat_ngram_size": 2, "bad_words_ids": [[7], [8, 9]], "forced_eos_token_id": 2},
        {"eos_token_id": list(range(2, 30)), "min_new_tokens": 3, "do_sample": True},
        {"do_sample": True, "num_return_sequences": 2},
    ],
    ids=lambda options: "+".join(options),
)
def test_options_change_from_call_to_call(options, graphing):
    pair = Pair("llama", graphing)
    for own in (options, options, {}, options):
        pair.same(**own)
    assert pair.loop.refusal is None
    assert pair.ours.generate.made[Stage.COMPILE].replays


def test_a_streamer_and_a_criterion_see_each_token_once(graphing):
    class Listener(transformers.StoppingCriteria):
        def __init__(self):
            self.heard = []

        def put(self, tokens):
            self.heard.append(tokens.tolist())

        def end(self):
            self.heard.append("end")

        def __call__(self, tokens, scores):
            self.heard.append(tokens.tolist())
            return tokens.shape[1] > torch.tensor([9, 14], device=tokens.device)

    pair, heard = Pair("llama", graphing), []
    prompt = pair.prompt()
    for model in (pair.plain, pair.ours, pair.ours):
        own = Listener()
        model.generate(**prompt, max_new_tokens=30, streamer=own, stopping_criteria=[own])
        heard.append(own.heard)
    assert heard[0] == heard[1] == heard[2]
    assert heard[0][-1] == "end"
    assert pair.ours.generate.made[Stage.COMPILE].replays


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"num_beams": 2}, "beam search"),
        ({"use_cache": False}, "`use_cache`"),
        ({"token_type_ids": True}, "`token_type_ids`"),
    ],
)
def test_for_what_it_does_not_serve_the_original_runs(options, reason, device):
    pair = Pair("gpt2", device)
    prompt = pair.prompt()
    if "token_type_ids" in options:
        options = {"token_type_ids": prompt["attention_mask"]}
    pair.same(prompt, **options)
    assert reason in pair.loop.refusal


def test_a_model_that_changes_its_inputs_late_in_a_text_is_served_until_then(device):
    config = transformers.Phi3Config(**DECODER, original_max_position_embeddings=20)
    pair = Pair("llama", device, lambda: transformers.Phi3ForCausalLM(config))
    pair.same()
    assert pair.loop.refusal is None
    pair.same(max_new_tokens=30)
    assert "a way of its own" in pair.loop.refusal


def test_a_window_that_only_the_cache_keeps_is_left_to_that_cache(device):
    config = transformers.LlamaConfig(**DECODER, sliding_window=6)
    pair = Pair("llama", device, lambda: transformers.LlamaForCausalLM(config))
    pair.same()
    assert "window" in pair.loop.refusal


def test_it_follows_the_model_and_leaves_nothing_in_storage(graphing, tmp_path):
    pair = Pair("llama", graphing)
    prompt = pair.prompt()
    first = pair.ours.generate(**prompt, max_new_tokens=12)
    kept, weights = first.clone(), MODELS["llama"]().state_dict()
    for change in (
        lambda model: model.load_state_dict(weights),
        lambda model: model.lm_head.weight.data.neg_(),
        lambda model: setattr(model.model.layers[0].self_attn, "scaling", 3.0),
        lambda model: model.model.norm.register_forward_hook(lambda m, x, y: y.flip(-1)),
        lambda model: model.resize_token_embeddings(80, mean_resizing=False),
        lambda model: model.double(),
    ):
        change(pair.ours), change(pair.plain)
        prompt["input_ids"].clamp_(max=79)
        pair.same(prompt)
        with torch.inference_mode():
            pair.same(prompt)
    assert first.equal(kept)
    pair.ours.model.norm._forward_hooks.clear()
    torch.save(pair.ours, file := io.BytesIO())
    assert b"compile_magic" not in file.getvalue()
    assert "generate" not in vars(copy.deepcopy(pair.ours))
    assert set(vars(fast.undo(pair.ours))) == set(vars(pair.plain))


def test_a_hook_that_records_sees_every_token(graphing):
    pair, seen = Pair("llama", graphing), []
    pair.ours.lm_head.register_forward_hook(lambda module, given, result: seen.append(1))
    with pytest.warns(UserWarning, match="fast.graphed runs"):
        pair.same(min_new_tokens=12)
    assert len(seen) == 12


def test_threads_that_generate_at_once_get_their_own_texts(device):
    pair, found = Pair("llama", device), {}
    prompts = [pair.prompt() for _ in range(3)]
    for _ in range(8):
        pair.same()

    def work(index):
        found[index] = pair.ours.generate(**prompts[index], max_new_tokens=30)

    threads = [threading.Thread(target=work, args=(index,)) for index in range(3)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    for index, prompt in enumerate(prompts):
        assert found[index].equal(pair.plain.generate(**prompt, max_new_tokens=30))


def test_a_prompt_is_read_with_the_models_own_weights_and_each_token_with_quantized_ones(graphing):
    pytest.importorskip("torchao")
    pair = Pair("llama", graphing)
    fast.quantize(pair.ours, "int8 weights")
    prompt, weights = pair.prompt(), list(pair.ours.parameters())
    for scale in (1, -1):
        for model in (pair.ours, pair.plain):
            model.lm_head.weight.data.mul_(scale)
        for _ in range(5):
            got, want = Scores(), Scores()
            pair.ours.generate(**prompt, max_new_tokens=3, logits_processor=[got])
            pair.plain.generate(**prompt, max_new_tokens=3, logits_processor=[want])
            torch.testing.assert_close(got[0], want[0], atol=1e-3, rtol=1e-3)
            assert 1e-3 < (got[1] - want[1]).norm() / want[1].norm() < 0.2
    assert all(map(operator.is_, pair.ours.parameters(), weights))
    assert pair.ours.generate.made[Stage.COMPILE].replays


@pytest.mark.parametrize("name", ["llama", "t5", "whisper"])
def test_a_longer_prompt_compiles_nothing(name, device):
    pair = Pair(name, device)
    fast.compile(pair.ours, fullgraph=True)
    pair.same()
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    assert graphs
    for length in (9, 40, 200, 600):
        pair.same(pair.prompt(length))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs
