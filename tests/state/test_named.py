"""What the repeats change is put back, or the report names it, and only if it differs."""

import contextlib

import pytest

from tests.training.models import EAGER

SETUP = """
import array, collections, csv, io, itertools, queue, threading, time, numpy as np
model, x = nn.Linear(4, 4), torch.randn(3, 4)
"""

# The set-up, what the step does besides, and an expression that one plain run makes 1.
PUT_BACK = {
    "a tensor's hook": ("seen = []; model.weight.register_hook(seen.append)", "pass", "len(seen)"),
    "a hook that only autograd holds": (
        "seen = []; node = model.bias.expand(4).grad_fn.next_functions[0][0]\n"
        "node.register_prehook(lambda g: seen.append(1))",
        "pass",
        "len(seen)",
    ),
    "an object with a queue": (
        "class Loop: turn, todo = 0, None\nloop = Loop(); loop.todo = queue.Queue()",
        "loop.turn += 1; loop.todo.put(1)",
        "loop.turn * loop.todo.qsize()",
    ),
    "a write past the dispatcher": ("t = torch.zeros(2)", "t.numpy()[0] += 1", "t[0].item()"),
    "a NumPy view": ("a = np.zeros((2, 2)); v = a[::-1].T", "v[0, 0] += 1", "a.sum()"),
    "an array of objects": ("a = np.array([0, None])", "a[0] += 1", "a[0]"),
    "array.array": ("a = array.array('i')", "a.append(7)", "len(a)"),
    "a sparse matrix": ("s = torch.eye(1).to_sparse_csr() * 0.5", "s.mul_(2)", "s.values().item()"),
    "a variable that no code names": ("n = 0", "globals()['n'] += 1", "n"),
    "an unbounded cache": (
        "import functools; turn = [0]\n@functools.cache\ndef at(n): return n",
        "turn[0] += 1; at(turn[0])",
        "at.cache_info().currsize",
    ),
    "a weak dictionary": (
        "import weakref; calls = weakref.WeakKeyDictionary()",
        "calls[model] = calls.get(model, 0) + 1",
        "calls[model]",
    ),
    "a context variable": (
        "import contextvars; turn = contextvars.ContextVar('turn')",
        "turn.set(turn.get(0) + 1)",
        "turn.get()",
    ),
    "a thread's own storage": ("own = threading.local(); own.n = 0", "own.n += 1", "own.n"),
}
NAMED = {
    "log": ("log = io.StringIO()", "log.write('x')"),
    "held['rows']": ("held = {'rows': csv.writer(io.StringIO())}", "held['rows'].writerow([1])"),
    "pair[0]": ("pair = (itertools.count(), 0)", "next(pair[0])"),
    "at": (
        "import functools, random\n@functools.lru_cache(8)\ndef at(n): return n",
        "at(time.time_ns())",
    ),
    "shared": ("import multiprocessing; shared = multiprocessing.Value('i')", "shared.value += 1"),
    "digest": ("import hashlib; digest = hashlib.sha256()", "digest.update(b'x')"),
    "seeds": ("seeds = np.random.SeedSequence(0)", "seeds.spawn(1)"),
    "bar": ("import tqdm; bar = tqdm.tqdm(file=io.StringIO())", "bar.update()"),
}


def benched(shell, setup, also):
    shell.run(f"{SETUP}{setup}\ndef step():\n    model(x).sum().backward()\n    {also}")
    return shell.bench("step()", EAGER)


@pytest.mark.parametrize("name", PUT_BACK)
@pytest.mark.slow
def test_it_is_put_back_and_not_named(shell, name):
    setup, also, probe = PUT_BACK[name]
    ran = benched(shell, setup, also)
    assert shell.run(probe).value == 1
    assert "put back" not in ran.notes


@pytest.mark.parametrize("path", NAMED)
def test_what_cannot_be_put_back_is_named(shell, path):
    assert f"The repeats changed `{path}`" in benched(shell, *NAMED[path]).notes


@pytest.mark.parametrize("path", NAMED)
def test_it_is_not_named_if_it_is_only_looked_at(shell, path):
    assert "put back" not in benched(shell, NAMED[path][0], f"id({path})").notes


@pytest.mark.parametrize("cut", ["detach", "detach_"])
def test_a_history_that_the_repeats_cut_in_place_is_named(shell, cut):
    ran = benched(
        shell, "model.hidden = model(x)", f"model.hidden.{cut}(); model.hidden = model(x)"
    )
    is_lost = shell["model"].hidden.grad_fn is None
    assert ("The repeats changed `model.hidden`" in ran.notes) == is_lost == (cut == "detach_")


def test_hooks_on_all_modules(shell):
    shell.run(SETUP + "note = (lambda own: lambda *_: own.append(1))([])")
    with shell["nn"].modules.module.register_module_forward_hook(shell["note"]):
        shell.bench("model(x)", EAGER)
    assert shell["note"].__closure__[0].cell_contents == [1]


def test_a_large_target_network_that_is_synced_on_a_later_call(shell):
    setup = "target, turn = nn.Linear(3000, 3000), 0\nbefore = target.weight.sum().item()"
    also = "global turn; turn += 1; turn % 3 or target.weight.data.zero_()"
    assert "put back" not in benched(shell, setup, also).notes
    assert shell["target"].weight.sum().item() == shell["before"]


