"""What the random lives do not reach: functions, other objects, threads and ``generate``."""

import copy
import os
import pickle
import subprocess
import sys
import threading

import pytest
import torch
from torch import nn

from compile_magic import fast
from compile_magic.fast.capturing import _waits_raise
from compile_magic.fast.cuda_graphs import with_own_outputs


@pytest.fixture
def graphs():
    """Its ``backend`` notes each run of a graph."""

    class Runs(list):
        def backend(self, graph, inputs):
            return lambda *args: self.append(graph) or graph(*args)

    yield Runs()
    torch.compiler.reset()


class Holder:
    def __init__(self):
        self.net = nn.Linear(4, 4)

    def predict(self, x):
        return self.net(x).relu()


def test_it_needs_only_torch():
    others = "{'IPython', 'pydantic', 'pygments', 'cloudpickle', 'compile_magic.errors'}"
    code = f"import sys\nfrom compile_magic import fast\nassert not {others} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_pasting_a_dozen_times_still_compiles(graphs):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU()), torch.ones(4)
    for count in range(1, 13):
        fast.compile(model, backend=lambda *args: graphs.backend(*args))
        model(x)
        assert len(graphs) == count


def test_a_function_is_returned_and_undone(graphs):
    def double(x):
        return 2 * x

    faster = fast.compile(fast.compile(torch.compile(double)), backend=graphs.backend)
    assert (faster(torch.ones(1)).item(), len(graphs)) == (2, 1)
    assert fast.undo(faster) is double


def test_a_method_of_any_object_is_left_out_of_its_copies(graphs):
    holder, x = Holder(), torch.ones(4)
    fast.compile(holder.predict, backend=graphs.backend)
    fast.compile(holder.net, backend=graphs.backend)
    assert holder.predict(x).equal(pickle.loads(pickle.dumps(holder)).predict(x))
    assert (len(graphs), set(vars(copy.deepcopy(holder)))) == (1, {"net"})
    fast.undo(holder)
    assert (set(vars(holder)), holder.net._compiled_call_impl) == ({"net"}, None)


@pytest.mark.parametrize(
    "make", [lambda: nn.GRU(4, 4), lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))]
)
def test_a_module_that_copies_itself_its_own_way_runs_its_own_weights(make):
    twin = copy.deepcopy(model := fast.autocast(make(), "cpu", torch.bfloat16))
    for weight in twin.parameters():
        weight.detach().fill_(0.5)
    x = torch.ones(1, 4)
    assert not twin(x)[0].equal(model(x)[0])


def test_what_is_no_model_is_refused():
    with pytest.raises(TypeError, match="not a str"):
        fast.compile("model")
    with pytest.raises(TypeError, match="Pass the module"):
        fast.channels_last(torch.sin)
    with pytest.raises(ValueError, match="Choose from"):
        fast.quantize(nn.Linear(2, 2), "int3")


def test_a_model_of_another_precision_is_left_to_it():
    model = fast.autocast(nn.Linear(4, 4), "cpu", torch.bfloat16)
    with torch.autocast("cpu"):
        assert model(torch.ones(4)).dtype == torch.bfloat16
    assert model.bfloat16()(torch.ones(4).bfloat16()).dtype == torch.bfloat16


