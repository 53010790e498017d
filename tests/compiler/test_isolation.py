"""What is dropped after a run must not be what torch's own caches still point to."""

import pytest


@pytest.mark.slow
def test_eager_cond_still_runs_after_a_benchmark_of_it(shell):
    shell.run("""
        model, x = nn.Linear(4, 4), torch.ones(2, 4)
        def branch(x): return torch.cond(x.sum() > 0, lambda v: model(v), lambda v: -v, (x,))
    """)
    assert shell.bench("branch(x).sum().backward()").variant.accuracy.passed
    shell.run("import gc; gc.collect(); branch(x).sum().backward()")
    assert shell["model"].bias.grad.tolist() == [4.0] * 4
