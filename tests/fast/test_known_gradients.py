"""On a CPU a loss that holds a derivative comes with its gradients, and is used as any loss is."""

import pytest
import torch
from torch import nn

from compile_magic import fast
from compile_magic.fast.derivatives import can_trace_derivatives

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not can_trace_derivatives(), reason="this torch cannot trace them"),
]


def equation(net, at):
    """The last bias has no part in it."""
    (slope,) = torch.autograd.grad((u := net(at)).sum(), at, create_graph=True)
    return u.detach(), slope.square().mean()


def points(rows=8):
    return torch.linspace(-1, 1, 2 * rows).view(rows, 2).clone().requires_grad_()


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1))


def comes_with_gradients(loss):
    return "KnownGradients" in loss.grad_fn.name()


@pytest.fixture(scope="module")
def compiled():
    yield fast.compile(equation, derivatives=True)
    torch.compiler.reset()


def scaled_in_place(f, net, at):
    loss = f(net, at)[1]
    loss /= 4
    loss.backward()


def two_calls_then_one_pass(f, net, at):
    (f(net, at)[1] * f(net, (at.detach() / 2).requires_grad_())[1]).backward()


def two_passes_with_clipping_between(f, net, at):
    (loss := f(net, at)[1]).backward(retain_graph=True)
    nn.utils.clip_grad_norm_(net.parameters(), 1e-3)
    loss.backward()


def no_pass(f, net, at):
    f(net, at)


def some_inputs_only(f, net, at):
    f(net, at)[1].backward(inputs=[net[0].weight])


def a_hook(f, net, at):
    calls = []
    net[0].weight.register_hook(lambda gradient: calls.append(1) or gradient * len(calls) * 3)
    f(net, at)[1].backward()


def points_that_a_weight_made(f, net, at):
    f(net, at * net[2].weight.sum())[1].backward()


def a_frozen_layer_and_another_size(f, net, at):
    net[2].requires_grad_(False)
    f(net, points(5))[1].backward()


@pytest.mark.parametrize(
    "use",
    [
        scaled_in_place,
        two_calls_then_one_pass,
        two_passes_with_clipping_between,
        no_pass,
        some_inputs_only,
        a_hook,
        points_that_a_weight_made,
        a_frozen_layer_and_another_size,
    ],
)
def test_each_use_leaves_the_gradients_that_eager_does(compiled, use):
    (values, loss), want = compiled(network(), points()), equation(network(), points())
    assert comes_with_gradients(loss)
    torch.testing.assert_close((values, loss), want)
    gradients = []
    for function in (compiled, equation):
        use(function, net := network(), at := points())
        gradients.append([own.grad for own in (at, *net.parameters())])
    torch.testing.assert_close(*gradients)


def test_a_further_derivative_is_refused_and_not_left_out(compiled):
    loss = compiled(net := network(), points())[1]
    with pytest.raises(RuntimeError, match="inside the function that is compiled"):
        torch.autograd.grad(loss, net[0].weight, create_graph=True)


def two_terms(net, at, other):
    return equation(net, at)[1], net(other).mean()


def one_term(net, at, other):
    return [sum(two_terms(net, at, other))]


def in_16_bits(net, at, other):
    return [(equation(net, at)[1].half() * 1e-4).float() * 1e-4]


@pytest.mark.parametrize(
    ("function", "other"),
    [(two_terms, torch.detach), (one_term, lambda at: at[:4]), (in_16_bits, torch.detach)],
)
def test_a_loss_whose_gradients_cannot_be_known_ahead_has_a_backward_pass(function, other):
    gradients = []
    for f in (function, fast.compile(function, derivatives=True)):
        net, at = network(), points()
        terms = f(net, at, other(at))
        (1e8 * terms[-1] + 1e7 * terms[0]).backward()
        gradients.append([at.grad, net[0].weight.grad])
    assert "Compiled" in terms[0].grad_fn.name()
    torch.testing.assert_close(*gradients, rtol=5e-3, atol=0)
