"""Native code that we do not know: left out once it is seen to write, and named if that is late."""

import os
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(
    not os.path.exists("/proc/thread-self/io"), reason="needs Linux's count of a thread's writes"
)
LIBC = """
import ctypes
libc = ctypes.CDLL(None); libc.fopen.restype = ctypes.c_void_p
def note():
    f = ctypes.c_void_p(libc.fopen(b"a", b"a")); libc.fputs(b"x", f); libc.fclose(f)
"""


def test_what_wrote_in_the_own_run_is_left_out(train, shell):
    assert "native code that writes" in train(LIBC, "note()").notes
    shell.run("step()")
    assert Path("a").read_text() == "xx"


def test_what_writes_only_in_a_repeat_is_named_and_does_so_once(train):
    ran = train(LIBC, "turn > 1 and note()")
    assert "A repeat ran native code that writes (In [" in ran.notes
    assert Path("a").read_text() == "x"


def test_native_code_that_only_computes_is_timed(train):
    ran = train(LIBC, "libc.usleep(20_000)")
    assert ran.report.eager.median_s > 0.02
    assert "native" not in ran.notes


def test_a_write_whose_call_cannot_be_told_narrows_the_step(train):
    lines = "libc['write'](descriptor, b'x', 1)"
    train(LIBC + "descriptor = os.open('a', os.O_WRONLY | os.O_CREAT)", lines, is_whole=False)
    assert Path("a").read_text() == "x"
