"""Bounds, as people type them."""

import pytest

from compile_magic.settings import Settings


@pytest.mark.parametrize("typed", ["1%", "1 %", "0.01", ".01", "1e-2", 0.01])
def test_an_error(typed):
    assert Settings.parse({"tune": True, "max_error": typed}).max_error == pytest.approx(0.01)


@pytest.mark.parametrize(
    ("typed", "size_bytes"),
    [("20GB", 20e9), ("20 gb", 20e9), ("1.5G", 1.5e9), ("2GiB", 2**31), ("80%", 800), (3e9, 3e9)],
)
def test_a_memory(typed, size_bytes):
    limit = Settings.parse({"tune": True, "max_memory": typed}).max_memory
    assert limit.in_bytes(1000) == size_bytes
