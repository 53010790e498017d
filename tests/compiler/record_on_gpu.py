"""Record what Inductor and the profiler give on a GPU, for tests that run without one.

python -m tests.compiler.record_on_gpu [FOLDER]
"""

import json
import re
import sys
from pathlib import Path

import torch
from torch import nn

from compile_magic.compiler import capture, profiler
from compile_magic.compiler.captured import Capture
from compile_magic.compiler.inductor.probe import Probe
from tests.compiler.recordings import RECORDED

EVENT_FIELDS = (
    "name",
    "start_ns",
    "end_ns",
    "duration_ns",
    "correlation_id",
    "linked_correlation_id",
    "is_user_annotation",
)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(64, 64), nn.LayerNorm(64)

    def forward(self, x):
        return self.norm(self.linear(x).relu()) + x


def without_paths(code):
    return re.sub(r"/[\w/.-]*torchinductor_[\w/.-]*/", "", code)


def events_of(work):
    kinds = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=kinds) as profile:
        work()
        torch.cuda.synchronize()
    events = profile.profiler.kineto_results.events()
    start_ns = min(event.start_ns() for event in events)
    rows = [{name: getattr(event, name)() for name in EVENT_FIELDS} for event in events]
    for row, event in zip(rows, events, strict=True):
        row.update(start_ns=row["start_ns"] - start_ns, end_ns=row["end_ns"] - start_ns)
        row["device_type"] = event.device_type().name
    return "[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n"


def recorded(name, step, **how):
    """The texts of one compile, by file name."""
    torch.compiler.reset()
    made, compiled = Capture(scopes={}), torch.compile(Block().cuda(), **how)
    x = torch.randn(32, 64, device="cuda")
    with capture.into(made):
        for _ in range(4):
            step(compiled, x)
    texts = {
        f"{name}{'-backward' * wrapper.is_backward}.txt": without_paths(wrapper.code)
        for wrapper in made.graphs[0].wrappers
    }
    if name == "training":
        with Probe(made).marking(profiler.Marks(on_device=True)):
            texts[f"{name}-events.json"] = events_of(lambda: step(compiled, x))
    elif name == "cuda-graphs":
        texts[f"{name}-events.json"] = events_of(lambda: step(compiled, x))
    return texts


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if sys.argv[1:] else RECORDED
    folder.mkdir(exist_ok=True)
    infer = torch.no_grad()(lambda model, x: model(x))
    templates = {"max_autotune": True, "max_autotune_gemm_backends": "TRITON"}
    for texts in (
        recorded("training", lambda model, x: model(x).sum().backward()),
        recorded("cuda-graphs", infer, mode="reduce-overhead"),
        recorded("template", infer, options=templates),
        recorded("cpp-wrapper", infer, options={"cpp_wrapper": True}),
    ):
        for file, text in texts.items():
            (folder / file).write_text(text)