def test_tf32_holds_in_the_models_own_backward_pass_alone_and_outlives_no_error():
    seen = []

    class Notes(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            seen.append(torch.backends.cuda.matmul.allow_tf32)
            return x + 1

        @staticmethod
        def backward(ctx, gradient):
            seen.append(torch.backends.cuda.matmul.allow_tf32)
            return gradient if len(seen) < 7 else 1 / 0

    inner, x = fast.tf32(lambda x: Notes.apply(x)), torch.ones((), requires_grad=True)
    Notes.apply(inner(Notes.apply(x))).backward()
    assert seen == [False, True, False] * 2
    with pytest.raises(ZeroDivisionError):
        inner(x).backward()
    assert torch.get_float32_matmul_precision() == "highest"


def test_threads_never_take_copies_for_the_weights():
    model, x = fast.channels_last(nn.Conv2d(3, 4, 3)), torch.ones(1, 3, 5, 5)
    weight = model.weight
    threads = [
        threading.Thread(target=torch.no_grad()(lambda: [model(x) for _ in range(200)]))
        for _ in range(3)
    ]
    for method in ("start", "join"):
        for thread in threads:
            getattr(thread, method)()
    assert model.weight is weight


@pytest.mark.gpu
def test_small_16_bit_weights_follow_any_write_with_no_wait():
    model, x = torch.nn.Linear(64, 64).cuda(), torch.ones(2, 64, device="cuda")
    fast.half_weights(model, "cuda", torch.float16)
    with torch.no_grad():
        before = model(x)
        model.weight.data[3, 5] += 10
        with _waits_raise():
            after = model(x)
    assert (after - before)[0, 3].item() == pytest.approx(10, abs=0.05)


def test_a_weight_that_the_call_itself_updates_is_not_left_in_the_copy():
    class Decays(nn.Conv2d):
        def forward(self, x):
            self.weight.mul_(0.5)
            return super().forward(x)

    model = fast.channels_last(Decays(3, 4, 3))
    want = model.weight.detach() / 4
    with torch.no_grad():
        for _ in range(2):
            model(torch.ones(1, 3, 5, 5))
    assert model.weight.equal(want)


@pytest.mark.slow
def test_a_frozen_function_follows_a_model_that_it_only_calls(graphs):
    net, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval(), torch.randn(3, 4)
    frozen = fast.compile_frozen(lambda x: net(x).sin())
    with torch.no_grad():
        for _ in range(5):
            torch.testing.assert_close(frozen(x), net(x).sin())
            net[0].weight.data.mul_(-2)


def test_copied_outputs_share_memory_as_they_did(graphs):
    def views(x):
        y = x + 1
        return y, y[1:], x[:1]

    x = torch.zeros(3)
    whole, part, given = torch.compile(views, backend=lambda g, _: with_own_outputs(g)(g))(x)
    part.add_(1), given.add_(5)
    assert (whole.tolist(), x.tolist()) == ([1, 2, 2], [5, 0, 0])


def test_a_fused_step_under_a_scaler_is_the_plain_one(device):
    models = [model := nn.Linear(4, 4).to(device), copy.deepcopy(model)]
    optimizers = [torch.optim.SGD(m.parameters(), 0.1, momentum=0.9) for m in models]
    fast.fuse_optimizer(optimizers[0])
    for model, opt in zip(models, optimizers, strict=True):
        scaler = torch.amp.GradScaler(device)
        for value in (1.0, float("inf"), 2.0, 3.0):
            opt.zero_grad()
            scaler.scale(model(torch.full((4,), value, device=device)).sum()).backward()
            scaler.step(opt), scaler.update()
    torch.testing.assert_close(*(model.state_dict() for model in models))


def language_model(kind, device, **config):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = getattr(transformers, f"{kind}Config")(
        vocab_size=99, hidden_size=32, pad_token_id=0, eos_token_id=1, bos_token_id=2, **config
    )
    return getattr(transformers, f"{kind}ForCausalLM")(config).eval().to(device)


@pytest.mark.slow
def test_a_static_cache_serves_what_it_can_and_is_never_saved(device, graphs, tmp_path):
    model = language_model(
        "Llama", device, num_hidden_layers=1, intermediate_size=32, num_attention_heads=2
    )
    twin, before, environment = copy.deepcopy(model), set(vars(model)), dict(os.environ)
    fast.compile(fast.static_cache(model), backend=graphs.backend)
    ids = torch.tensor([[0, 0, 5, 6], [7, 8, 9, 10]], device=device)
    for options, is_served in (
        ({}, True),
        ({"max_new_tokens": 9}, True),
        ({"num_beams": 2}, True),
        ({"use_cache": False}, False),
        ({"return_dict_in_generate": True}, False),
        ({"cache_implementation": "dynamic"}, False),
    ):
        graphs.clear()
        options = {"attention_mask": (ids > 0).long(), "max_new_tokens": 4, **options}
        got, want = (m.generate(ids, **options) for m in (model, twin))
        assert getattr(got, "sequences", got).equal(getattr(want, "sequences", want))
        assert bool(graphs) == is_served, options
    model.save_pretrained(tmp_path)
    assert "static" not in (tmp_path / "generation_config.json").read_text()
    assert (set(vars(fast.undo(model))), dict(os.environ)) == (before, environment)


@pytest.mark.slow
def test_a_model_that_is_unfit_for_a_static_cache_keeps_its_own(graphs):
    layers = {"num_layers": 2, "attention_types": [[["global", "local"], 1]], "window_size": 4}
    model, ids = language_model("GPTNeo", "cpu", num_heads=2, **layers), torch.tensor([[5, 6, 7]])
    want = model.generate(ids, max_new_tokens=20)
    fast.compile(fast.static_cache(model), backend=graphs.backend)
    assert model.generate(ids, max_new_tokens=20).equal(want)
    assert not graphs


@pytest.mark.parametrize("trains", [False, True])
def test_a_hook_can_view_its_activation_under_channels_last(trains):
    class Notes(nn.Identity):
        def forward(self, x):
            seen.append(x.is_contiguous())
            return x

    model, seen = fast.channels_last(nn.Sequential(nn.Conv2d(3, 4, 3), Notes())), []
    with torch.set_grad_enabled(trains):
        with model[0].register_forward_hook(lambda _, given, out: out.view(2, -1).view_as(out)):
            model(torch.ones(2, 3, 5, 5))
        model(torch.ones(2, 3, 5, 5))
    assert seen == [True, False]


def test_channels_last_in_training_hands_on_a_write_to_its_image():
    class Centres(nn.Conv2d):
        def forward(self, x):
            assert x.is_contiguous(memory_format=torch.channels_last)
            return super().forward(x.sub_(1))

    model, x = fast.channels_last(Centres(3, 4, 3)), torch.ones(2, 3, 5, 5)
    model(x=x).view(-1).sum().backward()
    assert not x.any()
    assert model.weight.grad.is_contiguous()


def test_16_bit_weights_serve_torchs_own_transformer_and_leave_other_precisions_alone():
    plain = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True).eval()
    model, x = fast.half_weights(copy.deepcopy(plain), "cpu", torch.bfloat16), torch.randn(2, 3, 16)
    with torch.no_grad():
        assert 0 < (model(x) - plain(x)).norm() < 0.05 * plain(x).norm()
        assert model.double()(x.double()).equal(plain.double()(x.double()))


