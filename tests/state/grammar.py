"""Random steps, from a grammar of containers, hooks, aliases and writes."""

import textwrap
from dataclasses import dataclass

PRELUDE = """
import array, collections, dataclasses, functools, io, itertools, queue, sys, types
optimizers = sys.modules["torch.optim.optimizer"]
class Box:
    def __init__(self, item): self.item = item
class Slotted:
    __slots__ = ("item",)
    def __init__(self, item): self.item = item
class Threaded(Box):
    def __init__(self, item): self.item, self.todo = item, queue.Queue()
Pair = collections.namedtuple("Pair", "item other")
class Net(nn.Linear):
    extras = ()
    def forward(self, x):
        for extra in self.extras:
            extra()
        return super().forward(x)
def every(turns, write):
    turn = 0
    def sometimes(*_):
        nonlocal turn
        turn += 1
        if turn % turns == 0:
            write()
    return sometimes
model, x, handles, chores = Net(4, 4), torch.randn(3, 4), [], []
opt = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
def step():
    opt.zero_grad()
    model(x).square().sum().backward()
    opt.step()
    for chore in chores:
        chore()
"""

# How it is made, what shows its contents, and the ways to write it. @ stands for the value.
LEAVES = [
    ("[0]", "list(@)", ["@.append(len(@))", "@[0] += 1", "@[:] = @[1:] + [@[-1] + 1]"]),
    ("{'n': 0}", "list(@.items())", ["@['n'] += 1", "@[len(@)] = 1", "@['n'] = @.pop('n') + 1"]),
    ("set()", "sorted(@)", ["@.add(len(@))"]),
    ("collections.deque([0], 2)", "list(@)", ["@.append(@[-1] + 1)"]),
    ("collections.Counter()", "dict(@)", ["@.update('aab')"]),
    ("collections.OrderedDict(a=1, b=2, c=3)", "list(@)", ["@.move_to_end(next(iter(@)))"]),
    ("bytearray()", "bytes(@)", ["@.extend(b'x')"]),
    ("array.array('d', [0])", "list(@)", ["@.append(1)", "@[0] += 1"]),
    ("queue.Queue()", "list(@.queue)", ["@.put(1)"]),
    ("queue.SimpleQueue()", "@.qsize()", ["@.put(1)"]),
    ("Box(0)", "dict(vars(@))", ["@.item += 1", "setattr(@, 'n' * len(vars(@)), 1)"]),
    ("Slotted(0)", "@.item", ["@.item += 1"]),
    ("type('Own', (), {'n': 0})", "@.n", ["@.n += 1"]),
    ("torch.zeros(4)", "@.tolist()", ["@.add_(1)", "@[::2] += 1", "@.numpy()[1] += 1"]),
    ("torch.zeros(4)", "@.tolist()", ["@.data = @.data + 1", "@.view(2, 2).T[0].sub_(1)"]),
    ("nn.Parameter(torch.ones(2))", "@.tolist()", ["@.data.mul_(2)", "@.detach().numpy()[0] += 1"]),
    ("nn.BatchNorm1d(4)", "@.running_mean.tolist()", ["@(torch.arange(8.0).view(2, 4))"]),
    ("torch.eye(2).to_sparse_csr()", "@.values().tolist()", ["@.mul_(2)"]),
    ("numpy.zeros((2, 2))", "@.tolist()", ["@[0, 1] += 1", "torch.from_numpy(@).add_(1)"]),
    ("numpy.zeros((4, 2))[::-2].T", "@.tolist()", ["@[0] += 1"]),
    ("numpy.ma.zeros(2)", "@.tolist()", ["@[0] += 1"]),
    ("random.Random(1)", "@.getstate()", ["@.random()"]),
    ("numpy.random.default_rng(1)", "repr(@.bit_generator.state)", ["@.random()"]),
    ("torch.Generator()", "@.get_state().tolist()", ["torch.rand(1, generator=@)"]),
    ("io.StringIO()", "@.getvalue()", ["@.write('x')"]),
    ("itertools.count()", "next(@)", ["next(@)"]),
    ("iter(range(10**6))", "next(@)", ["next(@)"]),
    ("(n for n in itertools.count())", "next(@)", ["next(@)"]),
    ("map(str, itertools.count())", "next(@)", ["next(@)"]),
]
# How a value is wrapped, and how it is reached again.
HOLDERS = [
    ("[@]", "@[0]"),
    ("(@, 1)", "@[0]"),
    ("{'k': @}", "@['k']"),
    ("collections.deque([@])", "@[0]"),
    ("collections.defaultdict(list, k=@)", "@['k']"),
    ("collections.ChainMap({'k': @})", "@['k']"),
    ("types.MappingProxyType({'k': @})", "@['k']"),
    ("types.SimpleNamespace(item=@)", "@.item"),
    ("Box(@)", "@.item"),
    ("Slotted(@)", "@.item"),
    ("Threaded(@)", "@.item"),
    ("Pair(@, 1)", "@.item"),
    ("(lambda own: lambda: own)(@)", "@()"),
    ("(lambda own=@: own)", "@()"),
    ("functools.partial(lambda own: own, @)", "@()"),
    ("{'k': @}.get", "@('k')"),
    ("type('Own', (), {'item': @})", "@.item"),
    ("dataclasses.make_dataclass('Own', ['item'], frozen=True)(@)", "@.item"),
]
ALIASES = ["#", "#", "#_too", "globals()[str('#')]", "eval('#')"]
HOOKS = [
    "chores.append(@)",
    "model.extras += (torch.compiler.disable(@),)",
    "model.register_forward_hook(torch.compiler.disable(@))",
    "model.register_forward_pre_hook(torch.compiler.disable(@))",
    "model.weight.register_hook(@)",
    "model.bias.register_post_accumulate_grad_hook(@)",
    "opt.register_step_post_hook(@)",
    "handles.append(optimizers.register_optimizer_step_pre_hook(@))",
]
CELLS = ["step()", "for _ in range(2):\n    step()"]


@dataclass(frozen=True)
class Example:
    setup: str
    cell: str
    probes: dict[str, str]
    """For each variable, the expression that shows what the step writes in it."""


def example(random):
    lines, probes = [PRELUDE], {}
    for name in "ab"[: random.randint(1, 2)]:
        made, shown, writes = random.choice(LEAVES)
        path = "@"
        for wrap, reach in random.choices(HOLDERS, k=random.randint(0, 3)):
            made, path = wrap.replace("@", made), path.replace("@", reach)
        alias = random.choice(ALIASES).replace("#", name)
        write = random.choice(writes).replace("@", path.replace("@", alias))
        hook = random.choice(HOOKS)
        lines += [f"{name} = {name}_too = {made}", f"def write_{name}():"]
        lines.append(textwrap.indent(write, "    "))
        lines.append(hook.replace("@", f"every({random.choice([1, 1, 2, 3])}, write_{name})") + ";")
        probes[name] = shown.replace("@", path.replace("@", name))
    return Example("\n".join(lines), random.choice(CELLS), probes)
