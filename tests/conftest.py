"""The shell that tests type into, and the devices that they run on."""

import os

import pytest

from compile_magic.compiler import features

# Threads that wait for each other crawl when tests run side by side, or on a busy machine.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU, and torch finds none")


@pytest.fixture(autouse=True)
def no_feature_is_lost(request, monkeypatch):
    """A report goes on without a feature whose code fails, which must not hide a bug of ours."""
    lost, usual = [], features.Unavailable.__init__

    def noting(self, feature, error):
        is_torchs_limit = "no rule registered for HOP cond" in error  # in torch 2.8
        lost.extend([f"{feature}: {error}"] if feature and not is_torchs_limit else [])
        usual(self, feature, error)

    monkeypatch.setattr(features.Unavailable, "__init__", noting)
    yield
    assert not lost or request.node.get_closest_marker("loses_features")


@pytest.fixture
def shell():
    """A real IPython shell with the extension, ``torch`` and ``nn``."""
    from tests.shell import fresh_shell

    with fresh_shell() as fresh:
        yield fresh


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, shell):
    """Runs a test on each device. Cells see it as the variable ``device``."""
    shell["device"] = request.param
    return request.param


@pytest.fixture
def graphing(device, monkeypatch):
    """The device on which ``fast.graphed`` captures: a GPU, or a CPU that records its ops."""
    if device == "cpu":
        from tests.recorded_graphs import RecordedGraphs

        monkeypatch.setattr("compile_magic.fast.graphing.CudaGraphs", RecordedGraphs)
        # transformers asks this, and then does not wait for the device.
        monkeypatch.setattr("torch.cuda.is_current_stream_capturing", RecordedGraphs.is_capturing)
    return device


@pytest.fixture
def _fresh_accelerate():
    """Accelerate keeps its settings for the whole process."""
    from accelerate.state import AcceleratorState, GradientState

    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
