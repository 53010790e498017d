"""Whatever the model, the optimizer and the moment of an interrupt or error, the state is whole."""

import contextlib
import os
import signal
import sys

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import compile_magic
from compile_magic.cell.plain_run import PlainRun
from compile_magic.compiler.dynamo.frames import never_compile
from compile_magic.magics.magics import CompileMagics
from tests.state.twin import bench_like_a_plain_run
from tests.training.models import EAGER, MLP

LAYERS = [
    "nn.Linear(4, 4)",
    "nn.BatchNorm1d(4)",
    "nn.LayerNorm(4)",
    "nn.Dropout(0.3)",
    "nn.LazyLinear(4)",
    "tied",
    "nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))",
]
OPTIMIZERS = [
    "SGD(weights, lr=0.1, momentum=0.9)",
    "Adam(weights, amsgrad=True)",
    "AdamW(weights, fused=True)",
    "RMSprop(weights, centered=True, foreach=True)",
    "Adadelta(weights)",
    "NAdam(weights)",
]
BODY = """
opt.zero_grad(set_to_none={to_none})
loss = model(x).square().mean()
scaler.scale(loss).backward()
scaler.step(opt)
scaler.update()
scheduler.step()
losses.append(loss.item())
"""
STEP = "opt.zero_grad()\ncriterion(model(x), y).backward()\nopt.step()"
OURS = os.path.dirname(compile_magic.__file__)


def seeded(examples):
    """The same examples on every run."""
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        phases=[Phase.generate],  # shrinking would compile for minutes
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


@st.composite
def trainings(draw):
    """The set-up and the cell of a training step."""
    layers = ", ".join(draw(st.lists(st.sampled_from(LAYERS), min_size=1, max_size=3)))
    body = BODY.format(to_none=draw(st.booleans()))
    indented = body.replace("\n", "\n    ")
    setup = f"""
tied = nn.Linear(4, 4)
model = nn.Sequential(tied, {layers}).to(device)
x, losses, weights = torch.randn(5, 4).to(device), [], list(model.parameters())
opt = torch.optim.{draw(st.sampled_from(OPTIMIZERS))}
scheduler = torch.optim.lr_scheduler.ExponentialLR(opt, 0.9)
scaler = torch.amp.GradScaler(device, 4.0, growth_interval=2, enabled={draw(st.booleans())})
def train_step():{indented}
for _ in range({draw(st.integers(0, 2))}):
    train_step()
"""
    return setup, draw(st.sampled_from([body, "train_step()", f"for _ in range(2):{indented}"]))


class Interrupter:
    """Sends a real SIGINT at the n-th Python call after the plain run, in our code or torch's."""

    def __init__(self, at=None):
        self.at, self.calls, self.sent, self._armed = at, 0, False, False

    def _on_call(self, frame, event, argument):
        code = frame.f_code
        if code.co_filename.startswith(OURS):
            self._armed |= code is PlainRun._read.__code__
            self._armed &= code is not CompileMagics.deliver.__code__
        elif "/torch/optim/" not in code.co_filename and "/torch/nn/" not in code.co_filename:
            return
        if self._armed and not torch.compiler.is_compiling():
            self.calls += 1
            if self.calls == self.at:
                self.sent = True
                sys.settrace(None)
                signal.raise_signal(signal.SIGINT)

    @contextlib.contextmanager
    def watching(self):
        never_compile(Interrupter._on_call)
        before = sys.gettrace()
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(before)


@pytest.mark.slow
@seeded(12)
@given(trainings())
def test_a_whole_run(shell, device, training):
    ran = bench_like_a_plain_run(shell, *training, EAGER, then="train_step()")
    assert (ran.variant.status, ran.variant.accuracy.passed) == ("ok", True), ran.variant.accuracy


@pytest.mark.slow
@seeded(4)
@given(trainings(), st.floats(0, 1))
def test_an_interrupt_at_any_point(shell, device, training, offset):
    whole = Interrupter()
    bench_like_a_plain_run(shell, *training, EAGER, around=whole.watching)
    for part in range(6):
        interrupter = Interrupter(1 + int((part + offset) / 6 * 0.9 * whole.calls))
        ran = bench_like_a_plain_run(
            shell, *training, EAGER, around=interrupter.watching, then="train_step()"
        )
        assert interrupter.sent
        assert isinstance(ran.error, KeyboardInterrupt), ran.text
    assert shell.bench(training[1], EAGER).variant.status == "ok"


FAILING = """
import itertools, signal
def failing(graph, inputs):
    calls = itertools.count(1)
    def run(*args):
        result = graph(*args)
        if next(calls) == {at}:
            {fail}
        return result
    if {at} == 0:
        {fail}
    return run
"""
FAILURES = [
    "raise ValueError('no kernel')",
    "torch.empty(2**50, device=device)",
    "signal.raise_signal(signal.SIGINT)",
]


@pytest.mark.slow
@pytest.mark.parametrize("fail", FAILURES, ids=["error", "out of memory", "interrupt"])
@seeded(5)
@given(training=trainings(), at=st.integers(0, 5))
def test_a_failure_in_the_compiler_or_the_compiled_code(shell, device, fail, training, at):
    setup, cell = training
    setup += FAILING.format(at=at, fail=fail)
    flags = "--backend failing --repeat 4 --no-profile"
    ran = bench_like_a_plain_run(shell, setup, cell, flags, then="train_step()")
    if "SIGINT" in fail:
        assert isinstance(ran.error, KeyboardInterrupt)
    else:
        assert (ran.variant.status, ran.variant.speedup) == ("failed", None)


def test_an_interrupt_halfway_through_an_optimizer_step(shell, device):
    setup = MLP + (
        "import io, signal\nlog = io.StringIO()\n"
        "def stop(*_):\n    if log.write('x') and log.tell() == 3:\n"
        "        signal.raise_signal(signal.SIGINT)\n"
        "opt.register_step_post_hook(stop);"
    )
    ran = bench_like_a_plain_run(shell, setup, STEP, EAGER)
    assert isinstance(ran.error, KeyboardInterrupt)


def test_running_out_of_memory_in_an_eager_repeat(shell, device):
    setup = MLP + (
        "import io\nlog = io.StringIO()\n"
        "def greedy(*_):\n    if log.write('x') and log.tell() == 3:\n"
        "        torch.empty(2**50, device=device)\n"
        "opt.register_step_post_hook(greedy);"
    )
    ran = bench_like_a_plain_run(shell, setup, STEP, EAGER)
    assert "memory" in str(ran.error)
