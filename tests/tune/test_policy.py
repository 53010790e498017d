"""The order of the search, and its table. Nothing here compiles."""

import functools
from dataclasses import replace

import pytest
import torch

from compile_magic.backends.config import UNCOMPILED, Config
from compile_magic.backends.rewrites import Decoding
from compile_magic.compiler.captured import Span
from compile_magic.compiler.observed import TracedOp
from compile_magic.measure.statistics import Comparison, compare, noise_of
from compile_magic.tune import moves
from compile_magic.tune.attempts import (
    Candidate,
    Edge,
    TrialRecord,
    TrialResult,
    TrialState,
    cut_short,
    edge_over,
    leaders,
    takes_over,
    with_no_compiler,
)
from compile_magic.tune.ladder import trials_of
from compile_magic.tune.moves.generation import (
    BLOCK_SIZES,
    GRAPHED_DECODE_LOOP,
    ONE_ROW,
    STATIC_CACHE,
)
from compile_magic.tune.moves.weights import CHANNELS_LAST_IN_TRAINING, INT8_WEIGHTS
from compile_magic.tune.policy import Situation, needed_s, next_candidate
from compile_magic.tune.shares import Shares, of_eager

FUSED, LOSS = (replace(move, is_customary=False) for move in (moves.OPTIMIZERS[0], moves.LOSS))
SWITCHES = moves.MOVES[:7]


def timed(candidate, speedup, *, wins=False, spent_s=10.0, **more):
    found = Comparison(speedup, (0.99 * speedup, 1.01 * speedup), "faster")
    return TrialRecord(
        candidate, TrialResult(TrialState.TIMED, "", found), spent_s, took_over=wins, **more
    )


def ended(candidate, ending):
    return TrialRecord(candidate, TrialResult(ending))


def in_turn(situation, attempts, ending, count=99):
    """The candidates that follow, if each comes to the same ending."""
    attempts, found = list(attempts), []
    while len(found) < count and (candidate := next_candidate(situation, attempts)):
        found.append(candidate)
        attempts.append(ended(candidate, ending))
    return found


def labels(candidates):
    return [candidate.config.label.removeprefix("inductor, ") for candidate in candidates]


def test_every_candidate_is_distinct_and_torch_accepts_it():
    found = [Config()]
    for config in found:  # it grows as we go
        found += [new for move in SWITCHES if (new := move.apply(config)) and new not in found]
    assert len({config.label for config in found}) == len(found)
    assert not any(c.wants_cuda_graphs and "cpp_wrapper" in c.options for c in found)
    assert not any(c.blocks and c.freezes for c in found)
    for config in found:
        torch.compile(torch.sin, **config.arguments())


@pytest.mark.parametrize(
    ("shares", "first"),
    [
        (Shares(overhead=0.8, matmul=0.1, convolution=0, fusible=0.1), "CUDA graphs"),
        (Shares(overhead=0.02, matmul=0.9, convolution=0, fusible=0.08), "freezing"),
        (Shares(overhead=0.02, matmul=0, convolution=0, fusible=0.98), "coordinate descent"),
    ],
)
def test_the_profile_decides_what_comes_first(shares, first):
    assert max(SWITCHES, key=lambda move: move.worth(shares)).name == first


def test_autotuning_many_shapes_comes_after_coordinate_descent():
    shares = Shares(overhead=0, matmul=0.5, convolution=0, fusible=0.4)
    for count, first in ((0, moves.MAX_AUTOTUNE), (5, moves.COORDINATE_DESCENT)):
        known = replace(shares, product_shapes=count)
        assert max(SWITCHES[4:6], key=lambda move: move.worth(known)) is first


@pytest.mark.parametrize(
    ("is_short", "loss", "fits", "first"),
    [
        (False, 0.2, False, "inductor"),
        (True, 0.2, True, "loss compiled"),
        (True, 0.0, False, "loss compiled"),
        (True, 0.0, True, "fused optimizer"),
    ],
)
def test_where_time_is_short_the_first_compile_makes_the_move_that_is_needed(
    is_short, loss, fits, first
):
    situation = Situation(
        moves=(LOSS, FUSED),
        shares=Shares(loss=loss),
        is_short_of_time=is_short,
        eager_fits=fits,
    )
    assert labels([next_candidate(situation, [])]) == [first]


