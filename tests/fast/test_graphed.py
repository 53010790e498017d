"""A graphed step follows all that the plain one would, or runs as it is and says why."""

import collections
import copy
import dataclasses
import gc
import importlib.util
import itertools
import random
import re
import time
import types
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_flatten

from compile_magic import fast
from compile_magic.fast.capturing import renew_accumulators

SETTLED = 8
"""By this call of one kind, a graph is replayed."""
BONUS = 0.5


def replays(function):
    return function.call.replays


class Learner:
    def __init__(self, device, optimizer=lambda weights: torch.optim.Adam(weights, 0.01)):
        torch.manual_seed(0)
        layers = nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2)
        layers[0].bias = None  # its gradient would be noise, which Adam blows up
        self.net, self.device = nn.Sequential(*layers).to(device), device
        self.opt = optimizer(self.net.parameters())
        self.scaler = torch.amp.GradScaler(device, init_scale=4.0, growth_interval=5)
        self.scale, self.visits = 1.0, 0

    def loss(self, x):
        return self.scale * (self.net(x) - BONUS).square().mean()

    def update(self, x):
        self.opt.zero_grad()
        (loss := self.loss(x)).backward()
        nn.utils.clip_grad_norm_(self.net.parameters(), 0.5)
        self.opt.step()
        return {"loss": loss, "rows": len(x)}

    def policy_update(self, x):
        loss = -torch.distributions.Normal(self.net(x), 1.0).log_prob(x[:, :2]).mean()
        self.opt.zero_grad()
        loss.backward()
        self.opt.step()
        return {"loss": loss}

    def scaled_update(self, x):
        self.opt.zero_grad()
        self.scaler.scale(loss := self.loss(x) * x[0, 0].abs()).backward()
        self.scaler.step(self.opt)
        self.scaler.update()
        return {"loss": loss}

    def accumulate(self, x):
        (loss := self.loss(x)).backward()
        return {"loss": loss}

    def twice(self, x):
        return [self.update(half) for half in x.chunk(2)][-1]

    def with_rate(self, x):
        return self.update(x) | {"rate": self.opt.param_groups[0]["lr"]}


class Twins:
    """Two learners, of which the first has one method graphed."""

    def __init__(self, device, method="update", **options):
        self.sides = [Learner(device, **options) for _ in range(2)]
        self.graphed = fast.graphed(getattr(self.sides[0], method))
        self.steps, self.device, self.kept = (
            [self.graphed, getattr(self.sides[1], method)],
            device,
            [],
        )

    def run(self, count=SETTLED, rows=16, change=lambda side: None, x=None):
        """Says how many of the calls were replays."""
        before = replays(self.graphed)
        for _ in range(count):
            batch = torch.randn(rows, 5, device=self.device) if x is None else x
            got, want = (step(batch) for step in self.steps)
            torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-4, equal_nan=True)
            held = got["loss"], self.sides[0].net[0].weight.grad
            self.kept += [(own, own.detach().clone()) for own in held]
            self.both(change)
            self.compare()
        return replays(self.graphed) - before

    def both(self, change):
        for side in self.sides:
            change(side)

    def compare(self):
        states = [
            (s.net.state_dict(), s.opt.state_dict()["state"], [w.grad for w in s.net.parameters()])
            for s in self.sides
        ]
        torch.testing.assert_close(*states, rtol=2e-3, atol=2e-4, equal_nan=True)
        ours, theirs = (side.opt.state_dict()["param_groups"] for side in self.sides)
        assert ours == theirs


def anneal(side):
    side.opt.param_groups[0]["lr"] *= 0.9


