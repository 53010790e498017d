"""Dynamo's graph breaks, failed guards and errors, each in a sentence with the usual fix."""

from __future__ import annotations

import linecache
import re
from dataclasses import dataclass, replace

from compile_magic.compiler.captured import OUTSIDE_CALL, Break, Position
from compile_magic.compiler.positions import is_plumbing, position_in, user_position_in
from compile_magic.explain.secrets import without_compared_strings
from compile_magic.runtime.user_code import is_users

_BREAKS = (
    (
        OUTSIDE_CALL,
        "A call that works with a file, a connection, a process or a queue cannot go in a graph.",
        "Move the call out of the model.",
    ),
    (
        r"Data-dependent (branching|jump)",
        "Python branches on a tensor's value, which is not known while compiling.",
        "Compute both sides and pick with torch.where, or use torch.cond.",
    ),
    (
        r"\.item\(\)|`item`|tolist|Tensor\.item",
        "A tensor's value is taken into Python, as .item() and .tolist() do.",
        "Keep it a tensor, or move the call out of the model.",
    ),
    (
        r"builtin `print`|builtin print|BuiltinVariable\(print\)|[Ll]ogg(ing|er)",
        "A print or a log call cannot go in a graph.",
        "Remove it, or move it out of the model.",
    ),
    (
        r"RNN, GRU, (or )?LSTM",
        "Dynamo does not compile nn.RNN, nn.GRU or nn.LSTM.",
        "Leave it eager, since it already runs as one library call, or compile what is around it.",
    ),
    (
        r"[Dd]ynamic shape operator",
        "The shape of a result depends on the data, as with nonzero or a boolean mask.",
        "Use torch.where or a fixed size, or pass --fullgraph, which traces such shapes.",
    ),
    (
        r"(Tensor\.|intermediate with )requires_grad|requires_grad_\(\) intermediate",
        "A tensor is made to require a gradient, and torch ends the graph there.",
        "What follows is a graph of its own. To have one, set that before the compiled call.",
    ),
    (
        r"torch\._dynamo\.graph_break\(\)",
        "The code asks for a graph break.",
        "Remove the call to graph_break().",
    ),
    (
        r"torch\.compiler\.disable",
        "The function is marked with torch.compiler.disable.",
        "Remove the mark, if the function can be compiled.",
    ),
    (
        r"[Rr]ecompile[ _]limit",
        "The function was recompiled so often that torch gave up, and now runs it eagerly.",
        "Make what varies a tensor, pad to a few shapes, or pass --dynamic.",
    ),
)

_IN_LIBRARIES = (
    (
        r"RNN, GRU, (or )?LSTM",
        "Leave it eager: it is one library call already. Time the layers around it with --module.",
    ),
    (
        r"torchvision[/\\](models[/\\]detection|ops)",
        "Detection picks boxes by their values, which no graph can hold. Compile the backbone "
        "alone, as with --module model.backbone.",
    ),
    (
        r"ao[/\\]nn[/\\]quantized|[Qq]uantized\W+linear|PackedParams",
        "The layers that quantize_dynamic makes cannot be compiled. Compile the model from before "
        "it, or quantize with torchao.",
    ),
    (
        r"transformers[/\\]generation[/\\]",
        "The loop of generate cannot be compiled. Call generate in the cell itself, so that only "
        "the model's forward is.",
    ),
)
_IN_ANY_LIBRARY = (
    "The line is a library's, so there is nothing of yours to rewrite. Leave it, or time a part "
    "without it, with --module."
)

_OPTIMIZERS_OWN = re.compile(
    r"user code at \S*torch[/\\]optim[/\\]optimizer\.py"
    r"|`\w+\.step` in file `\S*torch.optim|in _use_grad\b"
)
_LAYERS = re.compile(r"torch[/\\]nn[/\\]modules[/\\](?!module\.|container\.)")
_IN_A_LAYER = "It comes of how that layer was made or called. Try other arguments, or leave it."

_SIZES = r"size mismatch|\.size\(\)|stride mismatch"
_DYNAMIC_ALREADY = (
    "Even dynamic shapes fix a size that is 1, or that equals another. Pad the inputs to one shape."
)
_GUARDS = (
    (_SIZES, "Pass --dynamic, or pad the inputs to one shape."),
    (r"len\(|LENGTH", "A list or cache grows. Keep it out of the model, or give it a fixed size."),
    (
        r"requires_grad|grad_mode|GLOBAL_STATE",
        "That is normal for a model that runs both with and without gradients or autocast. Each "
        "way is compiled once, and nothing needs mending.",
    ),
    (
        r"torch_function_mode_stack",
        "A torch function mode was on for some calls, as under `with torch.device`, or in a "
        "graphed step that makes a tensor from a number. Each way is compiled once, and nothing "
        "needs mending.",
    ),
    (r"dtype mismatch|dispatch key", "Give the inputs one dtype and device."),
    (r" == ", "A Python value changes between calls. Make it a tensor, or keep it fixed."),
)