def test_side_by_side_trials_build_on_those_that_are_sure_to_win():
    situation = Situation(moves=(moves.CUDA_GRAPHS, FUSED, LOSS), shares=Shares(overhead=0.8))
    assert labels(in_turn(situation, [], TrialState.RUNNING)) == [
        "inductor",
        "reduce-overhead",
        "reduce-overhead, fused optimizer",
        "reduce-overhead, loss compiled",
    ]


def test_moves_that_gained_apart_are_put_together_and_one_that_lost_is_not():
    situation = Situation(moves=(FUSED, LOSS, moves.CPP_WRAPPER))
    default, fused, loss, wrapper = in_turn(situation, [], TrialState.RUNNING)
    attempts = [
        timed(default, 2, wins=True),
        timed(loss, 3, wins=True),
        timed(fused, 2.5),
        timed(wrapper, 1.9),
    ]
    assert labels(in_turn(situation, attempts, TrialState.STOPPED)) == [
        "loss compiled, fused optimizer"
    ]


def test_a_move_gets_another_go_if_its_base_was_rejected():
    situation = Situation(moves=(moves.CUDA_GRAPHS, FUSED), shares=Shares(overhead=0.8))
    default, *others = in_turn(situation, [], TrialState.RUNNING)
    attempts = [timed(default, 2, wins=True), *(ended(c, TrialState.REJECTED) for c in others)]
    assert labels(in_turn(situation, attempts, TrialState.REJECTED)) == ["fused optimizer"]


def test_a_search_goes_on_from_the_best_of_an_earlier_one():
    situation = Situation(moves=(FUSED, LOSS))
    default, fused, _ = in_turn(situation, [], TrialState.RUNNING)
    earlier = [timed(default, 2, is_earlier=True), timed(fused, 3, is_earlier=True)]
    assert next_candidate(situation, earlier) is fused
    attempts = [earlier[0], timed(fused, 3, wins=True)]
    assert labels(in_turn(situation, attempts, TrialState.STOPPED)) == [
        "loss compiled, fused optimizer"
    ]


def test_a_generation_under_cuda_graphs_writes_its_products_before_any_plain_mode():
    shares = Shares(overhead=0.46, matmul=0.39, convolution=0, fusible=0.13, decodes=True)
    best = Candidate(Config(mode="reduce-overhead").rewritten(decoding=Decoding.STATIC_CACHE))
    situation = Situation(moves=(*SWITCHES, ONE_ROW), shares=shares)
    names = [c.name for c in in_turn(situation, [timed(best, 3, wins=True)], TrialState.SKIPPED)]
    assert names[0] == "one-row kernels"
    assert "inductor" in names
    assert "blocks only" not in names


GENERATING = Situation(
    moves=(moves.CUDA_GRAPHS, STATIC_CACHE, ONE_ROW, BLOCK_SIZES, moves.FREEZING),
    uncompiled_moves=(GRAPHED_DECODE_LOOP,),
    shares=Shares(overhead=0.9, matmul=0.07, convolution=0, fusible=0.03, decodes=True),
)


def test_a_decode_loop_is_tried_compiled_and_tuned_side_by_side():
    assert labels(in_turn(GENERATING, [], TrialState.RUNNING, 3)) == [
        "uncompiled, decode loop in CUDA graphs",
        "max_autotune_pointwise, decode loop in CUDA graphs, one-row kernels",
        "decode loop in CUDA graphs, one-row kernels",
    ]


def test_a_decode_loop_shares_its_blocks_and_is_compiled_whole_if_that_fails():
    situation = replace(GENERATING, moves=(STATIC_CACHE, moves.SHARED_BLOCKS), seats=1)
    attempts = [timed(next_candidate(situation, []), 5, wins=True)]
    assert labels(in_turn(situation, attempts, TrialState.REJECTED, 2)) == [
        "decode loop in CUDA graphs, blocks shared",
        "decode loop in CUDA graphs",
    ]


def test_within_an_error_a_decode_loop_starts_with_small_weights_beside_the_plain_compile():
    situation = replace(GENERATING, moves=(*GENERATING.moves, INT8_WEIGHTS))
    assert labels(in_turn(situation, [], TrialState.RUNNING, 4))[1:] == [
        "max_autotune_pointwise, decode loop in CUDA graphs, one-row kernels, int8 weights",
        "decode loop in CUDA graphs, one-row kernels",
        "max_autotune_pointwise, decode loop in CUDA graphs, one-row kernels",
    ]


