"""Triton kernels that a GPU's compile generated: as text, compiled, interpreted, and on a GPU."""

import ast
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from compile_magic.compiler.captured import Graph
from compile_magic.compiler.inductor import building, editable
from compile_magic.compiler.inductor.editable import BuildError, Original, Use
from compile_magic.compiler.inductor.wrapper import parse
from compile_magic.compiler.observed import Argument, Launched
from compile_magic.explain.lab import explain_try
from compile_magic.lab.session import Lab
from compile_magic.measure.environment import environment
from compile_magic.measure.tried import Harm, Subject
from compile_magic.report.model import Kernel
from compile_magic.settings.lab import TrySettings
from tests.compiler import recordings
from tests.lab.cells import generated, opened, replacing, tried

LAUNCH = {"XBLOCK": 8, "num_warps": 2, "num_stages": 1}


def definitions(name):
    return list(parse(recordings.wrapper(name).code).definitions.values())


@pytest.fixture
def norm():
    return Original(definitions("training")[0], LAUNCH)


def decorator_of(module):
    (function,) = (s for s in ast.parse(module.source).body if isinstance(s, ast.FunctionDef))
    return {k.arg: ast.unparse(k.value) for k in function.decorator_list[0].keywords}


@pytest.mark.parametrize("name", ["training", "training-backward", "template", "cuda-graphs"])
def test_a_cell_has_the_body_and_none_of_inductors_boilerplate(name):
    for definition in definitions(name):
        original = Original(definition)
        text = editable.cell_text(original)
        assert text.startswith("launch = {}")
        assert "triton_heuristics" not in text
        assert "import" not in text
        built = ast.parse(editable.module_of(original, text).source).body
        assert ast.dump(built[-1]) == ast.dump(ast.parse(definition.source).body[-1])


def test_the_launch_settings_replace_the_autotuner(norm):
    text = editable.cell_text(norm)
    assert text.startswith('launch = {"XBLOCK": 8, "num_warps": 2, "num_stages": 1}\n\n@triton.jit')
    module = editable.module_of(norm, text.replace('"XBLOCK": 8', '"XBLOCK": 4, "grid": (8, 1, 1)'))
    keywords = decorator_of(module)
    assert ast.literal_eval(keywords["config"]) == LAUNCH | {"XBLOCK": 4}
    meta = eval(keywords["inductor_meta"])
    assert (meta["fixed_grid"], meta["mutated_arg_names"]) == ([8, 1, 1], ["in_out_ptr0"])


def test_a_renamed_function_is_still_the_kernel(norm):
    text = editable.cell_text(norm)
    renamed = replacing(text, "def triton_", "def my_")
    assert editable.module_of(norm, renamed) == editable.module_of(norm, text)


@pytest.mark.parametrize(
    ("old", "new", "line", "words"),
    [
        ("num_warps", "num_warp", 1, "Did you mean 'num_warps'?"),
        ('"XBLOCK": 8', '"XBLOCK": size', 1, "plain values"),
        ('"XBLOCK": 8', '"grid": 8', 1, "three counts"),
        ("in_ptr3, out", "out", 4, "parameters must stay"),
        ("xnumel = 32", "xnumel = = 32", 5, "SyntaxError"),
        ("@triton.jit", "", None, "must define triton_per_fused"),
    ],
)
def test_a_cell_that_cannot_be_built(norm, old, new, line, words):
    with pytest.raises(BuildError) as caught:
        editable.module_of(norm, replacing(editable.cell_text(norm), old, new))
    assert (caught.value.line, words in caught.value.message) == (line, True)


def test_what_a_kernel_does_with_each_argument(norm):
    uses = {p.name: p.use for p in editable.parameters(norm.definition)}
    assert (uses["in_out_ptr0"], uses["in_ptr0"]) == (Use.MAY_DO_BOTH, Use.READS)
    assert (uses["out_ptr0"], "XBLOCK" in uses) == (Use.WRITES, False)


def test_a_kernel_is_the_same_under_another_number_but_not_with_other_sizes(norm):
    def changed(old, new):
        code = replacing(recordings.wrapper("training").code, old, new)
        return editable.identity(*parse(code).definitions.values())

    same = editable.identity(norm.definition)
    assert (
        changed("relu_0", "relu_7") == changed("'max_autotune': False", "'max_autotune': 1") == same
    )
    assert same not in (changed("xnumel = 32", "xnumel = 16"), changed("*fp32", "*fp16"))


def test_a_wrapper_that_shows_an_edit_reads_back_as_that_edit(norm):
    text = editable.cell_text(norm) + "    # it's a \\n, and ''' too\n"
    code = recordings.wrapper("training").code
    for source in (editable.module_of(norm, t).source for t in (editable.cell_text(norm), text)):
        setup = editable.redefined(norm.definition, source, norm.definition.name)
        shown = parse(replacing(code, norm.definition.setup, setup))
        assert shown.definitions[norm.definition.name].source == source
        assert [x.name for x in shown.launches] == [x.name for x in parse(code).launches]


