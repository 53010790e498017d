"""Each technique, and the pairs that the tuner makes, live random lives beside a plain twin."""

import contextlib
import copy
import io
import os
import random
from dataclasses import dataclass

import pytest
import torch
from torch import nn

from compile_magic import fast
from compile_magic.fast.derivatives import can_trace_derivatives


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(32, 32)

    def forward(self, x):
        return x + nn.functional.scaled_dot_product_attention(self.mix(x), x, x)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 32, 3, padding=1, bias=False), nn.BatchNorm2d(32))
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head, self.scale = nn.Linear(32, 16), 1.0

    def forward(self, x, shift=0.0):
        image = self.stem(x)
        tokens = image.flatten(2).mT[:, None]
        for block in self.blocks:
            tokens = block(tokens)
        return {"scores": self.head(tokens.mean((1, 2))) * self.scale + shift, "image": image}


QUICK = {"backend": "aot_eager"}
TECHNIQUES = {
    "compile": lambda m, opt, device: fast.compile(m, **QUICK),
    "forward": lambda m, opt, device: fast.compile(m.forward, **QUICK),
    "inductor": lambda m, opt, device: fast.compile(m),
    "one row": lambda m, opt, device: fast.compile(m, one_row=True),
    "budget": lambda m, opt, device: fast.compile(m, activation_budget=0.3, **QUICK),
    "derivatives": lambda m, opt, device: fast.compile(
        m, derivatives=can_trace_derivatives(), **QUICK
    ),
    "blocks": lambda m, opt, device: fast.compile_blocks(m.blocks, **QUICK),
    "shared": lambda m, opt, device: fast.compile(m, shared_blocks=True, **QUICK),
    "frozen": lambda m, opt, device: fast.compile_frozen(m),
    "graphs": lambda m, opt, device: fast.compile(m, mode="reduce-overhead"),
    "frozen graphs": lambda m, opt, device: fast.compile_frozen(m, mode="reduce-overhead"),
    "layout": lambda m, opt, device: fast.channels_last(m),
    "attention": lambda m, opt, device: fast.prefer_attention(
        m, "math" if device == "cpu" else "cudnn"
    ),
    "bf16": lambda m, opt, device: fast.autocast(m, device, torch.bfloat16),
    "bf16 weights": lambda m, opt, device: fast.half_weights(m, device, torch.bfloat16),
    "graphed": lambda m, opt, device: fast.graphed(m),
    "tf32": lambda m, opt, device: fast.tf32(m),
    "int8": lambda m, opt, device: fast.quantize(m, "int8 weights"),
    "fused": lambda m, opt, device: fast.fuse_optimizer(opt),
    "compiled optimizer": lambda m, opt, device: fast.compile_optimizer(opt),
}
LOSSY = {"bf16": 0.08, "bf16 weights": 0.08, "tf32": 0.01, "int8": 0.05}
EXTRAS = ["layout", "attention", "bf16", "bf16 weights", "tf32", "int8", "fused"]
SEEDS = range(int(os.environ.get("LIVES", "1")))


@dataclass
class Side:
    model: nn.Module
    opt: torch.optim.Optimizer
    scheduler: object = None


def settings():
    return (
        torch.get_float32_matmul_precision(),
        torch._inductor.config.freezing,
        getattr(torch._dynamo.config, "trace_autograd_ops", None),
        torch._functorch.config.activation_memory_budget,
        torch.backends.cuda.flash_sdp_enabled(),
        torch.is_autocast_enabled("cpu"),
    )


