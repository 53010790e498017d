"""The files are those of one plain run, and a repeat that reads back gets what it wrote."""

import builtins
import gzip
import io
import os
import sqlite3
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from tests.training.models import EAGER


def texts():
    return {str(p): p.read_text() for p in Path().rglob("*") if p.is_file()}


# The set-up, the step's lines, and the files after one step.
WRITES = {
    "pathlib": ("from pathlib import Path", "Path('a').write_text(str(turn))", {"a": "1"}),
    "an open file": ("f = open('a', 'w')", "print(turn, file=f, flush=True)", {"a": "1\n"}),
    "a bound method": ("f = open('a', 'w', 1); log = f.write", "log(f'{turn}\\n')", {"a": "1\n"}),
    "a raw file": ("import io", "io.FileIO('a', 'a').write(b'x')", {"a": "x"}),
    "a file that deletes itself": (
        "import tempfile",
        "with tempfile.NamedTemporaryFile(dir='.') as f: f.write(b'x')\n"
        "with tempfile.TemporaryDirectory(dir='.') as d: torch.save(x, d + '/a')",
        {},
    ),
    "a descriptor": ("d = os.open('a', os.O_WRONLY | os.O_CREAT)", "os.write(d, b'x')", {"a": "x"}),
    "a new folder": ("", "os.mkdir(f'd{turn}'); open(f'd{turn}/a', 'x').close()", {"d1/a": ""}),
    "a tree": (
        "import shutil; os.makedirs('old/in'); open('old/in/a', 'w').write('kept')",
        "turn == 3 and (shutil.copytree('old', 'new'), shutil.rmtree('old'))",
        {"old/in/a": "kept"},
    ),
    "an imported name": (
        "from os import remove as drop; open('a', 'w').close(); later = [drop]",
        "turn == 2 and drop('a'); turn == 3 and later[0]('a')",
        {"a": ""},
    ),
    "a temporary file": (
        "import tempfile",
        "with tempfile.NamedTemporaryFile('w', dir='.', delete=False) as f: f.write(str(turn))\n"
        "os.replace(f.name, 'a')",
        {"a": "1"},
    ),
    "by the clock": (
        "f, due = open('a', 'w'), []",
        "due or due.append(time.monotonic() + 0.05)\n"
        "if time.monotonic() > due[0]: f.write('late'); f.flush(); torch.save(x, 'late.pt')",
        {"a": ""},
    ),
    "a thread of its own": (
        "def save(n): open('a', 'a').write(str(n))",
        "saving = threading.Thread(target=save, args=(turn,)); saving.start()\n"
        "turn > 1 or saving.join()",
        {"a": "1"},
    ),
    "a library's table of openers": (
        "import numpy as np",
        "np.savetxt(str(turn), [turn], '%d')",
        {"1": "1\n"},
    ),
    "a backward hook": (
        "model[0].weight.register_hook(lambda g: open('a', 'a').write('g') and None)",
        "pass",
        {"a": "g"},
    ),
}


@pytest.mark.parametrize("name", WRITES)
def test_files_are_as_one_step_leaves_them(train, name):
    setup, lines, expected = WRITES[name]
    assert "changes to" in train(setup, lines).notes or name == "by the clock"
    assert texts() == expected


def test_checkpoints_that_only_later_steps_would_rotate(train, shell):
    lines = """
        if turn % 2 == 0:
            torch.save(model.state_dict(), f"ck{turn}.pt")
            for old in sorted(glob.glob("ck*.pt"), key=lambda f: (os.path.getmtime(f), f))[:-1]:
                os.remove(old)
    """
    train("import glob", lines, "for _ in range(4): step()")
    assert os.listdir() == ["ck4.pt"]
    assert torch.load("ck4.pt")["0.weight"].equal(shell["model"][0].weight)


