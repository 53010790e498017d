"""Pick the statements of a cell that are the model's work."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from compile_magic.cell.instrument import (
    LOOPS,
    SIMPLE,
    TESTS,
    names_changed,
    names_read,
    names_updated,
    names_written,
    own_parts,
)
from compile_magic.cell.model_changes import ModelChanges
from compile_magic.cell.recorder import CallSite, Recorder, Statement, is_users_code
from compile_magic.compiler.dynamo.frames import original
from compile_magic.errors import StepError
from compile_magic.runtime.asked import Asked
from compile_magic.state.nested import holds_tensor
from compile_magic.state.reach import reachable
from compile_magic.step.cutting import backward_in
from compile_magic.step.definition import Call, is_state
from compile_magic.step.refusals import refuse_trainer_call
from compile_magic.step.surroundings import called_name

OPTIMIZING = ("zero_grad", "step", "update", "unscale_", "clip_grad_norm_", "clip_grad_value_")
_OPERATIONS = (ast.Call, ast.BinOp, ast.UnaryOp, ast.Compare)
_NOT_WORK = ("to", "cuda", "cpu", "numpy", "detach", "clone", "requires_grad_", "load")


@dataclass
class Choice:
    """The step, in the cell's terms."""

    statements: list[Statement]
    """The step's core statements, in order. Assignments that they need are added later."""
    sites: list[CallSite] = field(default_factory=list)
    expression: ast.expr | None = None
    """Tensor code that is compiled as it stands, where there is no model or function."""
    handing_on: Collection[Statement] = ()
    """Those whose calls may store a result for the loss, although they seem only to log it."""


def _with_role(statement: Statement, *roles: str) -> list[CallSite]:
    return [site for site in statement.calls if site.role in roles]


def optimizes(statement: Statement) -> bool:
    sites = [site for site in statement.calls if called_name(site.node) in OPTIMIZING]
    owners = (getattr(site.callee, "__self__", None) for site in sites)
    return bool(sites) and any(
        is_state(value) and not isinstance(value, type)
        for value in (*statement.reads.values(), *owners)
    )


def changed_by_their_gradients(node: ast.stmt) -> set[str]:
    """The variables that it changes so, as in ``w -= lr * w.grad``, or whose gradient it clears."""
    gradients = (part for part in own_parts(node) if getattr(part, "attr", None) == "grad")
    return names_updated(node).intersection(name for part in gradients for name in names_read(part))


def weights_read_by(statement: Statement) -> set[str]:
    """Its variables that hold a tensor which gathers a gradient."""
    tensors = ((n, v) for n, v in statement.reads.items() if isinstance(v, torch.Tensor))
    return {name for name, value in tensors if value.is_leaf and value.requires_grad}


def updates_by_hand(statement: Statement) -> bool:
    models = {name for name, own in statement.reads.items() if isinstance(own, torch.nn.Module)}
    return bool((weights_read_by(statement) | models) & changed_by_their_gradients(statement.node))


def _steers_training(statement: Statement) -> bool:
    """Whether it clips, or changes a tensor or a model, itself or through a user's helper."""
    if any(called_name(site.node).startswith("clip_grad") for site in statement.calls):
        return True
    changed = names_changed(statement.node)
    if any(isinstance(statement.reads.get(name), torch.Tensor) for name in changed):
        return True
    if isinstance(statement.node, ast.Expr) and any(
        is_users_code(s.callee) for s in statement.calls
    ):
        changed = set(statement.reads)
    return any(isinstance(statement.reads.get(name), torch.nn.Module) for name in changed)


def _ancestry(statement: Statement) -> set[Statement]:
    """The statements whose results reach this one."""
    found: set[Statement] = set()
    todo = list(statement.sources)
    while todo:
        if (source := todo.pop()) not in found:
            found.add(source)
            todo += source.sources
    return found


def _comes_of_a_model(statement: Statement) -> bool:
    return any(_with_role(own, "model") for own in (statement, *_ancestry(statement)))


