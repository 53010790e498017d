"""Reports that earlier releases really wrote. They must open whole in every later one."""

import json
from pathlib import Path
from typing import Any

import jsonschema
import pytest

from compile_magic.render.bundle import mime_bundle
from compile_magic.report.files import load
from compile_magic.report.schema import json_schema

STORED = sorted((Path(__file__).parents[1] / "reports").glob("*.json"))


def assert_kept(stored: Any, read: Any, where: str) -> None:
    """Fields may have been added since, but none lost or changed."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert key in read, f"{where}.{key} was lost"
            assert_kept(value, read[key], f"{where}.{key}")
    elif isinstance(stored, list):
        for index, (old, new) in enumerate(zip(stored, read, strict=True)):
            assert_kept(old, new, f"{where}[{index}]")
    else:
        assert stored == read, where


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.stem)
def test_a_stored_report_opens_whole_validates_and_renders(path: Path) -> None:
    stored = json.loads(path.read_bytes())
    jsonschema.validate(stored, json_schema())
    report = load(path)
    assert_kept(stored, report.to_dict(), path.stem)
    bundle = mime_bundle(report)
    assert bundle["text/plain"].startswith(report.summary)
    for view in (bundle["text/plain"], bundle["text/html"]):
        assert "Could not show" not in view
        assert "too large to show" not in view


def test_an_older_sweep_learns_which_results_were_not_checked() -> None:
    empty, full = load(STORED[0].with_name("v1-cpu-sweep.json")).sweep.points
    assert [result.is_unchecked for result in empty.results] == [True, True]
    assert [result.is_unchecked for result in full.results] == [False, False]