READ_BACK = {
    "a checkpoint": ("", "torch.save(torch.tensor(turn), 'a'); seen = torch.load('a').item()"),
    "safetensors": (
        "from safetensors.torch import load_file, save_file",
        "save_file({'n': torch.tensor(turn)}, 'a'); seen = load_file('a')['n'].item()",
    ),
    "an array": ("import numpy", "numpy.save('a.npy', turn); seen = numpy.load('a.npy')"),
    "a log": ("", "open('a', 'a').write('x'); seen = len(open('a').read())"),
    "its size": ("", "open('a', 'ab').write(b'x'); seen = os.path.getsize('a')"),
    "a folder": ("", "open(f'f{turn}', 'w').close(); seen = len(list(os.scandir()))"),
    "an open file": ("f = open('a', 'w+')", "f.write('x'); f.seek(0); seen = len(f.read())"),
    "a moved file": (
        "open('f0', 'w').write('x')",
        "os.rename(f'f{turn - 1}', f'f{turn}'); seen = turn * len(open(f'f{turn}').read())",
    ),
    "rows": (
        "import sqlite3; db = sqlite3.connect('a'); db.execute('create table t(n)')\n"
        "c = db.cursor()",
        "c.execute('insert into t values(1)'); (seen,), = c.execute('select count(*) from t')",
    ),
    "rows through a new connection": (
        "import sqlite3",
        "with sqlite3.connect('a') as db:\n"
        "    db.executescript('create table if not exists t(n); insert into t values(1);')\n"
        "seen = db.execute('select count(*) from t').fetchone()[0]; db.close()",
    ),
}


@pytest.mark.parametrize("name", READ_BACK)
def test_a_step_reads_back_what_it_wrote_and_nothing_stale(train, shell, name):
    setup, lines = READ_BACK[name]
    ran = train(setup, f"{lines}\nassert seen == turn, (seen, turn)")
    assert "4 steps in a row." in ran.variant.accuracy.reason
    shell.run("step()")  # the real files go on from the first step


def test_a_compiled_function_that_writes_keeps_its_graph_break(train, shell):
    shell.run("""
        def f(z):
            y = z.sin()
            with open("a", "a") as log: log.write("x")
            return y * len(open("a").read())
    """)
    ran = shell.bench("f(torch.ones(3))")
    assert (ran.variant.status, ran.variant.accuracy.passed) == ("partial", True)
    assert not any("disable" in found.reason for found in ran.variant.graph_breaks)
    assert texts() == {"a": "x"}


def test_what_a_saving_line_computes_is_timed(train):
    setup = "def slowly(): time.sleep(0.02); return 'x'"
    assert train(setup, "open('a', 'w').write(slowly())").report.eager.median_s > 0.02


def test_a_file_that_the_cell_closes_after_its_loop(train):
    cell = "with open('a', 'w') as f:\n    rows = csv.writer(f)\n    for _ in range(2): step()"
    train("import csv", "rows.writerow([turn]); f.write('.')", cell)
    assert texts() == {"a": "1\n.2\n."}


def test_a_database_that_the_cell_closes_after_its_loop(train):
    setup = "import sqlite3; db = sqlite3.connect('a'); db.execute('create table t(n primary key)')"
    lines = "with db: db.cursor().execute('insert into t values(?)', (turn,))"
    train(setup, lines, "for _ in range(2): step()\ndb.close()")
    assert sqlite3.connect("a").execute("select n from t").fetchall() == [(1,), (2,)]


def test_an_open_transaction_stays_open(train, shell):
    setup = "import sqlite3; db = sqlite3.connect('a'); db.execute('create table t(n)')"
    train(setup, "db.execute('insert into t values(?)', (turn,)); turn % 3 or db.commit()")
    assert shell["db"].in_transaction
    assert shell["db"].execute("select n from t").fetchall() == [(1,)]


def test_archives_that_are_open_stay_sound(train, shell):
    setup = "import gzip, zipfile; g, z = gzip.open('g', 'wb'), zipfile.ZipFile('z', 'w')"
    train(setup, "g.write(b'x'); g.flush(); z.writestr(f'{turn}', 'x')")
    shell.run("g.close(); z.close()")
    assert (gzip.decompress(Path("g").read_bytes()), zipfile.ZipFile("z").namelist()) == (
        b"x",
        ["1"],
    )


