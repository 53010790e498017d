"""Each finding, from measurements that are built by hand: nothing here compiles."""

import pickle
from dataclasses import replace

import pytest

from compile_magic.compiler.captured import Break, Capture, Disabled, Recompiled, Switch
from compile_magic.compiler.observed import DeviceKernel
from compile_magic.explain.benchmark import explain
from compile_magic.measure.checked import Agreement, Check, Deviation, Judgement, Kind, Terms, Value
from compile_magic.measure.measurements import Abilities, Failure, Stop
from compile_magic.measure.timing import Samples
from compile_magic.report.model import TrainingSplit, Tuning
from tests.compiler.recordings import trace
from tests.explain.measured import NORM, measurements, op, profiled, report_of

COPY = DeviceKernel("Memcpy DtoD (Device -> Device)", 0.5, None, False)
FLOAT32 = {"float_dtypes": frozenset({"float32"}), "matmul_precision": "highest"}
WRONG = Value(name="output", kind=Kind.OUTPUT, result=Judgement.DIFFERS, details=(3, 8))
BRANCH = Break("Data-dependent branching", ("net.py", 3))
CASES = {
    "a wrong answer": (
        measurements(status="mismatch", check=Check(values=[WRONG])),
        ["output: 3 of 8 values differ.", "--locate"],
    ),
    "a graph break": (
        measurements(status="partial", capture=Capture(breaks=[BRANCH])),
        ["net.py, line 3 leaves a part eager", "torch.where"],
    ),
    "a recompile": (
        measurements(capture=Capture(recompiles=[Recompiled("0/0: size mismatch at index 0")])),
        ["1 recompile", "`size mismatch at index 0`", "--dynamic"],
    ),
    "CUDA graphs on a CPU": (
        measurements(device="cpu", wants_cuda_graphs=True),
        ["were not used", "they need a GPU"],
    ),
    "copied inputs": (
        measurements(
            1.25, wants_cuda_graphs=True, **profiled(0.3, 0.3, name="cuda-graphs", others=[COPY])
        ),
        ["copy 537 MB of inputs", "40% of the step"],
    ),
    "a slower line": (
        measurements(1.25, ops=[op("add", 0.3, NORM)], **profiled(0.1, 1.1)),
        ["net.py, line 8", "300 ms eager, about 1.10 s compiled", "triton_per_fused"],
    ),
    "unfused attention": (
        measurements(1.25, ops=[op("flash_attention", 0.3)], **profiled(1.1, 0.1)),
        ["Attention lost its fused kernel", "`flash_attention` in 300 ms"],
    ),
    "a tiny step": (
        measurements(1.25, device="cpu", **profiled(0.1, 0.1)),
        ["too small to gain", "200 ms"],
    ),
    "an idle GPU with a graph break": (
        measurements(
            status="partial", **profiled(0.1, 0.1) | {"capture": Capture(breaks=[BRANCH])}
        ),
        ["works for only 20%", "larger batch"],
    ),
    "a crash after a graph break": (
        measurements(
            status="failed",
            capture=Capture(breaks=[BRANCH]),
            failure=Failure(Stop.ERROR, "It crashed.", ""),
        ),
        ["The compile failed", "--locate"],
    ),
    "an idle GPU": (
        measurements(**profiled(0.1, 0.1, times=45)),
        ["works for only 20%", "90 kernels", "--mode reduce-overhead"],
    ),
    "the optimizer": (
        measurements(training=TrainingSplit(forward_s=0.2, backward_s=0.3, optimizer_s=0.5)),
        ["takes 50% of the step", "fused=True"],
    ),
    "TF32": (measurements(step=FLOAT32, **profiled(0.6, 0.3)), ["TF32 is off", "60%"]),
    "library calls": (measurements(0.95, ops=[op("mm", 0.9)]), ["90% of eager's", "1.11× at best"]),
    "a gain in the kernels": (
        measurements(0.5, ops=[op("add", 0.1, NORM)] * 9, **profiled(0.02, 0.4)),
        ["900 ms in 9 launches became 420 ms in 2"],
    ),
    "a gain outside them": (
        measurements(0.5, ops=[op("add", 0.45, NORM)], **profiled(0.02, 0.4)),
        ["outside kernels", "550 ms became 80.0 ms"],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_first_finding(case):
    measured, words = CASES[case]
    first = explain(pickle.loads(pickle.dumps(measured))).report.findings[0]
    assert [part for part in words if part not in f"{first.text} {first.suggestion}"] == []


def test_a_search_has_seen_to_the_advice_to_search():
    tuning = Tuning(winner=None, trials=[], budget_s=9, spent_s=1)
    report = report_of(run={"tuning": tuning}, **profiled(0.1, 0.1, times=45))
    (finding,) = report.findings
    assert ("--mode" in finding.suggestion, "larger batch" in finding.suggestion) == (False, True)
    assert report.summary.startswith("Stay eager")


def test_the_headline_gives_the_gain_and_when_it_pays():
    assert report_of(0.5).summary == (
        "2.00× faster (2.00–2.00) · 1.00 s → 500 ms · outputs match · compiled in 10.0 s · "
        "pays back after 20 calls"
    )


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (
            {"status": "not_compiled", "disabled": Disabled(Switch.STANCE, "force_eager")},
            "force_eager",
        ),
        ({"status": "not_compiled"}, "no tensor ops"),
        ({"status": "failed", "failure": Failure(Stop.KEEPS_COMPILING, "", "")}, "on every call"),
        ({"status": "failed", "failure": Failure(Stop.ERROR, "Python.h", "", 1)}, "Rank 1 failed"),
    ],
)
def test_code_that_did_not_compile_has_a_cause_and_no_speed_up(fields, words):
    (variant,) = report_of(samples=None, **fields).variants
    assert (variant.speedup, variant.compile_s) == (None, None)
    assert words in variant.error