def buffers_among(statements: Sequence[Statement]) -> set[Statement]:
    """The makers of the tensors that a model's results are written into on the way to a loss.

    ``outputs = torch.zeros(...)`` is one, before ``outputs[t] = model(x)``. Such a tensor takes on
    the results' history, so each repeat needs a new one.
    """
    found = set()
    passes = (statement for statement in statements if _with_role(statement, "backward"))
    for writer in {source for statement in passes for source in _ancestry(statement)}:
        changed = names_updated(writer.node)
        tensors = {name for name in changed if isinstance(writer.reads.get(name), torch.Tensor)}
        if tensors and _comes_of_a_model(writer):
            makers = (own for own in writer.sources if tensors & names_written(own.node))
            plain = (own for own in makers if not _comes_of_a_model(own))
            found |= {own for own in plain if isinstance(own.node, ast.Assign)}
    return found


def _assigns_a_constant(node: ast.stmt) -> bool:
    return isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant)


def _steps_each(loop: ast.For, statement: Statement) -> bool:
    """Whether it reads a loop's variable, and that holds an optimizer."""
    items = (statement.reads.get(name) for name in names_written(loop))
    return any(isinstance(item, torch.optim.Optimizer) for item in items)


def _identities(sites: Iterable[CallSite]) -> set[int]:
    return {id(site.callee if site.module is None else site.module) for site in sites}


