"""Make a Step of a kept pass: its statements are run once more, unseen, and read as a cell."""

from __future__ import annotations

import ast
import contextlib
import copy
import gc
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from compile_magic.barrier.standing import around, standing
from compile_magic.barrier.threads import Started
from compile_magic.cell.instrument import LOOPS, Cell
from compile_magic.cell.narrowed import call_alone
from compile_magic.cell.plain_run import PlainRun
from compile_magic.cell.trainer_step import trainer_step
from compile_magic.compiler.dynamo.frames import import_compiler
from compile_magic.compiler.dynamo.switches import eagerly
from compile_magic.compiler.uncharted import UnchartedRun
from compile_magic.errors import CompileMagicError, StepError, first_line
from compile_magic.loop.keeping import Kept
from compile_magic.runtime import interrupts
from compile_magic.runtime.quiet import silence
from compile_magic.state import iterators
from compile_magic.state.guard import StateGuard
from compile_magic.state.modes import Modes
from compile_magic.state.reach import reachable
from compile_magic.state.stand_ins import Replaying
from compile_magic.step.definition import Call, Step, as_input

_FETCHED = "__fetched_{}__"


class _OnePass(ast.NodeTransformer):
    """Takes out what would leave the pass, and has each fetch give what it gave then."""

    def __init__(self, kept: Kept) -> None:
        self._kept, self._depth = kept, 0

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            return node
        leaves = isinstance(node, ast.Break | ast.Continue) and not self._depth
        if isinstance(node, ast.Return) and node.value is not None:
            return ast.copy_location(ast.Expr(node.value), node)
        if leaves or isinstance(node, ast.Return | ast.Global | ast.Nonlocal):
            return ast.copy_location(ast.Pass(), node)
        if isinstance(node, ast.Assign) and self._kept.fetched.get(node.lineno):
            fetch = ast.parse(f"next({_FETCHED.format(node.lineno)})", mode="eval").body
            for part in ast.walk(fetch):
                ast.copy_location(part, node.value)
            node.value = fetch
            return node
        self._depth += isinstance(node, LOOPS)
        self.generic_visit(node)
        self._depth -= isinstance(node, LOOPS)
        return node


def statements_of(kept: Kept) -> list[ast.stmt]:
    return list(map(_OnePass(kept).visit, copy.deepcopy(kept.plan.statements)))


@contextlib.contextmanager
def _rehearsed(
    kept: Kept, program: PlainRun, body: list[ast.stmt], more: dict[str, Any]
) -> Iterator[PlainRun]:
    """Run the statements on the kept variables, and leave no trace of it."""
    scope, variables = kept.callers[0].place.scope, kept.callers[0].variables | more
    for name, value in kept.roots:
        is_used_up = iterators.is_consumable(value)
        variables[name] = (
            iterators.stand_in_for(value, name, kept.taken) if is_used_up else as_input(value)
        )
    for line, items in kept.fetched.items():
        variables[_FETCHED.format(line)] = Replaying("the data", items, ran_out=False)
    roots = [(name, variables[name]) for name in (*dict(kept.roots), *more)]
    values = [value for _, value in roots]
    import_compiler()
    with contextlib.ExitStack() as stack:
        stack.enter_context(Modes.current().applied())
        barrier = stack.enter_context(standing(program.own_run))
        stack.callback(gc.collect)  # what it made may write when it is freed
        stack.enter_context(iterators.protected(roots, kept.taken))
        guard = stack.enter_context(StateGuard([], values))
        stack.enter_context(around(barrier, reachable(values)))
        stack.callback(barrier.tool(Started).end)
        tree = ast.Module(body, [])
        run = PlainRun(scope.text, scope.filename, variables, tree=tree, around=scope.node)
        watcher = UnchartedRun(guard.save_before_write)
        with kept.modes.applied(), eagerly(), silence(), barrier.new_path():
            try:
                interrupts.allowed(lambda: watcher.run(run.execute))
            except CompileMagicError:
                raise
            except Exception as error:
                raise StepError(
                    f"The step fails when it is repeated: {first_line(error)}"
                ) from error
    yield run


@contextlib.contextmanager
def step_of(
    kept: Kept,
    program: PlainRun,
    only: Call | None,
    *,
    body: Sequence[ast.stmt] = (),
    more: dict[str, Any] | None = None,
) -> Iterator[Step]:
    """In the block, what the step reaches is as in the kept pass, but for its numbers.

    ``body`` stands in for the pass's statements, and ``more`` has variables for it.
    """
    caller = kept.callers[0]
    with contextlib.ExitStack() as stack:
        stack.enter_context(interrupts.deferred())
        stack.enter_context(kept.moment.applied())
        if kept.training is not None and kept.training.step is not None:
            scope = caller.place.scope
            cell = Cell(scope.text, scope.filename, ast.Module([], []))
            step = trainer_step(kept.training, kept.training.step, cell, caller.variables, stack)
        else:
            statements = list(body) or statements_of(kept)
            run = stack.enter_context(_rehearsed(kept, program, statements, more or {}))
            step = run.step_of_a_pass(stack)
            alone = call_alone(kept.call, caller.variables) if kept.call else None
            step = replace(
                step, narrowed=step.narrowed or alone, taken={**step.taken, **kept.taken}
            )
        yield replace(step, only=only, own_run=program.own_run, own_compiles=program.own_compiles)


@contextlib.contextmanager
def call_of(kept: Kept, program: PlainRun, only: Call | None, cause: StepError) -> Iterator[Step]:
    """The step of the pass's first call of a model, for a pass that cannot be repeated."""
    if kept.call is None:
        raise cause
    with interrupts.deferred(), kept.moment.applied():
        step = call_alone(kept.call, kept.callers[0].variables)
        why = first_line(cause.__cause__) if cause.__cause__ else str(cause).partition("\n")[0]
        note = f"Only `{step.code}` is timed, since the whole pass cannot be repeated. {why}"
        yield replace(step, only=only, notes=[note], own_run=program.own_run)