@pytest.mark.slow
def test_an_edit_compiles_for_the_recorded_gpu_and_an_error_has_its_line(norm, tmp_path):
    """All of a build but loading the binary, which needs the driver."""
    pytest.importorskip("triton")
    from torch._inductor.runtime import triton_helpers
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    text = editable.cell_text(norm)
    with (
        patch.object(triton_helpers, "set_driver_to_gpu"),
        patch.object(CachingAutotuner, "precompile", lambda self, **_: self._precompile_worker()),
    ):
        kernel = building.build_edit(norm, text.replace('warps": 2', 'warps": 8'), str(tmp_path))
        with pytest.raises(BuildError) as caught:
            building.build_edit(norm, text.replace("tmp13 * tmp13", "tmp13 * nope"), str(tmp_path))
    (result,) = kernel.compile_results
    assert (result.config.num_warps, result.config.kwargs) == (8, {"XBLOCK": 8})
    assert "nope is not defined" in caught.value.message
    assert "tmp13 * tmp13" in text.split("\n")[caught.value.line - 1]


@pytest.mark.slow
def test_the_lab_on_tritons_interpreter(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    wrapper = recordings.wrapper("training")
    code = replacing(wrapper.code, "triton_helpers.set_driver_to_gpu()\n", "")
    wrapper = replace(wrapper, code=replacing(code, "libdevice.rsqrt", "tl.rsqrt"))
    parsed = parse(wrapper.code)
    launch, (definition,) = parsed.launches[-1], parsed.definitions.values()
    rows, whole, vector = (
        Argument(shape, strides, "float32", "cpu")
        for shape, strides in (((32, 1), (1, 1)), ((32, 64), (64, 1)), ((64,), (1,)))
    )
    given = rows, whole, vector, vector, whole, rows, whole, 32, 64
    subject = Subject(
        original=Original(definition, LAUNCH | {"XBLOCK": 32}),
        launched=Launched(Graph((0, 0), ""), wrapper, launch, given),
        kernel=Kernel(name=definition.name, language="triton", phase="forward"),
        run=1,
        environment=environment(torch.device("cpu"), 1),
        files={},
    )
    text, lab = editable.cell_text(subject.original), Lab()

    def attempt(old, new):
        return lab.attempt("mine", subject, replacing(text, old, new), TrySettings(repeat=2))

    try:
        right = attempt('"XBLOCK": 32', '"XBLOCK": 16')
        wrong = attempt("tmp27 + tmp28", "tmp27").tried
        outside = attempt("(out_ptr0 + (x0)", "(out_ptr0 + (x0 + 1)").tried
    finally:
        lab.close()
    variant = explain_try("mine", subject, right.edit.text, right.tried, 2).variants[0]
    assert (variant.status, variant.accuracy.passed, len(variant.samples_s)) == ("ok", True, 2)
    assert [o.name for o in variant.accuracy.outputs] == ["in_out_ptr0", "out_ptr0", "out_ptr1"]
    assert [c.value.name for c in wrong.compared if c.value.result.passed is False] == ["out_ptr1"]
    assert (outside.fault.harm, outside.fault.buffer) == (Harm.WRITES_OUTSIDE, "out_ptr0")


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_the_whole_loop_on_a_gpu(shell, mode):
    shell.run("def f(z): return z * 2.5 + 1\nx = torch.rand(2**20, device='cuda')")
    flags = f"--mode {mode} --repeat 3"
    (kernel,) = generated(shell.bench("f(x)", flags).report)
    text = opened(shell, kernel.name).partition("\n")[2]

    same = tried(shell, "same", kernel.name, f"{text}# mine\n").variants[0]
    assert "the model's arguments" in same.accuracy.reason
    assert (same.accuracy.passed, same.kernels[0].launch) == (True, kernel.launch)
    wild = replacing(text, "tl.store(out_ptr0", "tl.store(out_ptr0 + 2**40")
    assert tried(shell, "wild", kernel.name, wild).variants[0].status == "failed"
    wrong = tried(shell, "wrong", kernel.name, replacing(text, "2.5", "3.5"))
    assert wrong.variants[0].status == "mismatch"

    report = shell.bench("f(x)", f"{flags} --use same --use wrong --keep fast").report
    by_edit = {v.label.partition(", with ")[2]: v for v in report.variants}
    assert {name: v.status for name, v in by_edit.items()} == {
        "": "ok",
        "same": "ok",
        "wrong": "mismatch",
    }
    (shown,) = (k for k in by_edit["same"].kernels if k.language == "triton")
    assert "# mine" in report.sources[shown.source_id]
    assert mode == "default" or by_edit["same"].cuda_graphs.used
    shell.run("torch.testing.assert_close(fast(x), f(x))")
