"""A Stop at any moment leaves a kernel in which the next run works."""

import os
import signal
import sys

import pytest

MODULE = (
    "import os, signal, time\nos.kill(os.getpid(), signal.SIGINT)\ntime.sleep(0.1)\nwhole = True"
)


@pytest.fixture(autouse=True)
def as_in_a_kernel():
    """A process that was started in the background ignores the signal."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("where", ["in the cell", "in the compiler"])
def test_a_stop_waits_for_a_librarys_import(shell, tmp_path, monkeypatch, where):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "slow_library.py").write_text(MODULE)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.delitem(sys.modules, "slow_library", raising=False)
    shell.run("import time\ndef importing(*_):\n    import slow_library; time.sleep(30)")
    first = "importing()" if where == "in the cell" else "pass"
    ran = shell.attempt(f"%%compile_bench --backend importing\n{first}\ntorch.ones(2).sin()")
    assert isinstance(ran.error, KeyboardInterrupt)
    assert sys.modules.pop("slow_library").whole
    assert "interrupts.py" not in ran.text


def test_the_cell_may_catch_a_stop_and_go_on(shell):
    shell["stop"] = lambda: os.kill(os.getpid(), signal.SIGINT)
    ran = shell.bench("""
        import time
        try: stop(); time.sleep(30)
        except KeyboardInterrupt: caught = True
        torch.ones(2).sin()
    """)
    assert (shell["caught"], ran.variant.status) == (True, "ok")


@pytest.mark.slow
def test_a_stop_in_a_real_kernels_first_second():
    from benchmarks import stop  # needs Jupyter, which the other tests here do without

    *_, error = stop.stopped_at(1.0)
    assert error is None


def test_a_library_that_a_stop_cut_short_is_linked_again(shell, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    (folder := tmp_path / "ab").mkdir()

    def linking(*_):
        (folder / "whole.so").touch(0o755)
        (folder / "half.so").touch(0o644)
        raise KeyboardInterrupt

    shell["linking"] = linking
    shell.run("import torch._inductor.async_compile")
    ran = shell.attempt("%compile_bench --backend linking torch.ones(2).sin()")
    assert isinstance(ran.error, KeyboardInterrupt)
    assert [path.name for path in folder.iterdir()] == ["whole.so"]
