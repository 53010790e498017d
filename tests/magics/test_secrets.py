"""A report is made to be shared: it has no line that nothing points to, and no given string."""

import json

import pytest

TOKEN = "hf_aBcD0123456789"


def everything_in(shell, ran):
    later = shell.run("%show_kernels -o --stage graph")
    return json.dumps([ran.report.to_dict(), later.value.to_dict(), ran.bundles], default=str)


@pytest.fixture
def shell(shell, monkeypatch):
    monkeypatch.setenv("ANY_NAME", TOKEN)
    shell.run("import os; token, x = os.environ['ANY_NAME'], torch.ones(3)")
    return shell


@pytest.mark.parametrize(
    ("function", "cell"),
    [
        ("return x.sin() if key == 'a' else x.cos()", "for key in (token, 'a'): f(x, key)"),
        ("return x * len(key['auth'])", "for t in (token, 'a'): f(x, {'auth': f'Bearer {t}'})"),
        ("return x.sin(), key if torch.compiler.is_compiling() else ''", "f(x, token)"),
        ("return {key: x.sin()}", "f(x, token)"),
        ("assert not torch.compiler.is_compiling(), key; return x.sin()", "f(x, token)"),
        ("torch._assert(x.sum() > 0, key); return x.sin()", "f(x, token)"),
        ("return x * len(os.environ['ANY_NAME'] * key)", "for n in (1, 2): f(x, n)"),
    ],
)
def test_no_string_that_the_step_was_given_is_quoted(shell, function, cell):
    shell.run(f"def f(x, key): {function}")
    assert TOKEN[:10] not in everything_in(shell, shell.bench(cell))


def test_a_backends_error_that_quotes_one(shell):
    shell.run("def f(x, key): return x.sin()\ndef failing(*_): raise ValueError(f'no {token}!')")
    ran = shell.bench("f(x, token)", "--backend failing")
    assert "ValueError: no …!" in ran.variant.error
    assert TOKEN[:10] not in everything_in(shell, ran)


def test_a_guard_still_says_what_changed(shell):
    shell.run("def f(x, opts): return x.sin() if opts['kind'] == 'a' else x.cos()")
    ran = shell.bench("for kind in 'ab': f(x, {'kind': kind})")
    assert ran.variant.recompiles[0].guard.endswith("opts['kind'] == '…'")


def test_only_the_lines_that_are_pointed_to_are_kept(shell):
    shell.run(
        "KEY = 'one'\ndef f(x):\n    password = 'two'\n    x.sum().item()\n    return x.sin()"
    )
    ran = shell.bench("SECRET = 'three'\nf(x)")
    kept = [excerpt.text for file in ran.report.files.values() for excerpt in file.excerpts]
    assert "f(x)" in kept
    assert not any(word in everything_in(shell, ran) for word in ("KEY", "password", "SECRET"))