@pytest.mark.parametrize("seats", [1, 3])
def test_a_busy_training_step_is_compiled_with_one_graph_too_if_a_seat_is_free(seats):
    graph, busy = (moves.WHOLE_GRAPH,), Shares(overhead=0.0)
    usual = moves.LOSS, moves.OPTIMIZERS[0]
    situation = Situation(moves=(*usual, *graph), uncompiled_moves=graph, shares=busy, seats=seats)
    first = labels(in_turn(situation, [], TrialState.RUNNING, 2))
    assert ("loss compiled, one CUDA graph" in first) == (seats > 1)
    assert "loss compiled, fused optimizer" in first


def test_a_step_that_compiling_leaves_launch_bound_gets_one_graph_unless_that_was_refused():
    graph, busy = (moves.WHOLE_GRAPH,), Shares(overhead=0.0)
    situation = Situation(moves=(moves.CUDA_GRAPHS, *graph), uncompiled_moves=graph, shares=busy)
    situation = replace(situation, seats=1)
    best = timed(Candidate(Config()), 8, wins=True, shares=Shares(overhead=0.12))
    assert next_candidate(situation, [best]).moves == graph
    refused = ended(Candidate(graph[0].apply(UNCOMPILED), None, graph), TrialState.REJECTED)
    assert next_candidate(situation, [refused, best]).config.mode == "reduce-overhead"


def test_freezing_takes_autocast_in_the_place_of_16_bit_weights():
    halved = moves.HALF_WEIGHTS[0]
    frozen = moves.FREEZING.apply(halved.apply(Config()))
    assert frozen == moves.FREEZING.apply(moves.PRECISIONS[0].apply(Config()))
    assert halved.apply(frozen) is None


def test_with_one_seat_the_quicker_compile_of_a_decode_loop_goes_first():
    situation = replace(GENERATING, seats=1)
    attempts = [timed(next_candidate(situation, []), 5, wins=True)]
    (label,) = labels([next_candidate(situation, attempts)])
    assert label == "decode loop in CUDA graphs, one-row kernels"


def test_a_generation_that_the_loop_does_not_serve_gets_a_static_cache():
    assert labels(in_turn(GENERATING, [], TrialState.REJECTED, 3))[1:] == [
        "reduce-overhead, static cache, one-row kernels",
        "reduce-overhead, static cache",
    ]


def test_one_compile_makes_every_customary_move_and_each_gets_another_go_if_that_fails():
    usual = moves.LOSS, moves.OPTIMIZERS[0], moves.NO_MASKS, moves.PADDED_VOCABULARY
    bf16, shares = moves.PRECISIONS[2], Shares(overhead=0.0, matmul=0.5, attention=0.1)
    situation = Situation(moves=(*usual, bf16), uncompiled_moves=(bf16,), shares=shares)
    attempts = [timed(next_candidate(situation, []), 3, wins=True)]
    default, first = in_turn(situation, attempts, TrialState.RUNNING, 2)
    assert set(first.moves) == {*usual, bf16}
    attempts += [ended(first, TrialState.REJECTED), timed(default, 1.2, wins=True)]
    again = in_turn(situation, attempts, TrialState.STOPPED)
    assert {candidate.moves for candidate in again} == {(move,) for move in (*usual, bf16)}


def test_a_static_cache_is_never_frozen():
    assert moves.FREEZING.apply(STATIC_CACHE.apply(Config())) is None
    assert STATIC_CACHE.apply(moves.FREEZING.apply(Config())) is None


def test_a_move_from_a_costly_winner_is_expected_to_pay_that_cost_again():
    default, costly, cheap = (
        Candidate(Config(), moves=own) for own in ((), (moves.MAX_AUTOTUNE,), (moves.LOSS,))
    )
    attempts = [timed(default, 2, wins=True, spent_s=10)]
    assert (needed_s(cheap, []), needed_s(cheap, attempts)) == (0, 6)
    assert needed_s(cheap, [*attempts, timed(costly, 3, wins=True, spent_s=50)]) == 50


def test_of_two_that_are_level_the_plainer_is_kept():
    one = timed(Candidate(Config()), 2).outcome
    assert takes_over(one, one, Edge(1.0, 0.01), is_preferred=True)
    assert not takes_over(one, one, Edge(1.01, 0.0), is_preferred=False)
    assert not takes_over(one, one, Edge(1.1, 0.15), is_preferred=False)
    assert takes_over(one, one, Edge(1.1, 0.01), is_preferred=False)
    assert takes_over(one, replace(one, fits=False), Edge(0.5, 0.01), is_preferred=False)


def sampled(config, eager_s, own_s):
    figures = {"median_s": sorted(own_s)[1], "median_noise": noise_of(own_s)}
    found = TrialResult(TrialState.TIMED, "", compare(eager_s, own_s), **figures)
    return TrialRecord(Candidate(config), found)


