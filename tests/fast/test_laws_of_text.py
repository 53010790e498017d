"""The techniques for models of transformers live random lives beside a plain twin."""

import copy
import io
import random

import pytest
import torch

from compile_magic import fast
from tests.fast.test_laws import QUICK, SEEDS, settings

transformers = pytest.importorskip("transformers")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:fast.graphed runs")]
WORDS = 1031
TECHNIQUES = {
    "compile": lambda model: fast.compile(model, **QUICK),
    "loop": fast.decode_loop,
    "cache": fast.static_cache,
    "buckets": fast.buckets,
    "graphed": fast.graphed,
    "masks": fast.skip_masks,
    "vocabulary": fast.pad_vocabulary,
}


def llama(device):
    config = transformers.LlamaConfig(
        **{"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "vocab_size": WORDS},
        **{"num_attention_heads": 2, "pad_token_id": 0, "initializer_range": 0.5},
    )
    return transformers.LlamaForCausalLM(config).to(device).eval()


class Life:
    """Each ``on_`` method is an event, which happens to both models alike."""

    def __init__(self, names, device, seed, folder):
        torch.manual_seed(seed)
        self.names, self.device, self.folder = names, device, folder
        self.random = random.Random(f"{names}{seed}")
        self.twin = llama(device)
        self.ours = copy.deepcopy(self.twin)
        self.models, self.kept = (self.ours, self.twin), []
        self.attributes = [set(vars(module)) for module in self.twin.modules()]
        self.on_paste()

    def text(self):
        length = self.random.choice([9, 40])
        tokens = torch.randint(3, WORDS, (2, length), device=self.device)
        mask = torch.ones_like(tokens)
        mask[0, :3] = 0
        return {"input_ids": tokens, **self.random.choice([{}, {"attention_mask": mask}])}

    def same(self, got, want):
        torch.testing.assert_close(got, want, rtol=2e-3, atol=2e-3)
        self.kept.append((got, got.detach().clone()))

    def on_paste(self):
        for name in self.random.sample(self.names, len(self.names)):
            TECHNIQUES[name](self.ours)

    def on_inference(self, models=None):
        text = self.text()
        with torch.no_grad():
            for _ in range(6):
                self.same(
                    *(m(**text, use_cache=False).logits[:, 3:] for m in models or self.models)
                )

    def on_generate(self):
        text = self.text()
        self.same(*(model.generate(**text, max_new_tokens=9) for model in self.models))

    def on_training(self):
        tokens = self.text()["input_ids"]
        for model in self.models:
            model.train().zero_grad()
            for _ in range(2):  # gradients accumulate
                model(tokens, labels=tokens, use_cache=False).loss.backward()
            model.eval()
        for got, want in zip(*(model.parameters() for model in self.models), strict=True):
            self.same(got.grad, want.grad)
            for weight in (got, want):
                weight.detach().sub_(want.grad, alpha=0.1)

    def on_loading_weights(self):
        state, assign = llama(self.device).state_dict(), self.random.random() < 0.5
        for model in self.models:
            model.load_state_dict(copy.deepcopy(state), assign=assign)

    def on_a_write_through_data(self):
        for model in self.models:
            model.lm_head.weight.data.mul_(-1.5)

    def on_a_python_value(self):
        for model in self.models:
            model.model.layers[0].self_attn.scaling *= 2

    def on_saving(self):
        torch.save(self.ours, file := io.BytesIO())
        assert b"compile_magic" not in file.getvalue()
        for name, model in zip("ab", self.models, strict=True):
            model.save_pretrained(self.folder / name)
        for path in (self.folder / "a").iterdir():
            assert path.read_bytes() == (self.folder / "b" / path.name).read_bytes()

    def on_deepcopy(self):
        copies = [copy.deepcopy(model) for model in self.models]
        for model in copies:
            model.lm_head.weight.data.neg_()
        self.on_inference(copies)

    def on_undo(self):
        fast.undo(self.ours)
        assert [set(vars(module)) for module in self.ours.modules()] == self.attributes
        self.on_paste()

    def live(self):
        events, before = [name for name in dir(self) if name.startswith("on_")], settings()
        for name in self.random.sample(events, len(events)):
            getattr(self, name)()
            self.on_generate() if {"loop", "cache"} & set(self.names) else self.on_inference()
            assert settings() == before, name
        assert all(output.equal(was) for output, was in self.kept)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    "names",
    ["loop", "loop+compile", "cache+compile", "buckets+graphed", "masks+vocabulary+compile"],
)
def test_a_life_beside_a_twin(names, graphing, seed, tmp_path):
    try:
        Life(names.split("+"), graphing, seed, tmp_path).live()
    finally:
        torch.compiler.reset()