class Life:
    """Each ``on_`` method is an event, which happens to both sides alike."""

    def __init__(self, names, device, seed):
        torch.manual_seed(seed)
        self.names, self.device, self.random = names, device, random.Random(f"{names}{seed}")
        model = Net().to(device).eval()
        self.sides = [Side(m, self.optimizer(m)) for m in (model, copy.deepcopy(model))]
        self.ours, self.twin = self.sides
        self.bound = max(2e-4 if device == "cpu" else 3e-3, sum(LOSSY.get(n, 0) for n in names))
        self.attributes = [set(vars(module)) for module in model.modules()]
        self.settings, self.kept = settings(), []
        self.on_paste()

    @staticmethod
    def optimizer(model):
        return torch.optim.AdamW(model.parameters(), 0.01, eps=0.1)

    def close(self, got, want, bound=None):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        assert (got - want).norm() <= (bound or self.bound) * want.norm() + 1e-6

    def image(self, size=None):
        # For a single image, eager's batch norm gets this net's gradients wrong.
        size = size or (1 if "one row" in self.names and not torch.is_grad_enabled() else 4)
        weight = self.twin.model.head.weight
        return torch.randn(size, 3, 4, 4, device=self.device, dtype=weight.dtype)

    def call(self, x, models=None, **kwargs):
        got, want = (m(x, **kwargs) for m in models or [side.model for side in self.sides])
        for name in want:
            self.close(got[name], want[name])
        self.kept.append((got["scores"], got["scores"].detach().clone()))
        return got, want

    def on_paste(self):
        for name in self.random.sample(self.names, len(self.names)):
            TECHNIQUES[name](self.ours.model, self.ours.opt, self.device)

    def on_inference(self):
        with torch.no_grad():
            for _ in range(6 if "graphed" in self.names else 3):
                got, _ = self.call(self.image())
        assert (
            got["image"].is_contiguous() or "layout" not in self.names or "frozen" in self.names[0]
        )

    def on_another_input(self):
        x = self.random.choice([self.image(3), self.image().mT, self.image(8)[::2]])
        with self.random.choice([torch.no_grad, torch.inference_mode, torch.enable_grad])():
            self.call(x, shift=self.random.choice([0.0, 1.0]))

    def on_train_or_eval(self):
        mode = not self.twin.model.training
        for side in self.sides:
            side.model.train(mode)

    def on_a_python_value(self):
        for side in self.sides:
            side.model.scale += 1.0

    def on_training(self):
        for side in self.sides:
            side.opt.zero_grad()
        for _ in range(self.random.choice([1, 3])):  # gradients accumulate
            for output in self.call(self.image()):
                output["scores"].square().mean().backward()
        got, want = ([w.grad for w in side.model.parameters()] for side in self.sides)
        self.close(
            *(torch.cat([g.flatten() for g in grads]) for grads in (got, want)), 2 * self.bound
        )
        torch._foreach_copy_(got, want)  # so that the weights must stay the same
        for side in self.sides:
            side.opt.step()
            if side.scheduler:
                side.scheduler.step()

    def on_two_passes_that_overlap(self):
        if "budget" in self.names and self.twin.model.training:
            return  # torch would work batch norm out again from statistics that have moved
        first, second = self.call(self.image()), self.call(self.image())
        for output in second:
            output["scores"].sum().backward()
        for output in (*self.call(self.image()), *first):
            output["scores"].sum().backward()

    def on_a_scheduler(self):
        for side in self.sides:
            side.scheduler = torch.optim.lr_scheduler.ExponentialLR(side.opt, 0.5)

    def on_loading_weights(self):
        state, assign = Net().to(self.device).state_dict(), self.random.random() < 0.3
        for side in self.sides:
            side.model.load_state_dict(copy.deepcopy(state), assign=assign)
            side.opt.param_groups[0]["params"] = list(side.model.parameters())
            if assign:
                side.opt.state.clear()

    def on_a_write_through_data(self):
        name = self.random.choice(["stem.0.weight", "blocks.1.mix.weight", "head.weight"])
        for side in self.sides:
            side.model.get_parameter(name).data.mul_(-1.5)

    def on_saving_and_loading(self):
        ours = self.ours
        torch.save((ours.model, ours.opt.state_dict()), file := io.BytesIO())
        assert b"compile_magic" not in file.getvalue()
        model, state = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        assert [set(vars(module)) for module in model.modules()] == self.attributes
        assert all(weight.is_contiguous() for weight in model.state_dict().values())
        want = self.twin.opt.state_dict()
        assert state["param_groups"] == want["param_groups"]
        torch.testing.assert_close(state["state"], want["state"])
        ours.opt.load_state_dict(state)

    def on_deepcopy(self):
        copies = [copy.deepcopy(side.model) for side in self.sides]
        with torch.no_grad():
            for model in copies:
                model.head.weight.neg_()
            self.call(self.image(), copies)

    def on_a_second_model(self):
        other, x = Net().to(self.device).eval(), self.image()
        with torch.no_grad():
            compiled = torch.compile(lambda x: other(x)["scores"], backend="eager")
            assert compiled(x).equal(other(x)["scores"])

    def on_undo(self):
        assert fast.undo(self.ours.model) is self.ours.model
        fast.undo(self.ours.opt)
        assert [set(vars(module)) for module in self.ours.model.modules()] == self.attributes
        self.on_inference()
        self.on_paste()

    def live(self):
        events = [name for name in dir(self) if name.startswith("on_")]
        self.on_inference()
        for name in self.random.sample(events, len(events)):
            getattr(self, name)()
            self.random.choice([self.on_inference, self.on_training])()
            assert settings() == self.settings, name
            for got, want in zip(*(s.model.parameters() for s in self.sides), strict=True):
                self.close(got, want, 1e-5)
        assert all(output.equal(was) for output, was in self.kept)


def case(*names, marks=()):
    return pytest.param(list(names), id="+".join(names), marks=marks)


slow, gpu = pytest.mark.slow, pytest.mark.gpu
ON_ANY = [
    *map(case, [*EXTRAS, "blocks"]),
    *(
        case(name, marks=slow)
        for name in ("compile", "forward", "budget", "frozen", "compiled optimizer")
    ),
    case("compile", "layout", "attention", "fused", marks=slow),
    case("compile", "bf16", "int8", marks=slow),
    case("one row", "int8", marks=slow),
    case("shared", "bf16", "int8", marks=slow),
    case("blocks", "bf16", "layout", marks=slow),
    case("bf16 weights", "layout", "bf16"),
    case("compile", "bf16 weights", "int8", marks=slow),
    *(case(a, b, marks=[slow, pytest.mark.long]) for a in ("inductor", "frozen") for b in EXTRAS),
]
ON_A_GPU = [case("graphs"), case("frozen graphs"), *(case("graphs", other) for other in EXTRAS)]


@pytest.fixture(autouse=True)
def apart():
    import torch._functorch.config
    import torch._inductor.config

    yield
    torch.compiler.reset()


def lives(names, device, seed):
    if "int8" in names:
        pytest.importorskip("torchao")
    exact = torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
    with exact if device == "cuda" else contextlib.nullcontext():
        Life(names, device, seed).live()


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("names", ON_ANY)
def test_a_life_beside_a_twin(names, device, seed):
    lives(names, device, seed)


@gpu
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("names", ON_A_GPU)
def test_a_life_under_cuda_graphs(names, seed):
    lives(names, "cuda", seed)


@slow
@pytest.mark.filterwarnings("ignore:fast.graphed runs")
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("names", [case("graphed"), case("graphed", "compile", "bf16 weights")])
def test_a_life_as_one_graph(names, graphing, seed):
    lives(names, graphing, seed)
