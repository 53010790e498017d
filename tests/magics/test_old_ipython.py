"""Finding a cell by its file name, which IPython 7.34 cannot do. CI runs this there too."""

import zlib

import pytest

from tests.shell import QUICK


@pytest.mark.parametrize("last", ["", "\n"])
def test_a_cell_is_found_where_a_kernel_names_its_file_after_its_text(shell, monkeypatch, last):
    def named(raw_code, transformed_code, number):
        return f"/tmp/ipykernel_7/{zlib.crc32(raw_code.encode())}.py"

    monkeypatch.setattr(shell.ipython.compile, "get_code_name", named)
    shell.run("%unload_ext compile_magic")
    shell.run(f"def f(x):\n    print()\n    return x.sin(){last}")
    shell.run("%load_ext compile_magic")
    (found,) = shell.bench("f(torch.ones(3))", QUICK).variant.graph_breaks
    assert (found.file, found.line, found.code.strip()) == ("In [4]", 2, "print()")