class Chooser:
    def __init__(self, recorder: Recorder) -> None:
        self._cell = recorder.cell
        self._statements = list(recorder.statements.values())
        self._ran = [s for s in self._statements if isinstance(s.node, SIMPLE)]
        self._tests = [
            s
            for s in self._statements
            if isinstance(s.node, (*TESTS, ast.While, ast.Match)) and _with_role(s, "model")
        ]

    def model_sites(self) -> list[CallSite]:
        return [site for statement in self._ran for site in _with_role(statement, "model")]

    def choose(self, only: Call | None, *, defines_model: bool) -> Choice | None:
        """Choose the step's statements. None if the cell calls nothing that could be the step."""
        sites = self._reaching(only) if only else self.model_sites()
        if not sites and not only and self._tests:  # as in ``assert model(x).shape == ...``
            self._ran = [s for s in self._statements if s in (*self._ran, *self._tests)]
            sites = self.model_sites()
        for site in sites:
            refuse_trainer_call(self._cell.text(site.node.func), site.callee)
        work = [s for s in self._ran if any(site in sites for site in s.calls)]
        if work:
            return self._around(work, sites)
        return None if only else self._optimizer_alone() or self._without_model(defines_model)

    def whole_pass(self) -> Choice:
        """Choose all the work of statements that are known to be one step."""
        sites, has_model = self.model_sites(), bool(self.model_sites())
        roles = "model", "backward", "optimizer"
        core = [
            s for s in self._ran if _with_role(s, *roles) or optimizes(s) or _steers_training(s)
        ]
        needed = {*core, *buffers_among(core)}
        core = [s for s in self._ran if s in needed]
        if not has_model:
            sites = [site for statement in self._ran for site in _functions(statement)]
            core = [s for s in self._ran if s in core or s.gives_tensor]
        return Choice(core, sites)

    def _optimizer_alone(self) -> Choice | None:
        """Choose ``opt.step()``, or a function around it, if the cell works out no gradient."""
        steps = [s for s in self._ran if _with_role(s, "optimizer")]
        if not steps or any(_with_role(s, "backward") or _functions(s) for s in self._ran):
            return None
        return Choice(steps[-1:], _with_role(steps[-1], "optimizer"))

    def _reaching(self, only: Call) -> list[CallSite]:
        wanted = original(only.callee)
        sites = [
            site for s in self._ran for site in _with_role(s, "model", "function", "optimizer")
        ]
        direct = [site for site in sites if original(site.callee) is wanted]
        return direct or [
            site
            for site in sites
            if site.role == "model"
            if any(part is wanted for part in reachable([site.callee, site.module]))
        ]

    def _loop_of(self, statement: Statement) -> ast.AST | None:
        around = (statement.node, *self._cell.ancestors(statement.node))
        loops = [up for up in around if isinstance(up, LOOPS)]
        return loops[-1] if loops else None

    def _around(
        self, work: list[Statement], sites: list[CallSite], expression: ast.expr | None = None
    ) -> Choice:
        """The last piece of work, with what feeds it and the training lines that go with it."""

        def own(statement: Statement) -> list[CallSite]:
            return [site for site in statement.calls if site in sites]

        backward = [
            statement
            for statement in self._ran
            if _with_role(statement, "backward")
            if statement in work or not _ancestry(statement).isdisjoint(work)
        ]
        feeding = {source for statement in backward for source in _ancestry(statement)}
        if is_linked_unseen := not backward:
            backward, feeding = self._linked_unseen(work)
        if backward:
            # An update by hand fails for a weight whose gradient the step leaves out.
            is_by_hand = any(map(updates_by_hand, self._ran))
            feeds = [s for s in feeding if s in work or (is_by_hand and weights_read_by(s))]
            feeds += (*buffers_among(backward), *self._resets_for(feeds), *self._schedules())
            core = [s for s in self._ran if s in backward or s in feeds]
        else:
            last = work[-1]
            ancestry, mine = _ancestry(last), _identities(own(last))
            # An earlier call to the same model is set-up: a warm-up, or the fill of a cache.
            core = [s for s in work if s in ancestry and _identities(own(s)) != mine] + [last]
        loops = [loop for statement in core if (loop := self._loop_of(statement))]
        core += [s for s in work if self._loop_of(s) in loops and s not in core]
        if not backward:
            chosen = _identities(site for statement in core for site in own(statement))
            rivals = [s for s in work if not _identities(own(s)) <= chosen]
            if rivals:
                raise self._ambiguous([site for s in (*rivals, *core) for site in own(s)])
        core = self._with_optimizer(core, work, loops)
        chosen_sites = [site for statement in core for site in own(statement)]
        return Choice(core, chosen_sites, expression, feeding if is_linked_unseen else ())

    def _linked_unseen(self, work: list[Statement]) -> tuple[list[Statement], set[Statement]]:
        """The backward passes that follow some ``work`` with gradients on, and all such work.

        A hook, an attribute or a helper may hand a model's output on, by no name of the cell's.
        """
        order = {statement: index for index, statement in enumerate(self._ran)}
        passes = [s for s in self._ran if backward_in(s.node) and not _comes_of_a_model(s)]
        feeding = {s for s in work if passes and s.modes.grad and order[s] < order[passes[-1]]}
        return [own for own in passes if any(order[s] < order[own] for s in feeding)], feeding

    def _resets_for(self, work: list[Statement]) -> list[Statement]:
        """The lines that rid a model of the history that ``work`` leaves in it, as in an RNN."""
        left = {key for statement in work for key in statement.model_changes.with_history}

        def is_one(changes: ModelChanges) -> bool:
            is_clean = not (changes.with_history or changes.cuts_in_place)
            return bool(changes.changed) and changes.changed <= left and is_clean

        return [s for s in self._ran if is_one(s.model_changes) and not _with_role(s, "model")]

    def _schedules(self) -> list[Statement]:
        """The lines outside any loop that would give a model another number at each run."""
        moving = (s for s in self._ran if s.model_changes.moves_a_float and not self._loop_of(s))
        plain = (s for s in moving if not _with_role(s, "model"))
        return [s for s in plain if not _assigns_a_constant(s.node)]

    def _with_optimizer(
        self, core: list[Statement], work: list[Statement], loops: list[ast.AST]
    ) -> list[Statement]:
        places = [index for index, statement in enumerate(self._ran) if statement in core]
        outside = [i for i, s in enumerate(self._ran) if s in work and i not in places]
        start = max((i for i in outside if i < places[0]), default=-1)
        end = min((i for i in outside if i > places[-1]), default=len(self._ran))

        passes = [statement for statement in core if _with_role(statement, "backward")]
        updates = (s for s in self._ran if optimizes(s) or updates_by_hand(s))
        only_accumulates = not any(self._loop_of(statement) in loops for statement in updates)
        if (trains := bool(passes)) and (only_accumulates or not any(map(self._loop_of, passes))):
            loops = []  # they are within one step, as one over time or over micro-batches is

        def belongs(index: int, statement: Statement) -> bool:
            if index in places:
                return True
            loop = self._loop_of(statement)
            if isinstance(loop, ast.For) and loop not in loops and _steps_each(loop, statement):
                loop = None
            if trains and start < index < end and updates_by_hand(statement):
                return not loops or loop in loops  # its own loop may be over the weights
            if not start < index < end or not optimizes(statement) or (loop and loop not in loops):
                return False
            zeroes = any(called_name(site.node) == "zero_grad" for site in statement.calls)
            return loop is not None or (not loops and (index > places[0] or zeroes))

        return [statement for index, statement in enumerate(self._ran) if belongs(index, statement)]

    def _ambiguous(self, sites: list[CallSite]) -> StepError:
        names = list(dict.fromkeys(self._cell.text(site.node.func) for site in sites))
        return StepError(
            f"The {Asked.subject()} calls {' and '.join(names)} apart from each other, so there is "
            "no telling which to compile. Name one:\n\n"
            + Asked.example(flags=["--module", names[-1]], before=self._cell.text(sites[-1].node))
        )

    def _without_model(self, defines_model: bool) -> Choice | None:
        """The last function call or tensor expression that is more than a look at a result."""
        best: Statement | None = None
        for statement in self._ran:
            if defines_model and not isinstance(statement.node, ast.Expr):
                continue  # it prepares the model's input
            if _weight(statement) and not _only_looks(statement, best):
                best = statement
        if best is None and not defines_model:  # it makes its own inputs, and works on them
            busy = [s for s in self._ran if s.gives_tensor and _operations(s) > 1]
            best = busy[-1] if busy else None
        if best is None:
            return None
        if functions := _functions(best):
            inner = [p for site in functions for a in site.node.args for p in ast.walk(a)]
            outermost = [site for site in functions if site.node not in inner]
            return self._around([best], outermost)
        return self._around([best], [], _tensor_expression(best))


