"""The tuner's code for ``generate`` gives the same tokens, on prompts that it did not see."""

from dataclasses import replace

import pytest

from compile_magic.backends.config import UNCOMPILED, Config
from compile_magic.backends.rewrites import Decoding
from compile_magic.fast.installing import Stage
from compile_magic.fast.next_token import Chooser
from compile_magic.tune import moves, shares
from compile_magic.tune import search as searching
from compile_magic.tune.moves.generation import GRAPHED_DECODE_LOOP, ONE_ROW
from compile_magic.tune.moves.move import Tried

pytest.importorskip("transformers")
pytestmark = pytest.mark.slow
QUICK = Config(backend="aot_eager", backend_name="aot_eager")
CELL = "out = model.generate(**prompt, max_new_tokens=6, min_new_tokens=6{})"


def set_up(shell, name):
    shell.run(f"""
        from tests.fast.test_decoding import Pair
        pair = Pair({name!r}, device)
        model, prompt = pair.plain, pair.prompt()
    """)


def pasted_gives_the_same(shell, variant, cell):
    shell.run(f"prompt = pair.prompt(19)\n{cell}\nwant = out")
    for _ in range(2):  # as when its cell is run again
        shell.run(f"{variant.snippet}\n{cell}")
        assert shell["out"].equal(shell["want"])
    assert shell["model"].generation_config.cache_implementation is None


@pytest.mark.parametrize("name", ["llama", "t5", "whisper"])
def test_a_decode_loop_is_compiled_checked_and_replayed(shell, graphing, search, name):
    set_up(shell, name)
    start = moves.SHARED_BLOCKS.apply(QUICK.rewritten(decoding=Decoding.GRAPHED_LOOP))
    report, trials = search(cell := CELL.format(""), start=start)
    variant = report.variants[0]
    assert variant.status == "ok", variant.error
    assert variant.accuracy.passed
    assert 0 <= variant.accuracy.max_abs_error < 1e-3  # the cache is put back for each comparison
    assert all(trial.outcome != "rejected" for trial in trials.values()), trials
    assert "fast.decode_loop(model)" in variant.snippet
    assert "shared_blocks=True" in variant.snippet
    assert ("encoder" in variant.snippet) == (name == "whisper")
    pasted_gives_the_same(shell, variant, cell)
    if name == "whisper":  # the line that undoes the model must leave its encoder's speed-ups on
        shell.run(f"for _ in range(6):\n    {cell}")
        made = shell["model"].model.encoder._compiled_call_impl.made
        assert Stage.COMPILE in made
        assert made[Stage.GRAPH].replays
        assert shell["out"].equal(shell["want"])


def test_one_row_kernels_are_written_for_one_text_and_not_tried_for_several(shell, device, search):
    set_up(shell, "llama")
    anywhere = replace(ONE_ROW, obstacles=ONE_ROW.obstacles[1:])
    _, trials = search(cell := CELL.format(""), more=[anywhere])
    assert trials["one-row kernels"].reason == "It is for one text at a time."
    shell.run("prompt = {name: own[:1] for name, own in prompt.items()}")
    start = Config().rewritten(decoding=Decoding.LOOP, one_row=True)
    report, _ = search(cell, "--profile", start=start)
    variant = report.variants[0]
    assert variant.accuracy.passed
    assert "fast.compile(model, one_row=True)" in variant.snippet
    assert variant.kernels
    products = [kernel.ops for kernel in variant.kernels if kernel.name.endswith(".mm")]
    assert products in ([], [["bmm"]])  # the rotary angles are a column times a number
    attending = [k for k in variant.kernels if any("attention" in op for op in k.ops)]
    assert "reduction" in {kernel.category for kernel in attending}
    assert not shares.of_variant(
        variant, shares.Shares(eager_fuses_attention=True), 1
    ).lost_attention


@pytest.mark.parametrize("decoding", [Decoding.LOOP, Decoding.STATIC_CACHE])
def test_the_error_of_16_bits_is_measured_on_the_logits(shell, device, search, decoding):
    set_up(shell, "gpt2")
    start = moves.PRECISIONS[1].apply(QUICK).rewritten(decoding=decoding)
    report, trials = search(CELL.format(""), "--max-error 20%", start=start)
    assert 1e-3 < next(iter(trials.values())).error < 0.2
    assert report.variants[0].accuracy.passed


def test_a_beam_search_gets_a_static_cache_in_place_of_the_loop(shell, device, search, monkeypatch):
    set_up(shell, "llama")
    monkeypatch.setattr(searching, "takes_over", lambda *_, **__: False)
    cell = CELL.format(", num_beams=2")
    report, trials = search(cell, only=["decode", "static"], tried=Tried.BOTH)
    loop = next(trial for label, trial in trials.items() if "decode loop" in label)
    assert loop.outcome == "rejected"
    assert "beam search" in loop.reason
    assert trials["static cache"].outcome != "rejected"
    pasted_gives_the_same(shell, report.variants[0], cell)


def test_a_replay_that_gives_other_tokens_is_rejected(shell, graphing, search, monkeypatch):
    def choose(self):
        usual(self)
        self._state.text[:, self.length - 1] -= int(self._choose.is_replayed)

    usual = Chooser.choose
    monkeypatch.setattr(Chooser, "choose", choose)
    set_up(shell, "llama")
    anywhere = replace(GRAPHED_DECODE_LOOP, is_listed=lambda prepared, settings: True)
    _, trials = search(CELL.format(""), more=[anywhere], tried=Tried.BOTH)
    trial = trials[anywhere.apply(UNCOMPILED).label]
    assert trial.outcome == "rejected"
    assert "In a replay its result differs" in trial.reason
