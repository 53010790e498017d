"""One block is compiled for all that are like it, and each still gives its own answer."""

import copy

import pytest
import torch
from torch import nn

from compile_magic import fast
from compile_magic.backends.config import Config
from tests.fast.test_decoding import MODELS, Pair, apart  # noqa: F401


class Block(nn.Module):
    def __init__(self, gain=2.0, width=8):
        super().__init__()
        self.up, self.down, self.gain = nn.Linear(8, width), nn.Linear(width, 8), gain
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, other):
        self.calls.add_(1)
        return x + self.down(self.up(x).tanh()) * self.gain + other


class Stack(nn.Module):
    def __init__(self, *blocks):
        super().__init__()
        self.blocks = nn.ModuleList(blocks or [Block() for _ in range(4)])

    def forward(self, x):
        x, other = x.sin(), x.cos()
        for block in self.blocks:
            x = block(x, other)
        return x.sum(1)


class Aliased(Stack):
    def forward(self, x):
        x = x.sin()
        for block in self.blocks:
            x = block(x, x[:1])
        return x


class Unlearning(Stack):
    forward = torch.no_grad()(Stack.forward)


def shared(model, **arguments):
    """The graphs that the backend is given."""

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    graphs = []
    fast.compile(model, backend=backend, shared_blocks=True, **arguments)
    return graphs


@pytest.mark.parametrize(
    ("make", "count"),
    [
        pytest.param(Stack, 3, id="alike"),
        pytest.param(lambda: Stack(Block(), Block(3.0), Block(), Block(3.0)), 4, id="numbers"),
        pytest.param(lambda: Stack(Block(), Block(width=4), Block()), 4, id="shapes"),
        pytest.param(lambda: Stack(Block(), Block(3.0)), 1, id="none alike"),
        pytest.param(Aliased, 1, id="inputs that share memory"),
    ],
)
def test_only_blocks_that_do_the_same_share_their_code(make, count):
    twin = copy.deepcopy(model := make())
    graphs = shared(model)
    with torch.no_grad():
        for x in torch.randn(2, 3, 8):
            torch.testing.assert_close(model(x), twin(x))
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert len(graphs) == count


def test_a_weight_of_another_layout_is_not_read_as_the_first_blocks():
    model, x = Stack(), torch.randn(3, 8)
    layer = model.blocks[2].up
    layer.weight.data = layer.weight.data.t().contiguous().t()
    graphs = shared(model)
    with torch.no_grad():
        model(x)
    assert len(graphs) == 4


def test_other_sizes_compile_nothing_more():
    twin = copy.deepcopy(model := Stack())
    graphs = shared(model)
    with torch.no_grad():
        for rows in (3, 5, 40):
            torch._dynamo.mark_dynamic(x := torch.randn(rows, 8), 0)
            torch.testing.assert_close(model(x), twin(x))
    assert len(graphs) == 3


def test_blocks_whose_dynamic_sizes_come_apart_no_longer_share():
    class Apart(Stack):
        def forward(self, texts):
            return [block(x, 1.0) for block, x in zip(self.blocks, texts, strict=True)]

    twin = copy.deepcopy(model := Apart())
    graphs = shared(model)
    for sizes, count in [((3, 3, 3, 3), 1), ((5, 5, 5, 5), 1), ((5, 5, 7, 5), 3)]:
        texts = [torch.randn(rows, 8) for rows in sizes]
        for text in texts:
            torch._dynamo.maybe_mark_dynamic(text, 0)
        with torch.no_grad():
            torch.testing.assert_close(model(texts), twin(texts))
        assert len(graphs) == count


def test_a_number_that_changes_in_one_block_is_followed():
    twin, x = copy.deepcopy(model := Stack()), torch.randn(3, 8)
    shared(model)
    with torch.no_grad():
        for place, gain in [(0, 2.0), (2, 3.0), (2, 4.0), (0, 4.0), (0, 5.0)]:
            model.blocks[place].gain = twin.blocks[place].gain = gain
            torch.testing.assert_close(model(x), twin(x))


def test_a_call_with_gradients_is_compiled_whole():
    twin, x = copy.deepcopy(model := Stack()), torch.randn(3, 8)
    graphs = shared(model)
    got, want = (torch.autograd.grad(m(x).sum(), list(m.parameters())) for m in (model, twin))
    torch.testing.assert_close(got, want)
    assert len(graphs) == 1


def test_modes_that_the_model_sets_hold_in_each_block_and_end_with_the_call():
    twin, x = copy.deepcopy(model := Unlearning()), torch.randn(3, 8)
    graphs = shared(model)
    got, want = (fast.autocast(own, "cpu", torch.bfloat16)(x) for own in (model, twin))
    assert got.equal(want)
    assert not got.requires_grad
    assert torch.is_grad_enabled()
    assert not torch.is_autocast_enabled("cpu")
    assert len(graphs) == 3


def test_inductors_graphs_are_refused():
    with pytest.raises(ValueError, match=r"use fast\.graphed"):
        fast.compile(Stack(), mode="reduce-overhead", shared_blocks=True)


def deeper(name):
    model = MODELS[name]()
    depths = "num_hidden_layers", "num_decoder_layers", "decoder_layers", "num_layers"
    model.config.update({depth: 3 for depth in depths if hasattr(model.config, depth)})
    return type(model)(model.config)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "gpt2", "t5", "whisper"])
def test_a_decoder_compiles_one_block_for_texts_of_any_length(name, graphing):
    pair = Pair(name, graphing, lambda: deeper(name))
    graphs = shared(pair.ours, fullgraph=True)
    for length in (5, 7, 150):
        pair.same(pair.prompt(length))
    assert pair.loop.refusal is None
    assert pair.loop.replays > 20
    assert len(graphs) == (4 if name == "t5" else 3)  # its first block works the bias out


@pytest.mark.slow
def test_the_report_gives_each_block_its_own_share_of_the_time(shell, device):
    shell.run("""
        from tests.fast.test_repeats import Stack
        model, x = Stack().to(device), torch.randn(64, 8, device=device)
    """)
    config = Config().rewritten(shared_blocks=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("compile_magic.running.cell.configs_of", lambda *_: [config])
        variant = shell.bench(
            "with torch.no_grad():\n    out = model(x)", "--profile"
        ).report.variants[0]
    assert variant.accuracy.passed
    assert "fast.compile(model, shared_blocks=True)" in variant.snippet
    assert {kernel.calls for kernel in variant.kernels} == {1, 4, 8}
    times = {own.module: own.compiled_s for own in variant.by_module}
    assert all(times[f"model.blocks.{number}.up"] for number in range(4))