def beats(new, best, *, on_accelerator=True):
    edge = edge_over(new, best, on_accelerator=on_accelerator)
    return takes_over(new.outcome, best.outcome, edge, is_preferred=False)


def test_eagers_drift_does_not_choose_between_two_steps_that_do_not_share_it():
    loop = Config().rewritten(decoding=Decoding.GRAPHED_LOOP)
    slow = sampled(loop, [1400, 1250, 1500], [76, 76.5, 76])
    quick = sampled(loop, [800, 930, 850], [68, 68.5, 68])
    assert beats(quick, slow)
    assert not beats(slow, quick)
    assert not beats(quick, slow, on_accelerator=False)


def test_drift_that_a_step_shares_with_eager_does_not_make_it_the_best():
    then = sampled(Config(), [100, 110, 120], [50, 55.5, 60])
    now = sampled(Config(), [70, 77, 84], [37, 41, 44])
    assert not beats(now, then)


def test_a_graph_beats_launches_whose_time_is_unsteady_if_it_measures_faster():
    launched = sampled(Config(), [174] * 3, [20, 22, 28])
    graph = Config().rewritten(graph=True)
    assert beats(sampled(graph, [174] * 3, [19.5] * 3), launched)
    assert not beats(sampled(graph, [174] * 3, [22] * 3), launched)
    assert not beats(sampled(Config(), [174] * 3, [19.5] * 3), launched)


def test_only_a_stopped_trial_of_all_moves_at_once_is_worth_more_time():
    blocks = Candidate(Config(), moves=(ONE_ROW, BLOCK_SIZES), is_all_at_once=True)
    small = replace(blocks, config=INT8_WEIGHTS.apply(Config()))
    stopped = [ended(own, TrialState.STOPPED) for own in (Candidate(Config()), blocks, small)]
    assert cut_short([stopped[0], timed(blocks, 2)]) is None
    assert cut_short(stopped).candidate is small


def test_the_loss_is_what_lies_between_the_model_and_the_optimizer():
    places = [(0, 0), (1, 0), (0, 0), (0, 1), (1, 1), (0, 0)]
    ops = [TracedOp("add", None, None, *map(bool, place), Span(1.0)) for place in places]
    assert of_eager(ops, 10.0).loss == pytest.approx(0.2)


def climbed(*trials):
    """Each is its label, its base, its short speed-up, and its speed over the best before it."""
    return [
        timed(
            Candidate(Config(backend_name=label), base and Config(backend_name=base)),
            speedup,
            over_best=base and (base, over),
        )
        for label, base, speedup, over in trials
    ]


def test_short_timings_are_put_on_the_scale_of_the_winners_fresh_one():
    attempts = climbed(("a", None, 1.5, None), ("b", "a", 3.0, 2.0), ("c", "b", 2.7, 0.9))
    a, b, c = trials_of(attempts, {"b": 2.4}, "b", won=True)
    assert (a.speedup, b.speedup, c.speedup) == pytest.approx((1.2, 2.4, 2.16))
    assert (a.gain, b.gain, c.gain) == pytest.approx((1.2, 2.0, 0.9))
    assert [trial.is_rung for trial in (a, b, c)] == [True, True, False]
    assert b.outcome == "winner"


def test_a_trial_that_was_not_shown_to_be_faster_has_no_higher_figure():
    attempts = climbed(("a", None, 2.0, None), ("b", "a", 2.2, 1.01))
    _, b = trials_of(attempts, {"a": 1.9}, "a", won=True)
    assert (b.speedup, b.outcome) == (None, "slower")
    assert "level with the best" in b.reason


def test_a_winner_that_the_last_timing_ties_is_not_called_the_fastest():
    attempts = climbed(("a", None, 2.0, None), ("b", "a", 2.0, 1.0))
    a, b = trials_of(attempts, {"a": 2.01, "b": 2.0}, "b", won=True)
    assert (a.speedup, a.gain, a.is_rung) == (2.01, 2.01, True)
    assert "another is as fast" in b.reason


def test_a_best_trial_that_did_not_win_says_why_its_gain_does_not_count():
    (best,) = trials_of(climbed(("a", None, 1.1, None)), {"a": 1.08}, "a", won=False)
    assert (best.speedup, best.outcome) == (1.08, "slower")
    assert "not beyond the noise" in best.reason