def test_triton_kernels_are_listed_with_their_code_line_and_time():
    report = report_of(**profiled(0.2, 0.6, times=3))
    library, generated = report.variants[0].kernels
    assert (library.language, library.category, library.calls) == ("extern", "matmul", 3)
    assert (generated.language, generated.category) == ("triton", "reduction")
    assert (generated.time_s, generated.origins[0].line) == (pytest.approx(0.6), 8)
    code = report.sources[generated.source_id].splitlines()
    assert code[generated.body_line - 1].startswith(f"def {generated.name}(")
    assert report.variants[0].launch_order == [0, 1] * 3


def test_a_real_replay_shows_that_cuda_graphs_ran():
    fields, recorded = profiled(0.2, 0.6, name="cuda-graphs"), trace("cuda-graphs")
    fields["profile"] = replace(fields["profile"], trace=recorded, others=recorded.kernels[:1])
    graphs = report_of(wants_cuda_graphs=True, **fields).variants[0].cuda_graphs
    assert (graphs.used, graphs.reason) == (True, "They launched 3 of 4 kernels.")
    assert graphs.copy_s == recorded.kernels[0].time_s


def test_noise_gets_one_warning_however_much_it_spoils():
    run = measurements(1.0, **profiled(3.0, 1.0))
    noisy = replace(run.eager, samples=Samples(1, [0.02, 0.1, 0.01, 0.2]))
    variant = replace(run.variants[0], samples=Samples(1, [0.01] * 4)).against(noisy)
    report = explain(replace(run, eager=noisy, variants=[variant])).report
    (warning,) = [
        note.text for note in report.notes + report.variants[0].notes if note.level == "warning"
    ]
    assert report.variants[0].verdict == "inconclusive"
    assert all(words in warning for words in ("noisy", "only 4 rounds", "disturbed"))


def test_a_missing_verdict_that_is_not_the_headlines_is_named():
    run = measurements(1.0)
    eager = replace(run.eager, samples=Samples(1, [1.0] * 20))
    sure, unsure = (
        replace(run.variants[0], label=label, samples=Samples(1, times_s)).against(eager)
        for label, times_s in (("sure", [0.5] * 20), ("unsure", [0.6, 1.4] * 10))
    )
    report = explain(replace(run, eager=eager, variants=[sure, unsure])).report
    assert any("verdict on `unsure`" in note.text for note in report.notes)


def test_a_search_with_a_winner_names_the_promising_trial_that_its_budget_stopped():
    tuning = Tuning(winner="inductor", trials=[], budget_s=180, spent_s=180)
    report = report_of(0.5, run={"tuning": tuning, "cut_short": "inductor, int8 weights"})
    assert "int8 weights` may be faster, but did not end in time" in report.tuning.summary
    assert "--budget" not in report_of(0.5, run={"tuning": tuning}).tuning.summary


def test_a_search_names_the_flags_that_it_was_not_given():
    tuning = Tuning(winner="inductor", trials=[], budget_s=180, spent_s=60)
    step = FLOAT32 | {"kind": "training", "abilities": Abilities(memory_bytes=100)}

    def advice(**bounds):
        fields = {"peak_memory_bytes": 90, **profiled(0.6, 0.3)}
        report = report_of(0.9, step=step, run={"tuning": tuning, **bounds}, **fields)
        return " ".join(finding.suggestion for finding in report.findings)

    assert all(flag in advice() for flag in ("--max-error", "--max-memory"))
    assert "--max" not in advice(max_error=0.01, max_memory_bytes=95)


@pytest.mark.parametrize(
    ("same", "words"), [(64, "outputs match"), (40, "logits match, 40 of 64 tokens the same")]
)
def test_a_token_that_rounding_flipped_is_in_the_headline(same, words):
    found = Deviation(error=1e-3, agreement=Agreement(Terms.TOKENS, same, 64))
    report = report_of(0.5, deviation=found)
    assert words in report.variants[0].summary
    assert ("rounding flipped one" in report.variants[0].accuracy.reason) == (same < 64)


def test_after_a_search_a_second_derivative_is_told_where_its_loss_must_be():
    tuning = Tuning(winner=None, trials=[], budget_s=9, spent_s=1)
    failed = {"status": "failed", "failure": Failure(Stop.ERROR, "No double backward.", "")}
    report = report_of(step={"second_derivative": True}, run={"tuning": tuning}, **failed)
    assert "not inside another" in report.findings[0].suggestion