def test_with_no_gpu_it_is_the_function_itself(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert fast.graphed(anneal) is anneal


def test_a_step_is_replayed_while_its_rate_falls_and_gives_up_nothing_that_it_gave(graphing):
    twins = Twins(graphing)
    twins.run(change=anneal)
    assert twins.run(change=anneal) == SETTLED
    assert all(own.equal(was) for own, was in twins.kept)
    assert not {"_step_supports_amp_scaling", "grad_scale"} & set(vars(twins.sides[0].opt))


def reload(side):
    side.opt.load_state_dict(side.opt.state_dict())
    side.opt.param_groups[0]["lr"] = 0.05


def replace_weight(side):
    side.net[3].weight.data = side.net[3].weight.data * 2


def with_counts(change):
    return lambda side: [change(state["step"]) for state in side.opt.state.values()]


CHANGES = {
    "an attribute": lambda side: setattr(side, "scale", 0.01),
    "a global": lambda side: globals().update(BONUS=-2.0),
    "eval": lambda side: side.net.eval(),
    "a setting of a layer": lambda side: setattr(side.net[1], "momentum", 0.7),
    "a setting of the optimizer": lambda side: side.opt.param_groups[0].update(weight_decay=0.5),
    "another layer": lambda side: side.net.add_module("2", nn.Sigmoid()),
    "a hook": lambda side: side.net[0].register_forward_hook(lambda m, x, y: y.sin()),
    "a hook on a weight": lambda side: side.net[3].bias.register_hook(torch.neg),
    "a frozen weight": lambda side: side.net[3].bias.requires_grad_(False),
    "other memory": replace_weight,
    "a write through data": lambda side: side.net[3].weight.data.neg_(),
    "a loaded optimizer": reload,
    "counts written through data": with_counts(lambda count: count.data.fill_(100)),
    "counts in shared memory": with_counts(torch.Tensor.share_memory_),
    "counts in float64": with_counts(lambda count: setattr(count, "data", count.double())),
    "a new optimizer": lambda side: setattr(
        side, "opt", torch.optim.SGD(side.net.parameters(), 0.1)
    ),
    "a method of its own": lambda side: setattr(side, "loss", lambda x: side.net(x).abs().mean()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_followed_and_then_replayed_again(graphing, change, monkeypatch):
    monkeypatch.setitem(globals(), "BONUS", 0.5)
    twins = Twins(graphing)
    assert twins.run()
    twins.both(CHANGES[change])
    assert twins.run(SETTLED + 2, change=anneal)


def test_what_it_does_not_read_may_change(graphing):
    twins = Twins(graphing)
    twins.run()
    assert twins.run(change=lambda side: setattr(side, "visits", side.visits + 1)) == SETTLED


def test_a_count_of_steps_is_guarded_only_if_it_is_read(graphing):
    twins, x = Twins(graphing), torch.ones(2, device=graphing)
    twins.both(count := lambda side: setattr(side, "step", getattr(side, "step", 0) + 1))
    twins.run(change=count)
    assert twins.run(change=count) == SETTLED
    ours = twins.sides[0]
    scaled = fast.graphed(lambda x: (ours.opt.step(), x * ours.step)[1])
    for ours.step in [1] * SETTLED + [2]:
        assert scaled(x)[0] == ours.step
    assert replays(scaled)


def test_a_search_for_a_package_is_no_effect(graphing):
    shifted = fast.graphed(lambda x: x + (importlib.util.find_spec("no_such_package") is None))
    assert {int(shifted(torch.ones((), device=graphing))) for _ in range(SETTLED)} == {2}
    assert replays(shifted)


def test_an_attribute_is_not_taken_for_the_global_of_its_name(graphing):
    scope = {"__name__": "__main__"}
    exec("def part(x): return x.real + 1", scope)
    part = fast.graphed(scope["part"])
    for _ in range(SETTLED):
        scope["real"] = part(torch.ones(2, device=graphing))
    assert replays(part)


def test_the_garbage_collectors_callbacks_are_no_part_of_the_step(graphing):
    times, usual = [], gc.get_threshold()
    gc.callbacks.append(note := lambda phase, info: times.append(time.time()))
    gc.set_threshold(20, 10**6, 10**6)
    try:
        assert Twins(graphing).run()
    finally:
        gc.set_threshold(*usual)
        gc.callbacks.remove(note)
    assert times


def test_a_short_batch_between_full_ones(graphing):
    twins = Twins(graphing)
    twins.run()
    found = [(twins.run(1, rows=6), twins.run(2)) for _ in range(6)]
    assert (found[0], found[-1]) == ((0, 2), (1, 2))


OPTIMIZERS = {
    "AdamW": lambda weights: torch.optim.AdamW(weights, 0.01, amsgrad=True),
    "fused": lambda weights: torch.optim.Adam(weights, 0.01, fused=True),
    "fused by us": lambda weights: fast.fuse_optimizer(torch.optim.Adam(weights, 0.01)),
    "SGD": lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9),
    "RMSprop": lambda weights: torch.optim.RMSprop(weights, 0.001),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizer_follows_a_scheduler(graphing, name):
    if (name, graphing) == ("RMSprop", "cpu"):
        pytest.skip("torch has no capturable step on a CPU")
    twins = Twins(graphing, optimizer=OPTIMIZERS[name])
    schedulers = {s: torch.optim.lr_scheduler.ExponentialLR(s.opt, 0.9) for s in twins.sides}
    assert twins.run(SETTLED + 2, change=lambda side: schedulers[side].step()) > 2


@pytest.mark.parametrize("method", ["policy_update", "twice"])
def test_other_updates(graphing, method):
    torch.distributions.Distribution.set_default_validate_args(True)  # a compile may turn it off
    assert Twins(graphing, method).run(SETTLED + 2, change=anneal) > 2
    assert torch.distributions.Distribution._validate_args


def test_a_rate_that_the_step_reads_itself_is_guarded(graphing):
    twins = Twins(graphing, "with_rate")
    assert twins.run()
    twins.both(anneal)
    assert twins.run(1) == 0


def test_a_scaler_skips_its_step_inside_the_graph(graphing):
    twins = Twins(graphing, "scaled_update")
    twins.both(lambda side: side.net.eval())
    assert twins.run()
    huge = torch.ones(16, 5, device=graphing)
    huge[0, 0] = torch.inf
    assert twins.run(1, x=huge) == 1
    assert twins.run() == SETTLED
    assert len({side.scaler.get_scale() for side in twins.sides}) == 1


def test_gradients_accumulate(graphing):
    twins = Twins(graphing, "accumulate")
    for _ in range(10):
        found = twins.run(3)
        twins.both(lambda side: (side.opt.step(), side.opt.zero_grad()))
    assert found == 3


HOLDERS = {
    "the tensor": (lambda gradient: gradient, torch.clone),
    "a view": (lambda gradient: gradient.view(-1), torch.clone),
    "its data": (lambda gradient: gradient.data, torch.clone),
    "its memory": (torch.Tensor.untyped_storage, lambda memory: torch.tensor(memory.tolist())),
    "autograd": (
        lambda gradient: gradient * gradient.new_ones((), requires_grad=True),
        lambda product: product.grad_fn._saved_self.clone(),
    ),
}


@pytest.mark.parametrize(("hold", "values"), HOLDERS.values(), ids=HOLDERS)
def test_a_gradient_is_written_over_only_while_nothing_else_holds_it(graphing, hold, values):
    twins = Twins(graphing)
    weight = twins.sides[0].net[3].weight

    def step():
        x = torch.randn(16, 5, device=graphing)
        for own in twins.steps:
            own(x)
        twins.compare()

    for _ in range(SETTLED):
        step()
    version = weight.grad._version
    step()
    assert weight.grad._version > version  # or one of torch's counts of holders has moved
    before = values(held := hold(weight.grad))
    step()
    step()
    assert values(held).equal(before)


def test_a_write_by_the_graph_moves_the_version_counter(graphing):
    twins = Twins(graphing)
    twins.run()
    version = twins.sides[0].net[0].weight._version
    assert twins.run(1)
    assert twins.sides[0].net[0].weight._version > version


def test_each_replay_draws_anew(graphing):
    noisy, x = fast.graphed(lambda x: x + torch.rand_like(x)), torch.zeros(4, device=graphing)
    assert len({float(noisy(x)[0]) for _ in range(12)}) == 12
    assert replays(noisy)


def test_slices_of_a_data_set_and_a_method_in_a_class(graphing):
    class Sums:
        offset = 1

        @fast.graphed
        def of(self, batch):
            return batch["x"].sum() + self.offset

    data, sums = torch.arange(40.0, device=graphing), Sums()
    for index in range(20):
        Sums.offset = index // 10
        assert sums.of({"x": data[index : index + 2]}) == 2 * index + 1 + index // 10
    assert replays(Sums.of) > 5


@dataclasses.dataclass
class Record:
    x: torch.Tensor
    files: list

    def __getitem__(self, name):
        return self.x


Pair = collections.namedtuple("Pair", "x size")
BATCHES = {
    "named tuple": (lambda x, n: Pair(x, 2), lambda batch: batch.x * batch.size),
    "dataclass": (lambda x, n: Record(x, [f"{n}.png"]), lambda batch: batch["x"] * 2),
    "namespace": (lambda x, n: types.SimpleNamespace(x=[x]), lambda batch: batch.x[0] * 2),
    "ordered dict": (lambda x, n: collections.OrderedDict(x=x), lambda batch: batch["x"] * 2),
    "mapping": (lambda x, n: collections.UserDict(x=x), lambda batch: dict(**batch)["x"] * 2),
}


@pytest.mark.parametrize("kind", BATCHES)
def test_a_new_batch_object_at_each_call_needs_no_new_graph(graphing, kind):
    make, double = BATCHES[kind]
    doubled = fast.graphed(double)
    for n in range(20):
        assert doubled(make(torch.full((2,), n, device=graphing), n)).tolist() == [2 * n] * 2
    assert replays(doubled) > 10


def test_a_batch_object_that_is_changed_is_never_a_copy(graphing):
    @fast.graphed
    def noted(batch):
        batch.total = batch.x.sum()

    batches = [types.SimpleNamespace(x=torch.full((2,), n, device=graphing)) for n in range(20)]
    with pytest.warns(match="changes"):
        list(map(noted, batches))
    assert [int(batch.total) for batch in batches] == list(range(0, 40, 2))


def test_two_learners_that_take_turns_are_no_batches(graphing):
    update, x = fast.graphed(Learner.update), torch.randn(16, 5, device=graphing)
    learners, plain = [Learner(graphing), Learner(graphing)], Learner(graphing)
    for _ in range(12):
        want = plain.update(x)
        torch.testing.assert_close([update(own, x) for own in learners], [want, want])
    assert replays(update)


def test_a_write_to_an_argument_reaches_it_also_where_another_shares_its_memory(graphing):
    add = fast.graphed(lambda total, x: total.add_(x) * x)
    total, x = torch.zeros(2, device=graphing), torch.ones(2, device=graphing)
    assert [add(total, x)[0] for _ in range(12)] == list(range(1, 13))
    assert (total.tolist(), replays(add) > 5) == ([12, 12], True)
    assert add(total, total[:]).tolist() == [24 * 24] * 2


@pytest.mark.parametrize("packed", [tuple, list, lambda parts: (parts[0], tuple(parts[1:]))])
def test_results_of_every_kind_stay_as_they_were_returned(graphing, packed):
    def parts_of(x):
        floats = x + 1, (2 * x).t(), x.sum(), x[:0] + 1, x.half(), -x.half(), x.double()
        return packed([*floats, x > 0, x < 0, x.argmax(), torch.complex(x, x), "text", None])

    graphed, batches = fast.graphed(parts_of), torch.randn(SETTLED + 2, 3, 4, device=graphing)
    kept = [graphed(x) for x in batches]
    assert replays(graphed) > 1
    for got, x in zip(kept, batches, strict=True):
        (*tensors, text, nothing), layout = tree_flatten(got)
        wanted, wanted_layout = tree_flatten(parts_of(x))
        assert (text, nothing, layout) == ("text", None, wanted_layout)
        torch.testing.assert_close(tensors, wanted[:-2], rtol=0, atol=0, check_stride=True)


def test_an_argument_that_is_returned_is_the_callers_own(graphing):
    both = fast.graphed(lambda x: {"same": x, "more": x + 1})
    for n in range(12):
        found = both(x := torch.full((2,), n, device=graphing))
        assert (found["same"] is x, found["more"][0]) == (True, n + 1)
    assert replays(both) > 5


def test_a_plain_tensor_that_is_trained_may_be_an_argument(graphing):
    def update(weight, opt, x):
        (weight * x).square().sum().backward()
        opt.step()
        opt.zero_grad()

    weights = [torch.ones(3, device=graphing, requires_grad=True) for _ in range(2)]
    for weight, step in zip(weights, [update, graphed := fast.graphed(update)], strict=True):
        opt = torch.optim.Adam([weight], 0.05)
        for n in range(16):
            step(weight, opt, torch.full((3,), n + 1.0, device=graphing))
    torch.testing.assert_close(*weights)
    assert replays(graphed) > 5


@pytest.mark.parametrize("is_asked_outside", [True, False])
def test_new_points_get_their_gradients(graphing, is_asked_outside):
    @fast.graphed
    def slope(x):
        (first,) = torch.autograd.grad(x.requires_grad_().pow(3).sum(), x, create_graph=True)
        first.sum().backward()
        return first

    points = [torch.full((2,), float(n), device=graphing) for n in range(16)]
    slopes = [slope(x.requires_grad_(is_asked_outside))[0] for x in points]
    assert slopes == [3 * n * n for n in range(16)]
    assert [x.grad[0] for x in points] == [6 * n for n in range(16)]
    assert replays(slope) > 5


def test_a_name_that_is_worked_out_is_guarded_too(graphing):
    class Options:
        pass

    options, x = Options(), torch.ones(2, device=graphing)
    scaled = fast.graphed(lambda x, level: x * getattr(options, f"gain{level}"))
    for index in range(20):
        vars(options)[f"gain{1}"] = index // 10
        assert scaled(x, 1)[0] == index // 10
    assert replays(scaled)


def test_an_old_loss_does_not_keep_its_accumulators_in_use():
    weight = torch.ones(3, requires_grad=True)
    weight.grad = gradient = torch.ones(3)
    old, memory = weight * 2, weight.data_ptr()
    renew_accumulators([weight])
    assert (weight * 2).grad_fn.next_functions[0][0] is not old.grad_fn.next_functions[0][0]
    old.sum().backward()
    assert (weight.data_ptr(), weight.grad.tolist()) == (memory, [3, 3, 3])
    assert weight.grad is gradient


def unfit(device):
    """Functions that a graph would get wrong, each with a word of the reason."""
    log, state, numbers = [], {"on": False}, itertools.count()
    net = nn.Linear(2, 2).to(device)
    nn.init.ones_(net.weight), nn.init.ones_(net.bias)

    def flips(x):
        state["on"] = not state["on"]
        return x * state["on"]

    def waits_half_way(x):
        net.eval()
        size = x.sum().item()
        net.train()
        return x * size

    def moves_a_weight(x):
        net.bias.data = net.bias.data + 1
        return x + net.bias.detach()

    return {
        "moves a weight": (moves_a_weight, r"changes `net\.bias`"),
        "appends": (lambda x: log.append(1) or x * len(log), "changes `log`"),
        "flips": (flips, r"changes `state\['on'\]`"),
        "counts": (lambda x: x * next(numbers), "from `numbers`"),
        "prints": (lambda x: print("seen") or x + 1, r"test_graphed.py:\d+ calls `print`"),
        "reads the clock": (lambda x: x * (time.time() > 0), "calls `time`"),
        "draws in Python": (lambda x: x * (random.random() < 0.9), "random"),
        "draws in NumPy": (lambda x: x * (np.random.rand() < 0.9), "random"),
        "seeds": (lambda x: (torch.default_generator.manual_seed(1), x + 1)[1], "manual_seed"),
        "branches": (lambda x: x + 1 if x.sum() > 0 else x - 1, r"\.py:\d+ .* captured"),
        "waits half way": (waits_half_way, r"\.py:\d+ .* captured"),
        "reshapes its argument": (lambda x: x.unsqueeze_(0) + 1, "more of an argument"),
        "returns a view of its argument": (lambda x: x[:1], "not a tensor of its own"),
        "owes a backward pass": (net, "yet to come"),
    }, net


@pytest.mark.parametrize("name", unfit("cpu")[0])
def test_what_a_graph_would_get_wrong_runs_as_it_is(graphing, name, capsys):
    outcomes = []
    for wrap in (fast.graphed, lambda function: function):
        functions, net = unfit(graphing)
        function, reason = wrap(functions[name][0]), functions[name][1]
        random.seed(0), np.random.seed(0)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            given = [torch.full((2,), 3.0 - 6 * (n > 11), device=graphing) for n in range(16)]
            results = [(function(x).tolist(), x.tolist(), net.training) for x in given]
        outcomes.append((results, capsys.readouterr().out, [str(w.message) for w in caught]))
    (got, printed, said), (want, wanted, _) = outcomes
    assert (got, printed) == (want, wanted)
    assert [bool(re.search(reason, text)) for text in said] == [True], said


def test_a_number_that_never_stays_is_named(graphing):
    scaled, x = fast.graphed(lambda x, gain: x * gain), torch.ones(2, device=graphing)
    with pytest.warns(match="different at every call"):
        assert [float(scaled(x, n)[0]) for n in range(120)] == list(range(120))


@pytest.mark.parametrize("by_name", [False, True])
def test_a_varying_number_needs_no_new_graph(graphing, by_name):
    scaled = fast.graphed(lambda x, gain: (1 - gain) * x, varying=["gain"])
    x = torch.ones(2, device=graphing)
    for n in range(20):
        assert (scaled(x, gain=n / 4) if by_name else scaled(x, n / 4))[0] == 1 - n / 4
    assert replays(scaled) > 12
    with pytest.raises(TypeError, match="'gian', but the parameters are"):
        fast.graphed(lambda x, gain: x, varying=["gian"])


@pytest.mark.filterwarnings("error")
def test_a_varying_number_that_cannot_be_a_tensor_gets_a_graph_for_each_value(graphing):
    added = fast.graphed(lambda x, gain: x.add(x, alpha=1 * gain), varying=["gain"])
    x = torch.ones(2, device=graphing)
    assert [added(x, min(n, 1.0) * 1.0)[0] for n in range(20)] == [1] + [2] * 19
    assert replays(added) > 5


def test_a_copy_and_undo_give_the_plain_model(graphing):
    net = fast.graphed(nn.Linear(2, 2).to(graphing))
    assert "_compiled_call_impl" not in vars(copy.deepcopy(net))
    assert "_compiled_call_impl" not in vars(fast.undo(net))


@pytest.mark.slow
def test_a_compiled_loss_inside_is_guarded_as_well(graphing):
    twins = Twins(graphing)
    fast.compile(twins.sides[0].loss, backend="aot_eager" if graphing == "cpu" else "inductor")
    assert twins.run()
    twins.both(CHANGES["an attribute"])
    assert twins.run(SETTLED + 2)
    torch.compiler.reset()
