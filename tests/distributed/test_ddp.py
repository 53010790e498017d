"""``bench()`` in real processes, under the launchers that people use."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from compile_magic.report.files import from_dict
from tests.distributed.ranks import free_port

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
SCRIPT = str(Path(__file__).with_name("ranks.py"))
HANG_S = 400
ENVIRONMENT = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def launch(*command, cwd=None):
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, *map(str, command)],
        env={**ENVIRONMENT, "PYTHONPATH": paths},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=HANG_S,
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]
    return done.stdout


def torchrun(ranks, *command, cwd=None):
    address = "--master-addr", "127.0.0.1", "--master-port", free_port()
    return launch(
        "-m", "torch.distributed.run", "--nproc-per-node", ranks, *address, *command, cwd=cwd
    )


def result(folder, scenario, rank=0):
    found = json.loads((folder / f"{scenario}.{rank}.json").read_text())
    return found | ({"report": from_dict(found["report"])} if "report" in found else {})


def variant_of(folder, scenario, rank=0):
    found = result(folder, scenario, rank)
    assert "report" in found, found
    return found["report"].variants[0]


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    """One launch for many scenarios, which also shows that each leaves the group usable."""
    folder = tmp_path_factory.mktemp("ranks")
    scenarios = "plain compile_error wrong_rank slow_rank module_with_train static_graph"
    scenarios += " buckets fsdp fsdp_in_bfloat16 fsdp_wrong absent"
    torchrun(2, SCRIPT, folder, *scenarios.split())
    return folder


def test_all_ranks_get_one_result(launched):
    first, second = (variant_of(launched, "plain", rank) for rank in (0, 1))
    assert (first.status, first.accuracy.passed) == ("ok", True)
    assert (first.samples_s, first.speedup) == (second.samples_s, second.speedup)
    assert [timing.rank for timing in first.ranks] == [0, 1]
    assert "model.module" in first.snippet.splitlines()[-1]
    assert result(launched, "plain")["report"].environment.world_size == 2


@pytest.mark.parametrize("scenario", ["plain", "static_graph", "buckets"])
@pytest.mark.parametrize("rank", [0, 1])
def test_training_goes_on_as_if_nothing_had_happened(launched, scenario, rank):
    found = result(launched, scenario, rank)
    assert found["untouched"]
    assert found["trains_like_a_twin"]


def assert_sharded(folder, scenario, rank, passed=True):
    found, variant = result(folder, scenario, rank), variant_of(folder, scenario, rank)
    assert (found["inference"], variant.accuracy.passed) == (passed, passed), variant.accuracy
    assert found["trains_like_a_twin"]
    assert found["report"].step.compiled == [f"model.layers.{index}" for index in range(3)]
    assert "model.norm.weight.grad" in [output.name for output in variant.accuracy.outputs]
    assert "put back" not in str(found["report"])


@pytest.mark.parametrize("scenario", ["fsdp", "fsdp_in_bfloat16", "fsdp_wrong"])
@pytest.mark.parametrize("rank", [0, 1])
def test_fsdp(launched, scenario, rank):
    assert_sharded(launched, scenario, rank, scenario != "fsdp_wrong")


@pytest.mark.gpu
def test_fsdp_on_a_gpu(tmp_path):
    torchrun(1, SCRIPT, tmp_path, "nccl_fsdp")
    assert_sharded(tmp_path, "nccl_fsdp", 0)


def test_the_slowest_rank_is_the_headline(launched):
    variant = variant_of(launched, "slow_rank")
    slowest = map(max, *(timing.samples_s for timing in variant.ranks))
    assert variant.samples_s == pytest.approx(list(slowest), rel=1e-3)


def test_a_wrong_answer_on_one_rank_is_a_mismatch_on_all(launched):
    assert [variant_of(launched, "wrong_rank", rank).status for rank in (0, 1)] == ["mismatch"] * 2


def test_a_rank_that_fails_to_compile_is_named(launched):
    for rank in (0, 1):
        variant = variant_of(launched, "compile_error", rank)
        assert (variant.status, variant.speedup) == ("failed", None)
        assert "Rank 1" in variant.error
        assert "no kernel for this" in variant.error


def test_train_on_the_wrapper_itself(launched):
    variant = variant_of(launched, "module_with_train")
    assert (variant.status, variant.accuracy.passed) == ("ok", True), variant.graph_breaks


def test_buckets_split_the_graph_and_the_saved_file_opens(launched, shell):
    variant = variant_of(launched, "buckets")
    assert (variant.status, variant.accuracy.passed) == ("ok", True)
    assert variant.graphs > 1
    assert any("bucket_cap_mb" in note.text for note in variant.notes)
    for phase in ("forward", "backward"):
        products = [k for k in variant.kernels if k.category == "matmul" and k.phase == phase]
        assert sum(kernel.calls for kernel in products) == {"forward": 3, "backward": 5}[phase]
    shown = shell.run(f"%show_kernels {launched / 'buckets.json'}").variant
    assert [k.name for k in shown.kernels] == [k.name for k in variant.kernels]


def test_a_rank_that_never_calls_bench_is_named(launched):
    assert "RankError: Rank 1 has been silent for 1 s" in result(launched, "absent")["error"]


@pytest.fixture(scope="module")
def losses(tmp_path_factory):
    folder = tmp_path_factory.mktemp("losses")
    launch("-c", f"from tests.distributed.ranks import lose_ranks; lose_ranks({str(folder)!r})")
    return folder


@pytest.mark.parametrize(
    ("scenario", "lost", "words"),
    [
        ("runtime_error", 1, "a bad launch"),
        ("death", 1, "died"),
        ("freeze", 1, "Rank 1 has been silent for 4 s"),
        ("freeze", 0, "store is gone"),
    ],
)
def test_a_lost_rank_gives_the_other_an_error(losses, scenario, lost, words):
    error = result(losses, scenario, 1 - lost)["error"]
    assert error.startswith("RankError")
    assert words in error


def assert_accelerated(folder):
    assert result(folder, "accelerated")["wrapper"] == "DistributedDataParallel"
    variant = variant_of(folder, "accelerated")
    assert (variant.status, variant.accuracy.passed, len(variant.ranks)) == ("ok", True, 2)


def test_accelerate_launch(tmp_path):
    # --multi_gpu is its one way to start several processes without MPI; the script picks the CPU.
    flags = f"--multi_gpu --num_processes 2 --main_process_port {free_port()}"
    flags += " --main_process_ip 127.0.0.1"
    launch("-m", "accelerate.commands.launch", *flags.split(), SCRIPT, tmp_path, "accelerated")
    assert_accelerated(tmp_path)


def test_notebook_launcher_forks_from_a_shell_that_has_used_the_magic(tmp_path):
    cell = f"""
        from accelerate import notebook_launcher
        from tests.distributed.ranks import main
        %compile_bench -q --backend eager --repeat 2 torch.ones(3).sin() + 1
        notebook_launcher(main, ({str(tmp_path)!r}, "accelerated"), 2, use_port="{free_port()}")
    """
    launch("-c", f"from tests.shell import *\nwith fresh_shell() as shell: shell.run({cell!r})")
    assert_accelerated(tmp_path)


@pytest.mark.gpu
def test_nccl(tmp_path):
    torchrun(1, SCRIPT, tmp_path, "nccl")
    found, variant = result(tmp_path, "nccl"), variant_of(tmp_path, "nccl")
    assert (variant.status, variant.accuracy.passed) == ("ok", True), variant.error
    assert {kernel.phase for kernel in variant.kernels} == {"forward", "backward"}
    assert found["untouched"]
    assert found["trains_like_a_twin"]
