"""Press Stop at many moments of a real kernel's first run, and see that the next run works.

Each moment has a new kernel and an empty compile cache. Stop signals the whole process group.
"""

from __future__ import annotations

import argparse
import os
import queue
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from jupyter_client.manager import start_new_kernel

CELL = """%%compile_bench -o
import torch
model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU(), torch.nn.LayerNorm(64))
x, opt = torch.randn(32, 64), torch.optim.AdamW(model.parameters())
opt.zero_grad(); model(x).square().mean().backward(); opt.step()"""
VERDICT = """v = _.variants[0]
assert v.status == "ok" and v.accuracy.passed and v.kernels, (v.status, v.error)
assert "could not be had" not in str(_), str(_)
assert any(kernel.launch and kernel.launch.vector_bits for kernel in v.kernels), "not vectorised"
"""


def _error_of(reply: dict[str, Any]) -> str | None:
    content = reply["content"]
    return None if content["status"] == "ok" else f"{content['ename']}: {content['evalue'][:300]}"


def stopped_at(moment_s: float | None) -> tuple[float, float, str | None]:
    """The seconds until the first sign of life and until the run ends, and the next run's error."""
    with tempfile.TemporaryDirectory() as folder:
        caches = {"TORCHINDUCTOR_CACHE_DIR": folder, "TMPDIR": folder, "OMP_NUM_THREADS": "1"}
        manager, client = start_new_kernel(env={**os.environ, **caches})
        try:
            client.execute("%load_ext compile_magic", reply=True, timeout=60)
            start, request = time.monotonic(), client.execute(CELL, stop_on_error=False)
            while True:
                message = client.get_iopub_msg(timeout=60)
                if message["parent_header"].get("msg_id") == request:
                    if message["msg_type"] == "display_data":
                        break
            first_s = time.monotonic() - start
            try:
                client.get_shell_msg(timeout=max((moment_s or 600) - first_s, 0.001))
            except queue.Empty:
                manager.interrupt_kernel()
                start = time.monotonic()
                client.get_shell_msg(timeout=600)
            took_s = time.monotonic() - start
            replies = (client.execute(code, reply=True, timeout=600) for code in (CELL, VERDICT))
            return first_s, took_s, next(filter(None, map(_error_of, replies)), None)
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--moments", type=int, default=50)
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    with ThreadPoolExecutor(options.jobs) as pool:
        whole_s = min(took_s for _, took_s, _ in pool.map(stopped_at, [None] * options.jobs))
        # Closer together at the start, where the imports are.
        moments_s = [
            whole_s * ((n + 1) / (options.moments + 1)) ** 1.5 for n in range(options.moments)
        ]
        results = []
        for moment_s, result in zip(moments_s, pool.map(stopped_at, moments_s), strict=True):
            print(
                f"Stop at {moment_s:.1f} s: ended {result[1]:.1f} s later; {result[2] or 'ok'}",
                flush=True,
            )
            results.append(result)
    firsts_s, waits_s, errors = zip(*results, strict=True)
    print(
        f"A first run takes {whole_s:.0f} s, and shows progress within {max(firsts_s):.2f} s. "
        f"The next run works after {errors.count(None)} of {len(errors)} Stops, "
        f"which take up to {max(waits_s):.1f} s."
    )


if __name__ == "__main__":
    main()
