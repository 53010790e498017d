"""compile-magic suite: its list, its files, and resuming."""

import csv
import json
from pathlib import Path

import pytest

import compile_magic
from compile_magic.models.spec import ModelSpec, Setup
from compile_magic.suite import files
from compile_magic.suite.results import Results, Row, groups
from compile_magic.suite.run import Suite
from compile_magic.suite.tables import as_text

CLEAN = "timm:resnet50 --batch-size 8\nhf:google-bert/bert-base-uncased\n"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r").encode(),
        f"# modèles\n\n{CLEAN}{CLEAN}  \n".encode("cp1252"),
        b'  TIMM: resnet50\tbatch_size=8  # ours\n"hf:google-bert/bert-base-uncased",',
    ],
)
def test_a_list_as_people_save_it_reads_like_a_clean_one(command, content):
    Path("list.txt").write_bytes(content)
    assert command("suite", "list.txt", "--list").out == CLEAN


def test_a_lines_own_size_wins_over_the_flag(command):
    Path("list.txt").write_text(CLEAN)
    lines = command("suite", "list.txt", "--list", "--batch-size", "2").out.splitlines()
    assert [line.split()[-1] for line in lines] == ["8", "2"]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"timm:a\nresnet18\n", "line 2: 'resnet18' does not say whose"),
        (b"timm:a, timm:b", "not one model"),
        (b"timm:a --batch-sise 2", "Did you mean '--batch-size'?"),
        (b"timm:a --batch-size many", "whole number"),
        (b"# nothing\n", "names no model"),
        (CLEAN.encode("utf-16"), "Save it as UTF-8"),
        pytest.param(b"#" * 1_000_001, "limit of 1 MB", id="huge"),
    ],
)
def test_a_bad_list_is_refused_by_line(command, content, words):
    Path("list.txt").write_bytes(content)
    assert words in command("suite", "list.txt").refusal
    assert not Path("compile-magic-suite").exists()


def row(name, speedup, status="ok", checked=True, **more):
    fields = {"status": status, "speedup": speedup, "checked": checked, **more}
    return Row(model=ModelSpec.parse(name), step="inference", configuration="inductor", **fields)


def test_only_checked_speed_ups_enter_the_mean_and_all_enter_the_pass_rate():
    rows = [
        row("timm:a", 1.0),
        row("timm:b", 4.0, "partial"),
        row("timm:c", 100.0, checked=False),
        row("timm:d", None, "mismatch", checked=False),
        row("hf:e", None, "error", checked=False),
    ]
    found = {g.family: (g.geometric_mean, g.pass_rate) for g in groups(rows)}
    two = pytest.approx(2)
    assert found == {"timm": (two, 0.5), "transformers": (None, 0), "all": (two, 0.4)}
    text = as_text(Results(suite_version=1, settings={}, rows=rows))
    assert "100.00×, not checked" in text
    assert "wrong answer" in text


def test_a_mean_says_how_many_of_its_speed_ups_are_inconclusive():
    rows = [row("timm:a", 1.0, verdict="inconclusive"), row("timm:b", 4.0, verdict="faster")]
    results = Results(suite_version=1, settings={}, rows=rows)
    for view in (as_text(results), files.as_page(results)):
        assert "2.00×, 2 of 2 pass, 1 inconclusive" in view


def test_a_shorter_list_drops_the_other_models_and_a_longer_one_resumes(command):
    results = Suite(Path("out"), {}, Setup()).results
    results.rows = [row("timm:kept", 2.0), row("timm:dropped", 8.0)]
    files.write(results, Path("out"))
    words = "--out", "out", "--only", "inference"

    shorter = command("suite", "timm:kept", *words)
    assert "2.00×, 1 of 1 pass" in shorter.out
    for view in (shorter.out, *(Path(f"out/suite.{e}").read_text() for e in ("html", "csv"))):
        assert "dropped" not in view
    assert "4.00×, 2 of 2 pass" in command("suite", "timm:kept", "timm:dropped", *words).out


def test_text_stays_text_in_the_csv_and_the_page(tmp_path):
    hostile = row('hf:<script>,"x"', None, "error", detail="=HYPERLINK(1)")
    results = Results(suite_version=1, settings={}, rows=[hostile, row("timm:a", 2.0)])
    files.write(results, tmp_path)
    with (tmp_path / "suite.csv").open(encoding="utf-8-sig", newline="") as stream:
        first, *_, last = csv.DictReader(stream)
    assert (first["model"], first["detail"]) == ('hf:<script>,"x"', "'=HYPERLINK(1)")
    assert (last["family"], last["pass_rate"], last["speedup"]) == ("all", "0.5", "2.0")
    assert "<script>" not in (tmp_path / "suite.html").read_text("utf-8")
    assert files.read(tmp_path) == results


def test_results_that_cannot_be_resumed_are_not_overwritten(command):
    files.write(Results(suite_version=1, settings={}, rows=[row("timm:a", 2.0)]), Path("out"))
    before = Path("out/suite.json").read_text()
    assert "--restart" in command("suite", "timm:a", "--out", "out").refusal
    assert Path("out/suite.json").read_text() == before
    Path("out/suite.json").write_text(before[:50])
    assert "cannot resume" in command("suite", "timm:a", "--out", "out").refusal


@pytest.mark.slow
def test_a_suite_outlives_a_dead_worker_and_resumes(command, tiny_bert, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(compile_magic.__file__).parents[1]))
    words = "suite", tiny_bert, "--out", "out", "--backend", "eager", "--repeat", "2"

    def rows():
        return json.loads(Path("out/suite.json").read_text())["rows"]

    assert command(*words, "--only", "inference").status == 0
    (inference,) = rows()
    assert command(*words, "--model-timeout", "0.01").status == 1
    assert rows()[0] == inference
    assert "--model-timeout" in rows()[1]["detail"]
    ran = command(*words)
    assert (ran.status, rows()[0]) == (0, inference)
    assert (rows()[1]["step"], rows()[1]["checked"]) == ("training", True)
    assert ran.out.count("1 of 1 pass") == 2