def test_the_last_file_of_an_inbox_is_there_for_the_repeats(train, shell):
    shell.run("""
        import os
        torch.save(torch.ones(4), "job.pt"); net = nn.Linear(4, 2)
        def work():
            for name in os.listdir():
                out = net(torch.load(name)); os.remove(name); return out
    """)
    assert shell.bench("work()", EAGER).variant.accuracy.passed
    assert os.listdir() == []


def test_a_sweep_leaves_the_cells_own_files(train, shell):
    cell = """
        width = 3
        with open("width", "w") as f: f.write(str(width))
        !echo ran >> shell
        nn.Linear(width, 2)(torch.ones(width))
    """
    report = shell.bench(cell, f"{EAGER} --sweep width=4,5").report
    assert [point.error for point in report.sweep.points] == [None, None]
    assert texts() == {"width": "3", "shell": "ran\n"}


def test_bench_makes_no_run_of_its_own_and_so_writes_nothing(train):
    import compile_magic

    def step(x):
        torch.save(x, "a.pt")
        return torch.load("a.pt").sin()

    report = compile_magic.bench(step, torch.ones(2), backend="eager", repeat=2, profile=False)
    assert (report.variants[0].accuracy.passed, os.listdir()) == (True, [])


IN_A_FOLDER = """
folder = os.open(".", os.O_RDONLY)
def note():
    os.write(os.open("a", os.O_WRONLY | os.O_CREAT | os.O_APPEND, dir_fd=folder), b"x")
"""


def test_a_write_that_has_no_stand_in_is_stopped_before_it_happens(train):
    ran = train(IN_A_FOLDER, "note()", is_whole=False)
    assert (ran.report.step.code, texts()) == ("model(...)", {"a": "x"})
    assert ran.report.step.kind == "training"


def test_where_not_even_the_model_can_do_without_it_the_line_is_named(train, shell):
    shell.run(f"import os; net = nn.Linear(2, 2){IN_A_FOLDER}")
    shell.run("net.register_forward_hook(lambda *_: note())")
    assert "dir_fd=folder" in shell.refusal("net(torch.ones(2))", EAGER)
    assert texts() == {"a": "x"}


def test_no_stand_in_is_left(train):
    def functions():
        return builtins.open, io.open, io.FileIO, os.remove, torch.save, io.TextIOWrapper.write

    before = functions()
    train("", "open('a', 'w').close()")
    assert functions() == before
    assert "write" not in vars(sqlite3.Connection)


@pytest.mark.gpu
def test_a_hook_on_autograds_own_thread(train):
    setup = """
        model.cuda(); x = x.cuda()
        def note(gradient):
            with open("a", "a") as log: log.write("g")
            torch.save(gradient, f"{turn}.pt")
        model[0].weight.register_hook(note)
    """
    train(setup, "pass", flags="--repeat 3")
    assert (sorted(os.listdir()), Path("a").read_text()) == (["0.pt", "a"], "g")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists its mappings")
def test_a_memory_mapped_file_is_never_written_and_works_afterwards(train, shell):
    setup = "import numpy as np; rows = np.memmap('a', 'uint8', 'w+', shape=2**29)"
    assert "rows" not in train(setup, "rows[turn - 1] = turn").notes  # it is too large to copy
    shell.run("rows[2] = 9; rows.flush()")
    with open("a", "rb") as file:
        assert file.read(4) == bytes([1, 0, 9, 0])


def test_a_dbm_file_that_is_open_keeps_its_keys(train, shell):
    train("import dbm.dumb; db = dbm.dumb.open('a')", "db[str(turn)] = 'x'")
    assert shell.run("db.close(); dbm.dumb.open('a', 'r').keys()").value == [b"1"]
