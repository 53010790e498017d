"""A compiled model of transformers gets every mask that counts, and no other."""

import logging
import threading

import pytest
import torch

from compile_magic import fast

pytestmark = pytest.mark.slow
SMALL = {"num_hidden_layers": 1, "hidden_size": 16, "num_attention_heads": 2}
TOKENS = torch.arange(12).reshape(2, 6)


@pytest.fixture
def masks():
    """Whether each attention that is compiled has a mask, and the backend that notes it."""
    found = []

    def backend(graph, inputs):
        calls = (n for n in graph.graph.nodes if "scaled_dot_product" in str(n.target))
        found.extend(node.kwargs.get("attn_mask") is not None for node in calls)
        return graph

    yield found, backend
    torch.compiler.reset()


def decoder():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(**SMALL, intermediate_size=8, vocab_size=20, use_cache=False)
    return transformers.LlamaForCausalLM(config).eval()


@pytest.mark.parametrize(
    ("given", "has_mask"),
    [
        ({}, False),
        ({"attention_mask": (TOKENS != 1).long()}, True),
        ({"position_ids": TOKENS % 3}, True),
    ],
)
def test_a_decoder_gives_the_same_answer(masks, given, has_mask):
    model, (found, backend) = decoder(), masks
    want = model(TOKENS, **given).logits
    fast.compile(fast.skip_masks(model), backend=backend)
    torch.testing.assert_close(model(TOKENS, **given).logits, want)
    assert found == [has_mask]
    packed = {"position_ids": TOKENS % 2}
    got = model(TOKENS, **packed).logits
    torch.testing.assert_close(got, fast.undo(model)(TOKENS, **packed).logits)


@pytest.mark.parametrize(("given", "has_mask"), [({}, False), ({"position_ids": TOKENS % 3}, True)])
def test_a_function_around_the_model_needs_one_only_for_packed_rows(masks, given, has_mask):
    model, (found, backend) = decoder(), masks

    def loss():
        return model(TOKENS, labels=TOKENS, **given).loss

    want = loss()
    compiled = fast.compile(fast.skip_masks(loss, model), backend=backend)
    for _ in range(2):
        torch.testing.assert_close(compiled(), want)
    assert found == [has_mask]


def test_an_encoder_needs_none(masks):
    transformers, (found, backend) = pytest.importorskip("transformers"), masks
    config = transformers.ViTConfig(**SMALL, intermediate_size=8, image_size=32)
    model, image = transformers.ViTModel(config).eval(), torch.randn(1, 3, 32, 32)
    want = model(image).last_hidden_state
    fast.compile(fast.skip_masks(model), backend=backend)
    torch.testing.assert_close(model(image).last_hidden_state, want)
    assert found == [False]


def test_another_threads_model_still_finds_its_packed_sequences():
    model, other, got = fast.skip_masks(decoder()), decoder(), []
    want = other(TOKENS, position_ids=TOKENS % 3).logits

    def meanwhile(*_):
        thread = threading.Thread(
            target=lambda: got.append(other(TOKENS, position_ids=TOKENS % 3).logits)
        )
        thread.start()
        thread.join()

    model.lm_head.register_forward_hook(meanwhile)
    model(TOKENS)
    torch.testing.assert_close(got, [want])


def test_a_notice_breaks_no_graph_and_torch_logs_no_error(masks, caplog, monkeypatch):
    model, (_, backend) = decoder(), masks
    logger = logging.getLogger("a_library")
    monkeypatch.setattr(logging.getLogger("torch._dynamo"), "propagate", True)
    monkeypatch.setattr(logging.getLogger("torch"), "propagate", True)

    def logits():
        logger.warning_once("A notice")
        return model(TOKENS).logits

    compiled = fast.compile(fast.skip_masks(logits, model), backend=backend, fullgraph=True)
    torch.testing.assert_close(compiled(), model(TOKENS).logits)
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]
