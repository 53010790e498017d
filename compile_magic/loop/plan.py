"""Read a loop's body: which of its statements are the step, and what each of the others does."""

from __future__ import annotations

import ast
import inspect
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from compile_magic.cell.choose import OPTIMIZING, changed_by_their_gradients
from compile_magic.cell.instrument import (
    LOOPS,
    SIMPLE,
    names_changed,
    names_read,
    names_written,
    own_parts,
)
from compile_magic.cell.needs import WAITS
from compile_magic.cell.recorder import is_users_code
from compile_magic.loop.places import spans, statements_in
from compile_magic.loop.preparing import buffer_makers, model_changers
from compile_magic.report.model import PartKind
from compile_magic.state.nested import tensors_in
from compile_magic.state.reach import names_in
from compile_magic.step.definition import is_state
from compile_magic.step.surroundings import called_name, value_of

_COPIES = ("to", "cuda", "xpu", "pin_memory", "type_as")


@dataclass
class Sighted:
    """The first lines of the statements under which each thing was seen."""

    models: set[int] = field(default_factory=set)
    training_models: set[int] = field(default_factory=set)
    backward: set[int] = field(default_factory=set)
    wanted: set[int] = field(default_factory=set)
    """Those that call the module which ``--module`` names."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    statements: list[ast.stmt]
    """The shortest run of statements that holds the step."""
    work: frozenset[int]
    """The lines of its calls of models, backward passes and optimizers."""
    fetches: Mapping[int, ast.Assign]
    """By line, the assignments among them that only fetch data."""
    kinds: Mapping[int, PartKind]
    """What each statement of the body does, by its line."""
    optimizes: bool
    is_carried: bool
    """Whether a pass feeds the model what the last pass gave, or calls another model."""
    copies_block: bool
    """Whether a copy to the device lacks ``non_blocking``."""

    @property
    def reads(self) -> set[str]:
        return {name for node in statements_in(self.statements) for name in names_read(node)}


def _calls(node: ast.stmt) -> list[ast.Call]:
    return [part for part in own_parts(node) if isinstance(part, ast.Call)]


def _is_optimizing(call: ast.Call, variables: Mapping[str, Any]) -> bool:
    if (name := called_name(call)) not in OPTIMIZING:
        return False
    if name not in ("step", "update"):
        return True
    owner = call.func.value if isinstance(call.func, ast.Attribute) else call.func
    return is_state(value_of(owner, variables)) or "optim" in ast.unparse(owner).lower()


def steps_an_optimizer(node: ast.stmt, variables: Mapping[str, Any]) -> bool:
    """Whether a statement does so itself, or calls a function of the user's that does."""
    for call in _calls(node):
        if called_name(call) == "step" and _is_optimizing(call, variables):
            return True
        callee = value_of(call.func, variables)
        if is_users_code(callee) and (code := getattr(callee, "__code__", None)):
            if "step" in (names := names_in(code)) and names & {"zero_grad", "backward"}:
                return True
    return False


def _assigned(node: ast.stmt) -> set[str]:
    return names_written(node) | (names_changed(node) - {"self"})


def _makers(wanted: Iterable[ast.stmt], among: list[ast.stmt]) -> list[ast.stmt]:
    """The statements that assign what these read, and what those read in turn."""
    found: list[ast.stmt] = []
    todo = list(wanted)
    while todo:
        read = names_read(todo.pop())
        new = [node for node in among if node not in found and read & _assigned(node)]
        found += new
        todo += new
    return found


def _with_live_names(
    every: list[ast.stmt], sources: Collection[int], renewed: set[str]
) -> dict[ast.stmt, set[str]]:
    """For each statement, the names that hold a model's results as it starts a later pass."""
    live: set[str] = set()
    found = {}
    for _ in range(2):
        live -= renewed
        for node in every:
            found[node] = set(live)
            if node.lineno in sources or live & names_read(node):
                live |= _assigned(node)
            else:
                live -= names_written(node)
    return found


def _run_around(body: list[ast.stmt], lines: Collection[int]) -> list[ast.stmt]:
    """The shortest run of statements with all of these lines. A ``with`` or a loop stays whole."""
    while True:
        holding = [i for i, node in enumerate(body) if any(n in spans(node) for n in lines)]
        body = body[holding[0] : holding[-1] + 1]
        if len(body) > 1 or isinstance(body[0], (*LOOPS, ast.With)):
            return body
        blocks = (getattr(body[0], name, None) for name in ("body", "orelse"))
        inner = [b for b in blocks if b and all(n in spans(b[0], b[-1]) for n in lines)]
        if not inner:
            return body
        body = inner[0]


def _reads_a_weight(node: ast.stmt, variables: Mapping[str, Any]) -> bool:
    held = tensors_in([variables.get(name) for name in names_read(node)])
    return isinstance(node, ast.Assign) and any(tensor.requires_grad for tensor in held)


