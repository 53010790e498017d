import contextlib
import mmap
import os
import platform
import subprocess
import sys

import pytest

from compile_magic.explain.notes import of_page_faults
from compile_magic.measure import paging, timing

on_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
SIZE = 2**22


class Touching:
    """A step that writes to some fresh memory."""

    compiles = 0

    def __init__(self, size):
        self.size = size

    @contextlib.contextmanager
    def active(self):
        yield self.run

    def run(self):
        with mmap.mmap(-1, self.size) as memory:
            memory.madvise(mmap.MADV_NOHUGEPAGE)
            memory[:: mmap.PAGESIZE] = bytes(self.size // mmap.PAGESIZE)


@on_glibc
def test_faults_are_counted_for_each_timed_call_and_not_for_priming():
    runners = [Touching(SIZE), Touching(2 * SIZE)]
    small, large = timing.interleave(runners, [1e-3, 1e-3], timing.Clock(), repeat=3)
    assert small.calls == 2
    assert min(small.faulted_bytes) == pytest.approx(SIZE, rel=0.1)
    assert min(large.faulted_bytes) == pytest.approx(2 * SIZE, rel=0.1)


def test_the_note_names_only_a_side_that_they_weigh_on():
    short, long = (timing.Samples(1, [call_s], [72e6]) for call_s in (0.04, 4.0))
    (note,) = of_page_faults(short, long)
    assert "(72.0 MB eager)" in note.text
    assert paging.KEEP_MEMORY in note.text
    assert not list(of_page_faults(long, None))


@on_glibc
def test_the_advice_ends_them():
    code = """
from compile_magic.measure.paging import faulted_bytes
for _ in range(3):
    before = faulted_bytes()
    bytearray(2**26)
print(faulted_bytes() - before)
"""
    advice = dict(setting.split("=") for setting in paging.KEEP_MEMORY.split())
    usual, advised = (
        int(subprocess.check_output([sys.executable, "-c", code], env=os.environ | extra))
        for extra in ({}, advice)
    )
    assert advised < usual / 10