ALONE = Situation(
    moves=(moves.CUDA_GRAPHS, FUSED, moves.LOSS),
    uncompiled_moves=(FUSED, moves.WHOLE_GRAPH, moves.CHANNELS_LAST_IN_TRAINING),
    shares=Shares(overhead=0.8, convolution=0.0),
)


def test_moves_with_no_compile_come_first_and_one_at_a_time():
    busier = replace(ALONE, shares=Shares(overhead=0.3, convolution=0.0))
    assert labels(in_turn(busier, [], TrialState.RUNNING)) == [
        "uncompiled, one CUDA graph",
        "inductor",
        "reduce-overhead",
    ]
    assert labels(in_turn(ALONE, [], TrialState.SLOW_UNCOMPILED, 3))[1:] == [
        "uncompiled, fused optimizer",
        "inductor",
    ]


def test_a_graph_that_gained_alone_gets_the_first_compile_and_one_that_failed_gets_none():
    graph = next_candidate(ALONE, [])
    assert labels([next_candidate(ALONE, [timed(graph, 9, wins=True)])]) == [
        "loss compiled, one CUDA graph"
    ]
    later = in_turn(ALONE, [ended(graph, TrialState.REJECTED)], TrialState.RUNNING)
    assert not any(candidate.config.rewrites.graph for candidate in later)


def test_a_model_too_large_to_compile_gets_its_blocks_compiled_inside_its_graph():
    situation = Situation(
        moves=(moves.CUDA_GRAPHS, moves.BLOCKS),
        uncompiled_moves=(moves.GRAPH_ALONE,),
        is_too_large=True,
    )
    attempts = [timed(next_candidate(situation, []), 4, wins=True)]
    assert labels([next_candidate(situation, attempts)]) == ["blocks only, CUDA graphs"]


def test_a_launch_bound_step_is_compiled_for_cuda_graphs_before_the_default_mode():
    graphs = {"moves": (moves.CUDA_GRAPHS,), "uncompiled_moves": (moves.GRAPH_ALONE,)}
    situation = Situation(**graphs, shares=Shares(overhead=0.8))
    found = labels(in_turn(situation, [], TrialState.RUNNING))
    assert found == ["uncompiled, CUDA graphs", "reduce-overhead", "inductor"]


def test_a_move_that_was_only_too_large_with_no_compile_is_tried_compiled():
    bf16 = (moves.PRECISIONS[2],)
    situation = Situation(moves=bf16, uncompiled_moves=bf16, eager_fits=False)
    over = TrialResult(TrialState.REJECTED, fits=False)
    attempts = [TrialRecord(next_candidate(situation, []), over)]
    assert "bf16" in labels(in_turn(situation, attempts, TrialState.STOPPED))


def test_16_bit_weights_that_gained_alone_take_the_place_of_autocast():
    autocast, half = moves.PRECISIONS[1], moves.HALF_WEIGHTS[1]
    situation = Situation(moves=(autocast,), uncompiled_moves=(half,))
    best = Candidate(autocast.apply(Config()), Config(), (autocast,))
    attempts = [timed(next_candidate(situation, []), 2, wins=True), timed(best, 1.5, wins=True)]
    assert labels([next_candidate(situation, attempts)]) == ["bf16 weights"]


@pytest.mark.parametrize(
    ("speedup", "wanted"), [(2.0, [False, True]), (1.8, [True, False]), (1.2, [True])]
)
def test_an_uncompiled_trial_is_a_finalist_while_it_may_win(speedup, wanted):
    plain = timed(Candidate(FUSED.apply(UNCOMPILED)), speedup, wins=True)
    found = leaders([timed(Candidate(Config()), 2, wins=True), plain])
    assert [attempt.config.is_compiled for attempt in found] == wanted


def test_an_uncompiled_trial_must_gain_to_count():
    level, faster = (timed(Candidate(UNCOMPILED), speedup) for speedup in (1.01, 1.3))
    assert with_no_compiler(level.outcome, None).ending is TrialState.SLOW_UNCOMPILED
    assert with_no_compiler(faster.outcome, None).ending is TrialState.TIMED
    assert with_no_compiler(faster.outcome, faster).ending is TrialState.SLOW_UNCOMPILED


def test_a_rung_does_not_name_a_move_that_a_later_one_took_out():
    made = CHANNELS_LAST_IN_TRAINING, LOSS, FUSED
    config = functools.reduce(lambda config, move: move.apply(config), made, Config())
    assert "channels-last" not in config.label
    assert Candidate(config, Config(), made).name == "loss compiled + fused optimizer"
