from pathlib import Path

import nbformat
import pytest

from compile_magic.errors import ReportError
from compile_magic.render.bundle import mime_bundle
from compile_magic.report.files import from_dict, load
from compile_magic.report.model import MIME_TYPE
from compile_magic.report.packing import packed
from tests.report import samples


def test_a_report_that_fits_is_stored_as_it_is():
    assert mime_bundle(samples.tuned())[MIME_TYPE] == samples.tuned().to_dict()


def test_berts_training_step_fits_and_keeps_its_figures_in_the_open():
    report = load(Path(__file__).parents[1] / "reports/v1-gpu-bert-training.json")
    bundle = mime_bundle(report)
    cell = nbformat.v4.new_code_cell(outputs=[nbformat.v4.new_output("display_data", bundle)])
    assert len(nbformat.writes(nbformat.v4.new_notebook(cells=[cell])).encode()) < 300_000
    assert from_dict(bundle[MIME_TYPE]) == report

    del bundle[MIME_TYPE]["packed"]  # as for a reader that does not know it
    (seen,), (whole,) = from_dict(bundle[MIME_TYPE]).variants, report.variants
    assert seen.speedup == whole.speedup
    assert [(k.name, k.time_s) for k in seen.kernels] == [(k.name, k.time_s) for k in whole.kernels]


def test_every_kind_of_part_comes_back_and_damage_is_named():
    data = packed(samples.tuned().to_dict(), 0)
    assert from_dict(data) == samples.tuned()
    for damage in ({"packed": {"zlib": "AAAA"}}, {"packed": 1}, {"variants": []}):
        with pytest.raises(ReportError, match="damaged: its packed parts"):
            from_dict(data | damage)