_FIXES = (
    (
        r"InvalidCxxCompiler|No working C\+\+ compiler|Compiler: \S+ is not found",
        "Inductor needs a C++ compiler. Install one (apt install g++, xcode-select --install, or "
        "Visual Studio's build tools), and check that CXX, if set, points to it.",
    ),
    (r"Python\.h", "Install Python's headers, for example: apt install python3-dev."),
    (r"TritonMissing|working triton", "Install the Triton that belongs to this torch."),
    (r"out of memory|OutOfMemory", "Try a smaller batch, or a mode without CUDA graphs."),
    (
        r"overwritten by a subsequent run",
        "An output of a CUDA graph is used after the next call. Clone it, use a static cache, "
        "or choose a mode without CUDA graphs.",
    ),
    (
        r"Constraints violated|ConstraintViolation",
        "That line fixes a size which is marked dynamic. Rewrite it for any size, or use "
        "torch._dynamo.maybe_mark_dynamic.",
    ),
    (r"No module named|ImportError", "Install the package that this backend needs."),
)


@dataclass(frozen=True)
class Explained:
    reason: str
    hint: str
    position: Position | None


def _layer_in(text: str) -> str | None:
    """The built-in layer whose own code a graph break is in, such as ``BatchNorm``."""
    stack = re.split(r"User code traceback:|from user code:", text)[-1].strip()
    frames = re.findall(r'File "(.+?)", line (\d+)', re.split(r"\n\n|Traceback \(most", stack)[0])
    for file, line in reversed(frames):
        if not is_plumbing(file):
            break
        if _LAYERS.search(file):
            above = "".join(linecache.getlines(file)[: int(line)])
            return next(reversed(re.findall(r"^class _?(\w+)", above, re.M)), None)
    return None


def explain_break(event: Break) -> Explained:
    """Explain a graph break of Dynamo's. Only for the user's own line is a rewrite suggested."""
    found = _read_break(event)
    for pattern, hint in _IN_LIBRARIES:
        if re.search(pattern, event.text):
            return replace(found, hint=hint)
    if _OPTIMIZERS_OWN.search(event.text):
        return replace(
            found, reason="Torch always breaks the graph at an optimizer's step.", hint=""
        )
    if layer := _layer_in(event.text):
        hint = "Give it a number for `momentum`." if layer == "BatchNorm" else _IN_A_LAYER
        return replace(found, reason=f"It is inside torch's own {layer}. {found.reason}", hint=hint)
    if found.position is None or is_users(found.position[0]) or "ecompile" in found.reason:
        return found
    return replace(found, hint=_IN_ANY_LIBRARY)


def _read_break(event: Break) -> Explained:
    said, _, stack = re.split(r"(User code traceback:|from user code:|\Z)", event.text, maxsplit=1)
    position = position_in(re.split(r"\n\n|Traceback \(most", stack.strip())[0])
    if position is None and (found := re.search(r"user code at (.+):(\d+)", said)):
        position = None if is_plumbing(found[1]) else (found[1], int(found[2]))
    position = position or event.caller
    gist = " ".join(
        line for line in said.splitlines() if not re.match(r"\s*(Hint|#|Graph break in user)", line)
    )
    for pattern, reason, hint in _BREAKS:
        if re.search(pattern, gist):
            return Explained(reason, hint, position)
    explanation = re.search(r"Explanation: (.+)", said) or re.search(r"Reason: (.+)", said)
    sentence = (explanation[1] if explanation else said.strip().partition("\n")[0]).strip()
    advice = re.search(r"Hint: (.+)", said)
    return Explained(
        sentence.partition(". ")[0].rstrip(".")[:300] + ".",
        advice[1].strip()[:300] if advice else "Move this code out of the model.",
        position,
    )


def explain_guard(text: str, *, dynamic: bool = False) -> Explained:
    """Explain the first failed guard in a recompile message, which is the latest compile's."""
    found = re.search(r"^[\s\"\[-]*\d+/\d+: (.+)", text, re.M)
    guard = found[1] if found else text.strip().partition("\n")[0]
    guard, _, comment = guard.partition("  # ")
    where = re.search(r"# (\S+):(\d+) in ", "# " + comment)
    hints = ([(_SIZES, _DYNAMIC_ALREADY)] if dynamic else []) + list(_GUARDS)
    hint = next((hint for pattern, hint in hints if re.search(pattern, guard)), "")
    guard = without_compared_strings(guard.strip('", \t'))
    return Explained(guard[:300], hint, where and (where[1], int(where[2])))


def _traced_error(text: str) -> list[str]:
    """Extract a traced op's own error, which Dynamo gives last, after all of its arguments."""
    call = text.partition("Dynamo failed to run FX node with fake tensors: ")[2].partition("\n")[0]
    found = re.fullmatch(r"(\w+)\(['\"](.*)['\"]\)", call.rpartition("): got ")[2].strip())
    return [f"{found[1]} as Dynamo traced an op: {found[2][:300]}"] if found else []


def explain_failure(text: str) -> str:
    """A compiler's error in a few lines, and the usual fix."""
    text = re.split(r"\n\s*(Set TORCHDYNAMO_VERBOSE|Set TORCH_LOGS|You can suppress)", text)[0]
    lines = [line.strip()[:600] for line in text.splitlines() if line.strip()]
    built = [line for line in lines[3:] if "error:" in line]  # a C++ build's own complaint
    fix = [fix for pattern, fix in _FIXES if re.search(pattern, text)]
    said = [line for line in lines[: 1 if built else 3] if line != "User stack:"]
    position = user_position_in(text) if re.search("User stack:|from user code:", text) else None
    code = linecache.getline(*position).strip()[:300] if position else ""
    blamed = [f'File "{position[0]}", line {position[1]}: {code}'] if position else []
    return "\n".join([*(_traced_error(text) or said), *built[:2], *blamed, *fix[:1]])


def has_known_fix(text: str) -> bool:
    return any(re.search(pattern, text) for pattern, _ in _FIXES)
