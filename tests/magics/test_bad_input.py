"""Bad input gets an error that names the cause and the fix. Odd input works."""

import logging
import os
import re
import signal
import threading
import time

import pytest

from compile_magic import load
from tests.shell import QUICK


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--bakend eager", "Did you mean '--backend'?"),
        ("--backend inducter", "No backend 'inducter'. Did you mean 'inductor'?"),
        ("--backend nvfuser", "--backend inductor"),
        ("--backend aot_cudagraphs", "--backend cudagraphs"),
        ("--mode reduce-overhed", "Did you mean 'reduce-overhead'?"),
        ("--option max_autotun=True", "Did you mean 'max_autotune'?"),
        ("--option max_autotune", "KEY=VALUE"),
        ("--option max_autotune=maybe", "such as False"),
        ("--backend eager --mode max-autotune", "Inductor alone"),
        ("--repeat 0", "a whole number from 1"),
        ("--repeat", "needs a value"),
        ("--time -1", "above 0"),
        ("--rtol nan", "a number"),
        ("--cold=yes", "takes no value"),
        ("--keep 1st", "a variable's name"),
        ("--backend $missing", "No variable 'missing'"),
        ("--name 'open", "not closed"),
        ("--stage ptxx", "Did you mean 'ptx'?"),
        ("--save /no/such/folder/run.json", "/no/such/folder"),
        ("--save run.txt", ".json"),
        ("model(x)", "second line"),
    ],
)
def test_a_bad_flag_is_refused_in_one_line_before_the_cell_runs(shell, flags, words):
    message = shell.refusal("ran = True\ntorch.ones(3).sin()", flags)
    assert words in message
    assert "\n" not in message
    assert "ran" not in shell.names


@pytest.mark.parametrize(
    "flags",
    [
        "--backend=eager",
        "--backend 'eager'",
        '--backend="eager"  # the quickest',
        "--backend $name",
        "--backend ${name} --no-dynamic",
        "--backend eager, eager",
    ],
)
def test_flags_can_be_typed_in_many_ways(shell, flags):
    shell["name"] = "eager"
    (variant,) = shell.bench("torch.ones(3).sin()", f"--repeat 3 {flags}").report.variants
    assert (variant.backend, variant.status) == ("eager", "ok")


