"""Whose code a file is, wherever its package was installed."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from compile_magic.runtime.user_code import is_users


def test_a_package_installed_with_target_is_a_library_and_an_editable_one_is_not(
    tmp_path, monkeypatch
):
    for name, record in (("theirs", "theirs/__init__.py,,"), ("mine", "__editable__.mine.pth,,")):
        (tmp_path / f"{name}-1.0.dist-info").mkdir()
        (tmp_path / f"{name}-1.0.dist-info" / "RECORD").write_text(record)
    monkeypatch.syspath_prepend(tmp_path)
    assert not is_users(str(tmp_path / "theirs" / "layers" / "norm.py"))
    assert is_users(str(tmp_path / "mine" / "net.py"))
    assert is_users(str(tmp_path / "train.py"))


@pytest.mark.slow
def test_torch_in_a_source_tree(tmp_path):
    (tmp_path / "tree").mkdir()
    for name in ("torch", "functorch", "torchgen"):
        (tmp_path / "tree" / name).symlink_to(Path(torch.__file__).parents[1] / name)
    script = """if True:
        import torch, compile_magic
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
        opt, x = torch.optim.AdamW(model.parameters()), torch.randn(3, 4)
        def step():
            model(x).square().sum().backward()
            opt.step()
        report = compile_magic.bench(step, backend="aot_eager", repeat=2)
        print("tree" in torch.__file__, report.variants[0].accuracy.passed)
        print("put back" in str(report))
    """
    paths = os.pathsep.join([str(tmp_path / "tree"), os.environ.get("PYTHONPATH", "")])
    said = subprocess.check_output(
        [sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": paths}, text=True
    )
    assert said.split() == ["True", "True", "False"]
