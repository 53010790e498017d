"""A process that stays: it answers in order, and its death or silence is an error."""

import pytest

from compile_magic.workers.resident import Lost, Resident

WORKER = """
import os, sys, time
print("an import that prints", end="", flush=True)
from compile_magic.workers.resident import Line
line = Line()
while (request := line.receive()) is not None:
    print("noise", flush=True)
    if request == "die":
        print("last words", file=sys.stderr, flush=True)
        os._exit(3)
    time.sleep(60 * (request == "hang"))
    line.send(len(request), next_within_s=60)
"""


@pytest.fixture
def resident(tmp_path, monkeypatch):
    (tmp_path / "lengths.py").write_text(WORKER)
    monkeypatch.syspath_prepend(tmp_path)
    started = Resident("lengths")
    yield started
    started.stop()


def test_it_answers_in_order_until_it_dies(resident):
    for request in (bytes(2**20), "ab", "die"):
        resident.send(request)
    assert [resident.receive(60), resident.receive(60)] == [2**20, 2]
    with pytest.raises(Lost) as caught:
        resident.receive(60)
    lost = caught.value
    assert (lost.how, lost.log, lost.timed_out) == ("status 3", "last words", False)


def test_a_silent_one_is_ended(resident):
    resident.send("hang")
    with pytest.raises(Lost) as caught:
        resident.receive(0.05)
    assert (caught.value.timed_out, resident.is_alive) == (True, False)
