"""The settings of a benchmark."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from compile_magic.errors import SettingsError
from compile_magic.settings.backends import OWN_BACKENDS, traits_of
from compile_magic.settings.flags import flags_of, parse_values, setting
from compile_magic.settings.values import (
    MODES,
    PRECISIONS,
    STAGES,
    Backend,
    MemoryLimit,
    Swept,
    parse_backends,
    parse_count,
    parse_export,
    parse_fraction,
    parse_identifier,
    parse_implementations,
    parse_memory,
    parse_modes,
    parse_number,
    parse_options,
    parse_patch,
    parse_precision,
    parse_stages,
    parse_sweep,
    parse_text,
    parse_texts,
)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What a run is asked to do. Make one with ``Settings.parse``."""

    backend: tuple[Backend, ...] = setting(
        ("inductor",),
        "The torch.compile backend, or a callable's name. A comma-separated list compares several.",
        parse_backends,
        metavar="NAME",
        choices=("inductor", "cudagraphs", "aot_eager", "eager", *OWN_BACKENDS),
        repeatable=True,
    )
    mode: tuple[str, ...] = setting(
        (),
        "Inductor's mode. A comma-separated list compares several.",
        parse_modes,
        metavar="MODE",
        choices=MODES,
        repeatable=True,
    )
    dynamic: bool | None = setting(
        None, "Compile for varying shapes from the start, or never.", negatable=True
    )
    fullgraph: bool = setting(False, "Fail on a graph break.", negatable=True)
    option: Mapping[str, Any] = setting(
        {},
        "An Inductor option; it overrides what the mode sets. May be repeated.",
        parse_options,
        metavar="KEY=VALUE",
        repeatable=True,
    )
    module: str | None = setting(
        None, "The module to compile.", parse_text, metavar="EXPR", notebook_only=True, one_run=True
    )
    inputs: str | None = setting(
        None,
        "Its inputs: a tensor, a tuple or a mapping.",
        parse_text,
        metavar="EXPR",
        notebook_only=True,
        one_run=True,
    )
    train: bool = setting(
        False, "Add a backward pass to a step that only runs forward.", one_run=True
    )
    precision: str | None = setting(
        None,
        "Run eager and compiled alike in TF32, or under autocast. It changes the answer.",
        parse_precision,
        metavar="NAME",
        choices=PRECISIONS,
    )
    sweep: Swept | None = setting(  # noqa: RUF009 (it returns a field)
        None,
        "Rerun for each value of a variable, as in batch=1,8,64.",
        parse_sweep,
        if_repeated="Only the last --sweep counts. For two variables, sweep one that holds tuples.",
        metavar="NAME=VALUES",
        one_run=True,
    )
    tune: bool = setting(False, "Search for the fastest correct configuration.", one_run=True)
    max_error: float | None = setting(
        None,
        "Let --tune change the answer, by at most this relative RMS error: 0.01 or 1%.",
        parse_fraction,
        metavar="E",
        one_run=True,
    )
    max_memory: MemoryLimit | None = setting(  # noqa: RUF009
        None,
        "Let --tune take only what fits in this peak memory: 20GB, or 80% of eager's.",
        parse_memory,
        metavar="SIZE",
        one_run=True,
    )
    export: str | None = setting(
        None,
        "Write and try the result: a module (.py), a package (.pt2), .onnx, or the caches (.bin).",
        parse_export,
        metavar="PATH",
        one_run=True,
    )
    patch: str | None = setting(
        None,
        "Write a diff that puts the result into your own files, for git apply.",
        parse_patch,
        metavar="PATH",
        notebook_only=True,
        one_run=True,
    )
    stop: bool = setting(
        False, "End the program once its step has been measured.", notebook_only=True, one_run=True
    )
    vs: tuple[str | Callable[..., Any], ...] = setting(
        (),
        "Another function or module in the target's place, eager and compiled. May be repeated.",
        parse_implementations,
        metavar="EXPR",
        repeatable=True,
        one_run=True,
    )
    locate: bool = setting(
        False,
        "On a wrong answer or a failed compile, find the line and a way round.",
        negatable=True,
    )
    use: tuple[str, ...] = setting(
        (),
        "Add a variant with this kernel of %%try_kernel in the original's place. May be repeated.",
        parse_texts,
        metavar="NAME",
        repeatable=True,
        notebook_only=True,
        one_run=True,
    )
    budget: float = setting(
        180.0,
        "The most time that --tune or --locate may take. 180 by default.",
        parse_number(zero=False),
        metavar="SECONDS",
    )
    compile_timeout: float = setting(
        1800.0,
        "The most time that one configuration may take to compile. 1,800 by default.",
        parse_number(zero=False),
        metavar="SECONDS",
    )
    warmup: int | None = setting(
        None, "Warm-up calls, after those that compile.", parse_count(0), metavar="N"
    )
    repeat: int | None = setting(None, "Timed samples of each.", parse_count(1), metavar="N")
    time: float | None = setting(
        None, "The most time to spend on timing.", parse_number(zero=False), metavar="SECONDS"
    )
    cold: bool = setting(False, "Compile with empty caches. Your own are kept.", negatable=True)
    rtol: float | None = setting(
        None, "The check's relative tolerance.", parse_number(zero=True), metavar="X"
    )
    atol: float | None = setting(
        None, "The check's absolute tolerance.", parse_number(zero=True), metavar="X"
    )
    random_check: bool = setting(
        True,
        "Where dropout hides the answer, compile again for the check alone. On by default.",
        negatable=True,
    )
    profile: bool = setting(
        True, "Time each kernel, line and module after the timing. On by default.", negatable=True
    )
    stage: tuple[str, ...] = setting(
        (),
        "Put these stages of the code in the report.",
        parse_stages,
        metavar="NAME",
        choices=STAGES,
        repeatable=True,
    )
    timeout: float = setting(
        60.0,
        "In a distributed run, how long a rank may be silent before the others give up.",
        parse_number(zero=False),
        metavar="SECONDS",
    )
    keep: str | None = setting(
        None,
        "Bind the fastest correct compiled module, warm, to NAME.",
        parse_identifier,
        metavar="NAME",
        notebook_only=True,
        one_run=True,
    )
    name: str | None = setting(
        None, "A label for the run.", parse_text, metavar="LABEL", one_run=True
    )
    save: str | None = setting(
        None, "Write the report as .json or .html.", parse_text, metavar="PATH", one_run=True
    )
    output: bool = setting(
        False,
        "Return the Report in place of the cell's value.",
        short="o",
        notebook_only=True,
        one_run=True,
    )
    full: bool = setting(False, "In a terminal, print the whole report.", negatable=True)
    quiet: bool = setting(False, "Display nothing.", short="q", one_run=True)

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Settings:
        """Check values that were typed as flags or passed as keywords. None means the default."""
        return cls(**parse_values(flags_of(cls), values))

    def __post_init__(self) -> None:
        if self.sweep and self.tune:
            raise SettingsError("--tune searches at one size. Use it or --sweep, not both.")
        if self.sweep and self.keep:
            raise SettingsError("A sweep has no one module to keep. Use --keep without --sweep.")
        if self.tune and self.backend != ("inductor",):
            raise SettingsError("--tune searches Inductor's settings. Leave out --backend.")
        uses_dynamo = all(traits_of(backend).uses_dynamo for backend in self.backend)
        if self.locate and (self.tune or self.sweep or not uses_dynamo):
            raise SettingsError(
                "--locate looks into torch.compile at one size. Leave out --tune, --sweep and jit."
            )
        for flag, value in (("--max-error", self.max_error), ("--max-memory", self.max_memory)):
            if value is not None and not self.tune:
                raise SettingsError(f"{flag} is a bound for the search. Add --tune.")
        if self.max_error is not None and self.precision is not None:
            raise SettingsError("--max-error chooses the precision. Leave out --precision.")
        if self.use and (self.tune or self.sweep or self.locate or self.export):
            raise SettingsError(
                "An edited kernel fits one compiled graph. Use --use without --tune, --sweep, "
                "--locate and --export."
            )
        if self.vs and (self.tune or self.locate or self.export):
            raise SettingsError(
                "--vs compares implementations. Use --tune, --locate or --export on the one that "
                "you choose."
            )
        if self.patch and (self.sweep or self.use):
            raise SettingsError("--patch needs one result to paste. Leave out --sweep and --use.")
        if self.export and self.sweep:
            raise SettingsError("A sweep has no one result to export. Leave out --sweep.")
        is_inductors = self.export and not self.export.lower().endswith(".onnx")
        if is_inductors and self.backend != ("inductor",):
            raise SettingsError("--export writes Inductor's code. Leave out --backend.")
