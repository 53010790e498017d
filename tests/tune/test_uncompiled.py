"""A move with no compile can win, and its code is then all that the user gets."""

import copy

import pytest
import torch

from compile_magic import fast
from compile_magic.backends.config import Config
from compile_magic.tune.moves.move import Tried

pytestmark = pytest.mark.slow
CONVOLUTIONS = """
    layers = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Dropout(0.2), nn.Conv2d(8, 8, 3), nn.Flatten()
    model = nn.Sequential(*layers, nn.Linear(8 * 28 * 28, 4)).to(device)
    x = torch.randn(16, 3, 32, 32, device=device)
"""


@pytest.fixture
def alone(search, monkeypatch):
    """A search in which any right move gains uncompiled, and the compiler fails."""

    def broken(graph, inputs):
        raise RuntimeError("no compiler here")

    monkeypatch.setattr("compile_magic.tune.search.with_no_compiler", lambda outcome, _: outcome)
    monkeypatch.setattr("compile_magic.tune.policy._LEAST_GAIN", 0)  # on a GPU it is all launches
    start = Config(backend=broken, backend_name="broken")
    return lambda *given, only: search(*given, only=only, start=start, tried=Tried.BOTH)


def test_channels_last_trains_as_the_cell_does(shell, device, alone):
    shell.run(CONVOLUTIONS)
    report, trials = alone("model(x).square().mean().backward()", only=["channels-last"])
    best = report.variants[0]
    assert (best.label, best.accuracy.passed) == ("uncompiled, channels-last", True)
    assert (best.compile_s, best.kernels) == (None, [])
    assert any(value.max_abs_error for value in best.accuracy.outputs)  # not compared with itself
    assert best.snippet.endswith("fast.channels_last(model)")
    assert report.step.description.startswith("Measured `model`")
    assert trials[best.label].error < 1e-3
    assert "no compiler here" in trials["broken"].reason


def test_channels_last_is_not_tried_where_a_hook_would_see_it(shell, device, alone):
    shell.run(CONVOLUTIONS)
    shell.run("model[0].register_forward_hook(lambda *_: None);")
    _, trials = alone("model(x).square().mean().backward()", only=["channels-last"])
    assert "hooks" in trials["channels-last"].reason


def test_16_bit_weights_count_their_error_and_their_memory(shell, device, alone):
    shell.run("model, x = nn.Linear(512, 512).to(device), torch.randn(2, 512, device=device)")
    cell = "with torch.no_grad():\n    out = model(x)"
    report, _ = alone(cell, "--max-error 5% --keep quick", only=["bf16 weights"])
    best = report.variants[0]
    assert best.label == "uncompiled, bf16 weights"
    assert 1e-4 < best.accuracy.traded_error < 0.04
    assert best.peak_memory_bytes > report.eager.peak_memory_bytes + 500_000
    with torch.no_grad():
        got, want = (shell[name](shell["x"]) for name in ("quick", "model"))
    assert 0 < (got - want).norm() < 0.04 * want.norm()


def test_a_move_that_gains_nothing_leaves_the_report_to_a_failed_compile(
    shell, search, monkeypatch
):
    monkeypatch.setattr("compile_magic.tune.attempts.takes_over", lambda *_, **__: False)
    shell.run("model, x = nn.Conv2d(8, 8, 3), torch.randn(16, 8, 32, 32)")
    start = Config(backend=lambda graph, inputs: 1 / 0, backend_name="broken")
    cell = "model(x).sum().backward()"
    report, trials = search(cell, only=["channels-last"], start=start, tried=Tried.BOTH)
    assert report.variants[0].status == "failed"
    assert trials["uncompiled, channels-last"].outcome == "slower"


def test_an_encoder_and_decoder_generate_on_16_bit_weights():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_ff": 16, "num_layers": 1, "vocab_size": 30}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0)
    plain = transformers.T5ForConditionalGeneration(config).eval()
    model = fast.half_weights(copy.deepcopy(plain), "cpu", torch.bfloat16)
    options = {"max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True}
    got, want = (m.generate(torch.tensor([[3, 4, 5]]), **options).logits[0] for m in (model, plain))
    assert 0 < (got - want).norm() < 0.05 * want.norm()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
