"""Padded to its bucket, a text gives what it gave before, or else it is not padded."""

import copy

import pytest
import torch

from compile_magic import fast
from compile_magic.fast.installing import MODULE_CALL, Stage

pytestmark = pytest.mark.slow


def encoder(kind="Bert", **options):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 8, "max_position_embeddings": 100}
    config = getattr(transformers, f"{kind}Config")(
        num_hidden_layers=1, num_attention_heads=2, vocab_size=20, **sizes, **options
    )
    torch.manual_seed(0)
    return transformers.AutoModel.from_config(config).eval()


def text(length, rows=1, device="cpu"):
    return torch.randint(4, 20, (rows, length), device=device)


def lengths_seen(model):
    seen = []
    model.embeddings.register_forward_hook(lambda module, args, out: seen.append(out.shape[1]))
    return seen


@pytest.mark.parametrize("kind", ["Bert", "Roberta"])
@torch.no_grad()
def test_every_output_is_as_it_was(kind):
    plain = encoder(kind, attn_implementation="eager")
    model = fast.buckets(copy.deepcopy(plain))
    seen = lengths_seen(model)
    for length, padded in ((1, 32), (32, 32), (20, 32), (33, 64), (70, 70)):
        tokens = text(length, rows=2)
        masked = {"attention_mask": (tokens != 5).long(), "token_type_ids": tokens % 2}
        masked["attention_mask"][:, 0] = 1
        for more in ({}, masked, {"output_attentions": True}, {"return_dict": False}):
            got, want = (own(tokens, **more) for own in (model, plain))
            torch.testing.assert_close(got, want)
            assert (type(got), got[0].is_contiguous(), seen[-1]) == (type(want), True, padded)


def test_training_and_other_inputs_are_not_padded():
    seen = lengths_seen(model := fast.buckets(encoder()))
    model(text(5))
    with torch.no_grad():
        model(text(5), position_ids=text(5))
        model(inputs_embeds=torch.ones(1, 5, 32))
        model.train()(text(5))
    assert seen == [5] * 4


@torch.no_grad()
def test_a_model_that_mixes_the_padding_in_is_not_padded():
    plain = encoder("ConvBert", embedding_size=32, initializer_range=0.5)
    model, tokens = fast.buckets(copy.deepcopy(plain)), text(9)
    with pytest.warns(match="does not pad to 32"):
        assert model(tokens)[0].equal(plain(tokens)[0])


@torch.no_grad()
def test_after_the_first_call_every_length_is_a_replay(graphing):
    plain = encoder().to(graphing)
    model = fast.graphed(fast.buckets(copy.deepcopy(plain), longest=60))
    model(text(4, device=graphing))
    graphed = vars(model)[MODULE_CALL].made[Stage.GRAPH]
    before = graphed.replays
    for tokens in (text(length, device=graphing) for length in range(1, 61)):
        torch.testing.assert_close(model(tokens), plain(tokens), rtol=1e-4, atol=1e-4)
    assert graphed.replays - before == 60


def test_another_kind_of_model_is_refused():
    with pytest.raises(TypeError, match="input_ids"):
        fast.buckets(torch.nn.Linear(2, 2))