@pytest.mark.parametrize("has_bias", [True, False])
def test_a_padded_vocabulary_shows_only_inside_compiled_code(has_bias):
    def backend(graph, inputs):
        products = (n for n in graph.graph.nodes if n.target is torch.nn.functional.linear)
        widths.extend(node.meta["example_value"].shape[-1] for node in products)
        return graph

    model, x, widths = nn.Sequential(nn.Linear(8, 1031, has_bias)), torch.randn(2, 9, 8), []
    twin = copy.deepcopy(model)
    fast.compile(fast.pad_vocabulary(model), backend=backend)
    got, want = model(x), twin(x)
    got.view(-1).square().sum().backward(), want.square().sum().backward()
    torch.testing.assert_close((got, model[0].weight.grad), (want, twin[0].weight.grad))
    assert widths == [1088]
    assert vars(copy.deepcopy(model)[0]).keys() == vars(twin[0]).keys()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "weights", "cast", "bound"),
    [("float8", torch.float32, torch.float16, 0.1), ("int4 weights", torch.bfloat16, None, 0.25)],
)
def test_quantized_layers_with_a_bias_keep_to_their_error(kind, weights, cast, bound):
    pytest.importorskip("torchao")
    model = nn.Sequential(nn.Conv1d(4, 4, 1), nn.Linear(1024, 256), nn.Linear(256, 64))
    model, x = model.to("cuda", weights), torch.randn(4, 4, 1024).to("cuda", weights)
    with torch.no_grad():
        want = model(x)
        fast.quantize(fast.autocast(model, "cuda", cast) if cast else model, kind)
        for _ in range(2):
            assert 1e-3 < (model(x) - want).norm() / want.norm() < bound
            fast.compile(model)


@pytest.mark.parametrize(
    "parts",
    [
        lambda y: y.chunk(2, 1),
        lambda y: (y[:, :2], y[:1, 2:]),
        lambda y: (y[1], y),
        lambda y: y[:2],
    ],
)
def test_copied_outputs_that_know_no_base_keep_their_values(parts):
    x = torch.arange(16.0).reshape(4, 4)
    with torch.inference_mode():  # as those of compiled code often do not
        compiled = torch.compile(
            lambda x: tuple(parts(x + 1)), backend=lambda g, _: with_own_outputs(g)(g)
        )
        torch.testing.assert_close(compiled(x), tuple(parts(x + 1)))


def test_a_copied_output_keeps_its_gradient_behind_a_detached_one():
    def both(x):
        y = x * 3
        return y.detach(), y

    x = torch.ones(2, requires_grad=True)
    _, y = torch.compile(both, backend=lambda g, _: with_own_outputs(g)(g))(x)
    y.sum().backward()
    assert x.grad.tolist() == [3, 3]
