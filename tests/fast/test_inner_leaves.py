"""A loss that makes a leaf of its own is one graph, unless that leaf can be seen from outside."""

import copy

import pytest
import torch
from torch import nn

from compile_magic import fast

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.__version__ < "2.16", reason="this torch may not trace the call"),
]
LEAVES = {
    "a mixture": lambda x: (0.3 * x.detach() + 0.7).requires_grad_(),
    "an alias of the input": lambda x: x.detach().requires_grad_(True),
    "a view": lambda x: x.detach().flip(0).repeat(1, 2)[:, 1:3].requires_grad_(),
}


@pytest.fixture(autouse=True)
def no_compiled_code_left():
    yield
    torch.compiler.reset()


@pytest.fixture
def critic(device):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1)).to(device)


def penalty(critic, at):
    (slope,) = torch.autograd.grad(critic(at).sum(), at, create_graph=True)
    return (slope.norm(dim=1) - 1).square().mean()


def gradients(function, critic, device):
    """Of the critic and of the input, after a backward pass from all of the results."""
    critic = copy.deepcopy(critic)
    x = torch.linspace(-1, 1, 16, device=device).view(8, 2).clone().requires_grad_()
    results = function(critic, x)
    sum(result.sum() for result in results).backward()
    return results, [own.grad for own in (x, *critic.parameters())]


@pytest.mark.parametrize(
    ("leaf", "backend"),
    [("a mixture", "inductor"), *((leaf, "aot_eager") for leaf in LEAVES)],
)
def test_a_gradient_penalty_is_one_graph_with_eagers_gradients(critic, device, leaf, backend):
    def loss(critic, x):
        return (critic(x).mean() + 10 * penalty(critic, LEAVES[leaf](x)),)

    compiled = fast.compile(loss, derivatives=True, backend=backend, fullgraph=True)
    want = gradients(loss, critic, device)
    torch.testing.assert_close(gradients(compiled, critic, device), want)


@pytest.mark.parametrize("handed_out", [lambda at: at, lambda at: at[:4]])
def test_a_leaf_that_is_handed_out_still_gets_its_gradient(critic, device, handed_out):
    def slope_at_the_leaf(wrap):
        def loss(critic, x):
            at = (2 * x.detach()).requires_grad_()
            return penalty(critic, at), handed_out(at)

        (_, seen), _ = gradients(wrap(loss), critic, device)
        return (seen if seen.is_leaf else seen._base).grad

    got = slope_at_the_leaf(lambda f: fast.compile(f, derivatives=True, backend="aot_eager"))
    torch.testing.assert_close(got, slope_at_the_leaf(lambda f: f))
    assert got.any()


def test_the_penalty_of_a_frozen_critic_still_has_a_backward_pass(critic, device):
    def loss(x):
        return penalty(critic, (2 * x).requires_grad_())

    critic.requires_grad_(False)
    compiled = fast.compile(loss, derivatives=True, backend="aot_eager")
    assert compiled(torch.ones(3, 2, device=device)).requires_grad


def test_other_compiled_code_keeps_torchs_own_rule(critic, device):
    def scaled(x):
        return critic((2 * x).requires_grad_()).sum()

    x = torch.ones(3, 2, device=device)
    fast.compile(scaled, derivatives=True, backend="eager", fullgraph=True)(x)
    with pytest.raises(torch._dynamo.exc.Unsupported, match="requires_grad"):
        torch.compile(scaled, backend="eager", fullgraph=True)(x)