def _is_fetch(node: ast.stmt, variables: Mapping[str, Any]) -> bool:
    if not isinstance(node, ast.Assign) or len(node.targets) > 1:
        return False
    target = node.targets[0]
    names = target.elts if isinstance(target, ast.Tuple | ast.List) else [target]
    callees = (value_of(call.func, variables) for call in _calls(node))
    fetches = any(c is next or (is_users_code(c) and inspect.isroutine(c)) for c in callees)
    return fetches and all(isinstance(name, ast.Name) for name in names)


def _waits(node: ast.stmt, live: set[str]) -> bool:
    return any(
        called_name(call) == "synchronize"
        or (called_name(call) in (*WAITS, "print") and bool(names_read(call) & live))
        for call in _calls(node)
    ) or (isinstance(node, ast.If | ast.Assert) and bool(names_read(node) & live))


def _model_calls(node: ast.stmt, variables: Mapping[str, Any]) -> Iterator[ast.Call]:
    def runs_a_model(call: ast.Call) -> bool:
        callee = value_of(call.func, variables)
        owners = callee, getattr(callee, "__self__", None)
        return is_users_code(callee) or any(isinstance(o, torch.nn.Module) for o in owners)

    yield from list(filter(runs_a_model, _calls(node))) or _calls(node)


def plan_of(owner: Any, sighted: Sighted, variables: Mapping[str, Any]) -> Plan | None:
    """``owner`` is a loop or a function. None if no model or backward pass was seen in its body."""
    every = list(statements_in(owner.body))
    calling = [node for node in every if _calls(node)]
    backward = [node for node in calling if node.lineno in sighted.backward]
    models = [node for node in calling if node.lineno in sighted.models]
    work = models
    if backward:  # a model that feeds no gradient, and is not in training, is evaluation
        branches = [spans(node) for node in every if isinstance(node, ast.If)]
        asides = [own for own in branches if not any(node.lineno in own for node in backward)]
        training = (node for node in models if node.lineno in sighted.training_models)
        work = [*backward, *(n for n in training if not any(n.lineno in own for own in asides))]
        makers = _makers(work, every)
        work += [node for node in makers if node in models]
        if not models:  # its weights are plain tensors
            work += [node for node in makers if _reads_a_weight(node, variables)]
    if not work:
        return None
    renewed = names_written(owner) if isinstance(owner, ast.For) else set()
    live = _with_live_names(every, {node.lineno for node in work}, renewed)
    first = min(node.lineno for node in work)
    for node in calling:
        names = {called_name(call) for call in _calls(node)}
        optimizes = any(_is_optimizing(call, variables) for call in _calls(node))
        optimizes &= bool(backward) and (node.lineno > first or "zero_grad" in names)
        if optimizes or ("grad" in names and live[node] & names_read(node)):
            work = [*work, node]
    by_hand = [node for node in every if backward and changed_by_their_gradients(node)]
    lines = frozenset(node.lineno for node in (*work, *by_hand))
    to_the_loss = _makers(backward, every)
    writers = [n for n in to_the_loss if n.lineno in lines or live[n] & names_read(n)]
    more = buffer_makers(to_the_loss, writers)
    if backward:
        more += model_changers(
            owner.body, _run_around(owner.body, lines), sighted.models, variables
        )
    statements = _run_around(owner.body, {*lines, *(node.lineno for node in more)})
    inside = list(statements_in(statements))
    feeding = _makers(inside, [node for node in every if isinstance(node, SIMPLE)])
    kinds: dict[int, PartKind] = {}
    fetches: dict[int, Any] = {}
    copies: list[ast.Call] = []
    for node in every:
        is_live = bool(live[node] & names_read(node))
        own_copies = [call for call in _calls(node) if called_name(call) in _COPIES]
        kind: PartKind = "step" if node in inside else "other"
        if node.lineno in lines:
            kind = "step"
        elif _waits(node, live[node]):
            kind = "wait"
        elif not is_live and node in feeding and _is_fetch(node, variables):
            kind = "data"
            fetches |= {node.lineno: node} if node in inside else {}
        elif not is_live and own_copies:
            kind, copies = "copy", copies + own_copies
        elif not is_live and node in feeding and node not in inside:
            is_work = any(isinstance(part, ast.Call | ast.Subscript) for part in own_parts(node))
            kind = "data" if is_work else "other"
        kinds[node.lineno] = kind
    if isinstance(owner, ast.For) and not re.search(r"(range|count)\(", ast.unparse(owner.iter)):
        kinds.setdefault(owner.lineno, "data")
    model_calls = [(n, call) for n in work if n in models for call in _model_calls(n, variables)]
    return Plan(
        statements=statements,
        work=lines,
        fetches=fetches,
        kinds=kinds,
        optimizes=bool(by_hand) or any(steps_an_optimizer(node, variables) for node in calling),
        is_carried=any(
            names_read(call.func) & renewed or (n.lineno == first and names_read(call) & live[n])
            for n, call in model_calls
        ),
        copies_block=any(all(k.arg != "non_blocking" for k in call.keywords) for call in copies),
    )
