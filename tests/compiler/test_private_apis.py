"""A private torch API that moves fails a test here. For a user, it costs only its own feature."""

import ast
import re
from pathlib import Path

import pytest
import torch

import compile_magic
from compile_magic.compiler.features import optional

TRAINING = """
m = nn.Sequential(nn.Linear(8, 8), nn.Tanh()).to(device)
m(torch.ones(4, 8, device=device)).sum().backward()
"""


@pytest.mark.slow
def test_no_feature_is_lost_on_this_torch(shell, device):
    for ran in (shell.bench(TRAINING, "--repeat 2 --cold"), shell.run("%show_kernels --stage all")):
        assert "could not be had" not in ran.notes
        variant = ran.variant
    assert {bool(kernel.origins) for kernel in variant.kernels if kernel.source_id} == {True}
    assert {"Dynamo", "Backend", "Inductor"} <= {p.split(":")[0] for p in variant.compile_phases_s}


def test_the_native_guard_that_spares_a_graph_its_python_is_there():
    tensor, make = torch.ones(2, 3), torch._C._dynamo.guards.TensorGuards
    guards = make(tensor, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    assert (guards.check(tensor), guards.check(tensor.t())) == (True, False)


@pytest.mark.gpu
def test_a_stream_can_be_told_from_another_by_its_id():
    usual = torch._C._cuda_getCurrentStream(0)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert torch._C._cuda_getCurrentStream(0) != usual


@pytest.mark.parametrize(
    ("moved", "feature"),
    [
        (
            "torch._C._dynamo.eval_frame._debug_get_cache_entry_list",
            "Isolation from earlier compiles",
        ),
        ("torch._C._autograd._profiler_enabled", "Each kernel's time"),
        ("torch._C._autograd._get_sequence_nr", "Eager's time for each op"),
    ],
)
@pytest.mark.loses_features
def test_a_moved_api_costs_only_its_feature(shell, monkeypatch, moved, feature):
    shell.bench("torch.ones(3).sin()", "--backend eager --repeat 2")
    monkeypatch.delattr(moved)
    ran = shell.bench("torch.ones(3).sin()", "--backend eager --repeat 2")
    assert ran.variant.speedup is not None
    assert f"{feature} could not be had" in ran.notes


@pytest.mark.parametrize(
    ("name", "features"),
    [
        ("dynamo.switches._STANCE", ["The settings that turn torch.compile off"]),
        (
            "backward._ENTRY",
            ["The split of the training step", "a gradient's gradient"],
        ),
    ],
)
@pytest.mark.loses_features
def test_an_api_that_torch_itself_needs_may_be_renamed(shell, monkeypatch, name, features):
    """Deleting it would break torch, so we look for it under another name."""
    monkeypatch.setattr(f"compile_magic.compiler.{name}", "_renamed")
    shell["device"] = "cpu"
    ran = shell.bench(TRAINING, "--backend aot_eager --repeat 2")
    assert (ran.variant.status, ran.variant.speedup is None) == ("ok", False)
    for feature in features:
        assert f"{feature} could not be had" in ran.notes


def test_no_private_name_of_torch_is_used_outside_the_compiler_package_and_the_library():
    package = Path(compile_magic.__file__).parent
    found = [
        f"{file.relative_to(package)}:{node.lineno}"
        for file in package.rglob("*.py")
        if file.relative_to(package).parts[0] not in ("compiler", "fast")
        for node in ast.walk(ast.parse(file.read_text("utf-8")))
        if isinstance(node, ast.Attribute | ast.Import | ast.ImportFrom)
        if re.match(r"(from |import )?torch(\.\w+)*\._(?!_)", ast.unparse(node))
    ]
    assert found == []


def test_a_bug_of_ours_is_not_taken_for_a_moved_api():
    with pytest.raises(ZeroDivisionError), optional("A feature", []):
        divmod(1, 0)