def test_a_mode_can_be_typed_with_an_underscore(shell, monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    variant = shell.bench("torch.ones(3).sin()", "--mode reduce_overhead --repeat 3").variant
    assert variant.mode == "reduce-overhead"


def test_blank_lines_magics_and_shell_lines_keep_the_numbering(shell):
    ran = shell.run(
        f"\n\n\n%%compile_bench {QUICK}\n\n\n%env CM_TEST=1\n!true\nx = torch.ones(3)\nx.sin();\n\n"
    )
    del os.environ["CM_TEST"]
    assert ran.value is None
    (line,) = ran.report.step.lines
    assert (line.file, line.line, line.code) == ("In [3]", 9, "x.sin();")


def test_the_line_form_leaves_braces_and_dollars_alone(shell):
    shell.run("""
        a, seen = 5, []
        def f(x, opts, text):
            return x * opts["a"] * len(text)
        x = torch.ones(2)
    """)
    ran = shell.run(f'y = 1\n%compile_bench {QUICK} f(x, opts={{"a": 3}}, text="$a {{a}}")')
    assert ran.value.tolist() == [18, 18]
    assert ran.report.step.lines[0].line == 2


def test_the_line_form_sees_a_functions_variables(shell):
    ran = shell.run(f"""
        def measure(size):
            local = torch.ones(size)
            report = %compile_bench -oq {QUICK} local.sin()
            return report
        report = measure(3)
    """)
    assert ran.bundles == []
    assert shell["report"].variants[0].status == "ok"


@pytest.mark.parametrize(
    "body", ["# nothing", "a = 1 + 1\nprint(a)", "a, b = nn.ReLU(), nn.Tanh()\nx = torch.ones(3)"]
)
def test_a_cell_with_no_step_is_shown_one_that_works(shell, body):
    assert "%%compile_bench" in shell.refusal(body)


def test_an_empty_magic_is_shown_a_cell_that_works(shell):
    assert "model(x)" in shell.attempt("%compile_bench").usage_error
    assert "model(x)" in shell.attempt("%%compile_bench\n\n").usage_error


@pytest.mark.parametrize("magic", ["%%compile_bench", "%%show_kernels"])
def test_an_exception_shows_the_users_traceback_alone(shell, magic):
    ran = shell.attempt(f"{magic}\ndef f(x):\n    return x.foo()\n\nf(torch.ones(3))")
    assert isinstance(ran.error, AttributeError)
    assert re.findall(r"-> (\d) ", ran.text) == ["5", "3"]
    assert re.search(r"In\[3\], line 3, in f|<ipython-input-3-\w+> in f", ran.text)
    assert "compile_magic" not in ran.text
    assert "interactiveshell" not in ran.text
    assert ran.bundles == []


def test_a_syntax_error_looks_ordinary(shell):
    ran = shell.attempt("%%compile_bench\nran = True\nx = (")
    assert isinstance(ran.error, SyntaxError)
    assert re.search(r'(In\[3\]|<ipython-input-3-\w+>"), line 3', ran.text)
    assert "compile_magic" not in ran.text
    assert "ran" not in shell.names
    assert "showsyntaxerror" not in vars(shell.ipython)


def test_fullgraph_fails_with_the_line(shell):
    body = "def f(x):\n    print(1)\n    return x.sin()\nf(torch.ones(3))"
    ran = shell.bench(body, f"{QUICK} --fullgraph")
    assert (ran.variant.status, ran.variant.speedup) == ("failed", None)
    assert (ran.variant.graph_breaks[0].file, ran.variant.graph_breaks[0].line) == ("In [3]", 3)
    assert ran.report.eager.median_s > 0


@pytest.mark.parametrize("moment", ["compile", "timing"])
def test_an_interrupt_restores_state_and_the_next_run_works(shell, moment):
    calls = []

    def interrupting(graph, inputs):
        def run(*args):
            calls.append(None)
            if len(calls) == 12:
                signal.raise_signal(signal.SIGINT)
            return graph(*args)

        if moment == "compile":
            signal.raise_signal(signal.SIGINT)
        return run

    shell["interrupting"] = interrupting
    handler = signal.getsignal(signal.SIGINT)
    shell.run("m, x = nn.BatchNorm1d(4), torch.randn(8, 4)")
    ran = shell.attempt("%%compile_bench --backend interrupting --warmup 0 --repeat 50\nm(x)")
    assert isinstance(ran.error, KeyboardInterrupt)
    assert shell["m"].num_batches_tracked == 1
    assert signal.getsignal(signal.SIGINT) is handler
    assert shell.bench("m(x)").variant.status == "ok"


def test_save_writes_a_report_that_loads_and_shows(shell, tmp_path):
    shell["folder"] = tmp_path
    report = shell.bench("torch.ones(3).sin()", f"{QUICK} --save $folder/run.json").report
    assert load(tmp_path / "run.json") == report
    assert shell.run("%show_kernels $folder/run.json").report.number == report.number
    text = (tmp_path / "run.json").read_text()
    (tmp_path / "cut.json").write_text(text[: len(text) // 2])
    assert "cut short" in shell.attempt("%show_kernels $folder/cut.json").usage_error


def test_the_result_is_still_shown_if_the_folder_goes_during_the_run(shell, tmp_path):
    shell["folder"] = folder = tmp_path / "gone"
    folder.mkdir()
    cell = f"%%compile_bench {QUICK} --save $folder/run.json\nfolder.rmdir()\ntorch.ones(3).sin()"
    ran = shell.attempt(cell)
    assert str(folder) in ran.usage_error
    assert len(ran.bundles) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "event", ["dynamo_output_graph", "inductor_post_grad_graph", "inductor_output_code"]
)
def test_an_interrupt_deep_in_inductor_leaves_it_working(shell, device, event, monkeypatch):
    class Interrupter(logging.Handler):
        has_fired = False

        def handle(self, record):
            metadata = getattr(record, "metadata", {})
            if not self.has_fired and event in (
                *metadata,
                metadata.get("artifact", {}).get("name"),
            ):
                self.has_fired = True
                threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()

    logger = logging.getLogger("torch.__trace")
    monkeypatch.setattr(logger, "handlers", [*logger.handlers, Interrupter()])
    # A constant that no cache has seen, so that the compiler really runs.
    shell.run(
        f"x = torch.ones(8, device=device)\ndef f(x): return x.sin() * {time.time_ns() % 10**7}.5"
    )
    assert isinstance(shell.attempt("%compile_bench f(x)").error, KeyboardInterrupt)
    ran = shell.bench("f(x)", "--repeat 2")
    assert (ran.variant.status, len(ran.variant.kernels)) == ("ok", 1)