def _functions(statement: Statement) -> list[CallSite]:
    """Calls that work on tensors, as opposed to those that make, show or check them."""
    bare = isinstance(statement.node, ast.Expr)
    return [
        site
        for site in _with_role(statement, "function")
        if (site.takes_tensor and site.gives_tensor) or (bare and site.node is _value(statement))
    ]


def _value(statement: Statement) -> Any:
    return getattr(statement.node, "value", None)


def _tensor_expression(statement: Statement) -> ast.expr | None:
    """The statement's value, or what it prints, or what it calls ``backward`` on."""
    value = _value(statement)
    if isinstance(statement.node, ast.AugAssign):
        return None
    if statement.gives_tensor:
        return value  # type: ignore[no-any-return]
    if isinstance(value, ast.Call):
        if called_name(value) in ("backward", "item") and isinstance(value.func, ast.Attribute):
            return value.func.value
        if called_name(value) in ("print", "display") and len(value.args) == 1:
            return value.args[0]
    return None


def _weight(statement: Statement) -> int:
    """How much tensor work a statement holds: 0 for none, else about its number of ops."""
    if functions := _functions(statement):
        return 100 if any(site.gives_tensor for site in functions) else 2
    if not any(map(holds_tensor, statement.reads.values())):
        if not (isinstance(statement.node, ast.Expr) and statement.gives_tensor):
            return 0
    return _operations(statement)


def _operations(statement: Statement) -> int:
    expression = _tensor_expression(statement)
    if expression is None:
        return 0
    return sum(
        isinstance(part, _OPERATIONS)
        and not (isinstance(part, ast.Call) and called_name(part) in _NOT_WORK)
        for part in own_parts(expression)
    )


def _only_looks(statement: Statement, best: Statement | None) -> bool:
    if best is None:
        return False
    if _functions(statement) and _weight(statement) == 2:  # it returns nothing, as a plot does
        return best in _ancestry(statement) and _weight(best) >= 2
    follows = best in _ancestry(statement) and names_written(best.node)
    return bool(follows) and _weight(statement) < _weight(best)
