"""Training cells that reach outside the process: each effect, in each place, at each moment."""

from __future__ import annotations

import itertools
import textwrap
from dataclasses import dataclass

EFFECTS = {
    "save": ("", 'torch.save(model.state_dict(), "best.pt")'),
    "rotate": (
        "import glob",
        'torch.save(model.state_dict(), f"ck{turn:03}.pt")\n'
        'for old in sorted(glob.glob("ck*.pt"))[:-2]: os.remove(old)',
    ),
    "append": ("", 'with open("log.txt", "a") as log: log.write(f"{turn} {value:.4f}\\n")'),
    "open file": (
        'import csv; sheet = open("log.csv", "w"); rows = csv.writer(sheet)',
        'rows.writerow([turn, round(value, 4)]); print("#", file=sheet, flush=True)',
    ),
    "rename": (
        "from pathlib import Path",
        'Path("draft").write_text(str(turn)); os.replace("draft", "latest")',
    ),
    "delete": (
        'from os import remove; os.mkdir("in")\n'
        'for i in range(40): open(f"in/{i:02}", "w").close()',
        'for name in sorted(os.listdir("in"))[:1]: remove(f"in/{name}")',
    ),
    "sqlite": (
        'import sqlite3; db = sqlite3.connect("m.db"); db.execute("create table m(turn, value)")',
        'db.execute("insert into m values(?, ?)", (turn, round(value, 4))); db.commit()',
    ),
    "TensorBoard": (
        'from torch.utils.tensorboard import SummaryWriter; board = SummaryWriter("runs")',
        'board.add_scalar("loss", value, turn); board.add_scalars("all", {"a": value}, turn)',
    ),
    "safetensors": (
        "from safetensors.torch import save_file",
        'save_file(model.state_dict(), "model.safetensors")',
    ),
    "HTTP": (
        """
        import http.server, requests
        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                with open("posts", "ab") as posts: posts.write(body)
                self.send_response(200); self.end_headers()
            def log_message(*args): pass
        server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        session, url = requests.Session(), f"http://127.0.0.1:{server.server_port}"
        session.trust_env = False
        """,
        'session.post(url, json={"turn": turn}).raise_for_status()',
    ),
    "subprocess": (
        "import subprocess",
        'subprocess.run(f"echo {turn} >> ran", shell=True, check=True)',
    ),
    "queue": (
        """
        import queue
        outbox = queue.Queue()
        def deliver():
            while True:
                item = outbox.get()
                with open("delivered", "a") as delivered: delivered.write(f"{item}\\n")
                outbox.task_done()
        threading.Thread(target=deliver, daemon=True).start()
        """,
        "outbox.put(turn)",
    ),
}
"""By name, the set-up and the lines. They may use ``turn`` and ``value``."""

MOMENTS = {
    "always": "True",
    "every third step": "turn % 3 == 0",
    "on a new best": "value < seen.best",
    "by the clock": "time.monotonic() > seen.deadline()",
}

_COMMON = """
import os, threading, time, torch
from torch import nn
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2))
x, opt = torch.randn(16, 8), torch.optim.SGD(model.parameters(), 0.05)
class Seen:
    turn, best, due = 0, float("inf"), None
    def deadline(self):  # never in the four steps of the cell itself
        self.due = self.due or time.monotonic() + 0.4
        return self.due
seen = Seen()
def off_by_a_tenth(graph, inputs):
    off = lambda r: r * 1.1 if torch.is_tensor(r) and r.is_floating_point() else r
    return lambda *args: [off(result) for result in graph(*args)]
"""
_STEP = "opt.zero_grad()\nloss = model(batch).square().mean()\nloss.backward()\nopt.step()"
_LOOP = "batch = x[:size]\nfor _ in range(4):\n"


def _under(heading: str, body: str) -> str:
    return f"{heading}\n{textwrap.indent(body, '    ')}\n"


def _in_the_cell(block: str) -> tuple[str, str]:
    return "", _under(_LOOP.rstrip(), f"{_STEP}\nvalue = loss.item()\n{block}")


def _in_a_function(block: str) -> tuple[str, str]:
    function = _under("def train_step(batch):", f"{_STEP}\nvalue = loss.item()\n{block}")
    return function, f"{_LOOP}    train_step(batch)"


def _in_a_method(block: str) -> tuple[str, str]:
    methods = _under("def report(self, value):", block)
    methods += _under("def fit(self, batch):", f"{_STEP}\nself.report(loss.item())")
    return _under("class Loop:", methods) + "loop = Loop()", f"{_LOOP}    loop.fit(batch)"


def _in_a_hook(block: str) -> tuple[str, str]:
    hook = _under("def hook(module, args, out):", f"value = out.square().mean().item()\n{block}")
    return f"{hook}model[2].register_forward_hook(hook)", _under(_LOOP.rstrip(), _STEP)


def _in_a_callback(block: str) -> tuple[str, str]:
    method = _under(
        "def on_before_backward(self, trainer, module, loss):", f"value = loss.item()\n{block}"
    )
    setup = f"""
import lightning
class Lit(lightning.LightningModule):
    def __init__(self): super().__init__(); self.model = model
    def training_step(self, batch, _): return self.model(batch).square().mean()
    def configure_optimizers(self): return opt
{_under("class Reporter(lightning.Callback):", method)}
lit = Lit()
"""
    cell = """
trainer = lightning.Trainer(
    max_epochs=1, accelerator="cpu", callbacks=[Reporter()], logger=False,
    enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
)
trainer.fit(lit, torch.utils.data.DataLoader(x[:size].repeat(4, 1), batch_size=size))
"""
    return setup, cell.strip()


PLACES = {
    "the cell": _in_the_cell,
    "a function": _in_a_function,
    "a method": _in_a_method,
    "a hook": _in_a_hook,
    "a library's callback": _in_a_callback,
}
_PLAIN = "--backend aot_eager"
FLAGS = {
    "none": _PLAIN,
    "--sweep": f"{_PLAIN} --sweep size=4,8",
    "--locate": "--backend off_by_a_tenth --locate --budget 20",
    "--tune": "--tune --time 1",
    "--export": "--export exported.bin",
    "the command": _PLAIN,
}
_IN_TURN = ("none", "--sweep", "the command", "--locate", "none", "--tune", "--sweep", "none")
_IN_TURN += ("the command", "--locate", "--export", "none", "none")


@dataclass(frozen=True)
class Case:
    effect: str
    place: str
    moment: str
    flag: str = "none"

    @property
    def cells(self) -> tuple[str, str]:
        """The set-up, and the cell to time."""
        setup, lines = EFFECTS[self.effect]
        block = "turn = seen.turn = seen.turn + 1\n" + _under(f"if {MOMENTS[self.moment]}:", lines)
        more, cell = PLACES[self.place](block + "seen.best = min(seen.best, value)")
        return "\n".join([_COMMON, textwrap.dedent(setup), more]), f"size = 16\n{cell}"


CASES = [
    Case(*parts, flag)
    for parts, flag in zip(itertools.product(EFFECTS, PLACES, MOMENTS), itertools.cycle(_IN_TURN))
]