def test_an_unseen_write_to_a_large_weight_is_named(shell):
    ran = benched(shell, "big = nn.Linear(3000, 3000)", "big.weight.detach().numpy()[0] += 1")
    assert "The repeats overwrote `big.weight`" in ran.notes


def test_the_users_own_modules(shell, tmp_path, monkeypatch):
    (tmp_path / "wandb_helpers.py").write_text("turns = 0\nclass Log:\n    rows = ()\nlog = Log()")
    monkeypatch.syspath_prepend(tmp_path)
    benched(shell, "", "import wandb_helpers as own; own.turns += 1; own.log.rows += (1,)")
    own = shell.run("__import__('wandb_helpers')").value
    assert (own.turns, own.log.rows) == (1, (1,))


def test_an_error_names_what_differs_too(shell):
    shell.run(SETUP + "log = io.StringIO()\ndef stop(graph, inputs): raise KeyboardInterrupt")
    shell.run("def step(): model(x).sum().backward(); log.write('x')")
    assert "The repeats changed `log`" in shell.attempt("%compile_bench --backend stop step()").text


@pytest.mark.gpu
def test_what_the_users_triton_kernel_writes(shell):
    shell.run("""
        import triton, triton.language as tl
        @triton.jit
        def count(tally):
            tl.atomic_add(tally, 1)
        tally = torch.zeros(1, device="cuda")
        def f(x):
            count[(1,)](tally)
            return x.sin() * tally
    """)
    ran = shell.bench("f(torch.ones(8, device='cuda'))", "--repeat 3")
    assert (shell["tally"].item(), ran.variant.accuracy.passed) == (1, True)


@contextlib.contextmanager
def monitoring(shell, writes):
    """Another thread does ``writes`` 200 times a second, and counts that in a file."""
    shell.run(f"""{SETUP}
stats, rows, stop, made = {{"ticks": 0, "steps": 0}}, [], threading.Event(), io.StringIO()
def monitor():
    while not stop.wait(0.005):
        {writes}; made.write(".")
thread = threading.Thread(target=monitor); thread.start()""")
    try:
        yield
    finally:
        shell.run("stop.set(); thread.join()")


def test_what_only_another_thread_writes_is_left_alone(shell):
    with monitoring(shell, "stats['ticks'] += 1; rows.append(stats['steps'])"):
        shell.run("""
            def step():
                time.sleep(0.02)
                model(x * len(rows[:0] + [1])).sum().backward()
                stats["steps"] += 1
        """)
        ran = shell.bench("step()", EAGER)
    ticks = shell["made"].tell()
    assert (shell["stats"], len(shell["rows"])) == ({"ticks": ticks, "steps": 1}, ticks)
    assert ran.variant.accuracy.passed
    assert "put back" not in ran.notes


def test_what_both_write_is_named_and_none_of_the_threads_is_lost(shell):
    with monitoring(shell, "rows.append('tick')"):
        shell.run("def step(): model(x).sum().backward(); rows.append('step')")
        ran = shell.bench("step()", EAGER)
    assert shell["rows"].count("tick") == shell["made"].tell()
    assert "another thread both write to `rows`" in ran.notes


@pytest.mark.parametrize(
    ("write", "own", "kept"),
    [
        ("rows.append('rare')", "rows.append('step')", "'rare' in rows"),
        ("stats['steps'] += 10**6", "stats['steps'] += 1", "stats['steps'] > 10**6"),
        (
            "[stats.update({key: 7}) for key in ['new']]",
            "stats[len(stats)] = 1",
            "stats['new'] == 7",
        ),
    ],
)
@pytest.mark.slow
def test_a_thread_that_writes_once_in_a_run_loses_nothing(shell, write, own, kept):
    """It waits until the compiler is at work, long after we have looked at who writes what."""
    shell.run(f"""{SETUP}
stats, rows, go = {{"steps": 0}}, [], threading.Event()
def rarely():
    go.wait(); {write}
thread = threading.Thread(target=rarely); thread.start()
def waking(graph, inputs):
    go.set(); thread.join(); return graph
def step(): model(x).sum().backward(); {own}""")
    ran = shell.bench("step()", f"{EAGER} --backend waking")
    assert shell.run(kept).value
    assert "another thread both write" in ran.notes


def test_what_a_servers_handler_writes_is_left_alone(shell):
    """Its thread runs none of the user's code until a request comes."""
    shell.run(f"""{SETUP}
import socket, socketserver
config = {{"scale": 1}}
class Handler(socketserver.BaseRequestHandler):
    def handle(self): config["scale"] = 2
server = socketserver.TCPServer(("127.0.0.1", 0), Handler)
threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
def calling(graph, inputs):
    with socket.create_connection(server.server_address) as client: client.recv(1)
    return graph
def step(): (model(x) * config["scale"]).sum().backward()""")
    try:
        shell.bench("step()", f"{EAGER} --backend calling")
    finally:
        shell.run("server.shutdown(); server.server_close()")
    assert shell["config"] == {"scale": 2}
