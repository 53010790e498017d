from dataclasses import replace

from compile_magic.render.text import SCREEN_LINES, render_brief, render_text
from compile_magic.report.model import Finding, Note
from tests.report import samples


def test_code_is_shown_by_default_only_for_a_kernel_report() -> None:
    bench, kernels = samples.report(), samples.report(kind="kernels")
    assert "tl.store" not in str(bench)
    assert "%show_kernels" in str(bench)
    assert "tl.store" in render_text(bench, code=True)
    assert "tl.store" in str(kernels)
    assert "tl.store" not in render_text(kernels, code=False)


def test_control_characters_cannot_reach_the_terminal() -> None:
    text = render_text(samples.with_suffix("\x1b[2J\r\x9b\u202e"), code=True)
    assert r"\x1b[2J\r\x9b\u202e" in text
    assert all(line.isprintable() for line in text.split("\n"))
    assert "Could not show" not in text


def test_colours_in_an_error_are_dropped() -> None:
    report = samples.report()
    failed = replace(report.variants[0], error="\x1b[01;31m\x1b[Kerror:\x1b[0m no such type")
    assert "\nerror: no such type\n" in render_text(replace(report, variants=[failed]))


def test_the_brief_text_has_the_answer_and_the_code_to_paste_in_one_screen() -> None:
    findings = [Finding(text=f"Finding {n}. " * 12, suggestion="Try.") for n in range(12)]
    report = replace(samples.report(), findings=findings)
    text = render_brief(report)
    assert len(text.split("\n")) <= SCREEN_LINES < len(str(report).split("\n"))
    assert text.startswith(report.summary)
    assert report.variants[0].snippet.split("\n")[0] in text
    assert f"`--full` adds {12 - text.count('›')} more findings" in text
    assert "Finding 0." in text


def test_the_brief_text_keeps_every_warning() -> None:
    notes = [Note(text=f"Doubt {n}.", level="warning") for n in range(20)]
    assert render_brief(replace(samples.report(), notes=notes)).count("Doubt") == 20
