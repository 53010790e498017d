"""``compile-magic doctor``: compile a tiny function on each device, and say what is missing."""

from __future__ import annotations

import argparse
import importlib.metadata
import os
import platform
import shutil
import sys
import sysconfig
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from compile_magic import __version__
from compile_magic.cli.for_programs import Answer, add_json_flag
from compile_magic.settings import Settings

SUMMARY = "Check the installation by compiling a tiny function on each device."

_COMPILERS = {
    "darwin": ("clang++", "xcode-select --install"),
    "win32": ("cl", "Visual Studio's C++ build tools, then use their developer prompt"),
}
_LINUX_COMPILER = ("g++", "apt install g++, or dnf install gcc-c++")


@dataclass(frozen=True)
class Diagnosis:
    state: Literal["ok", "note", "FAIL"]
    subject: str
    text: str


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _compiler() -> Diagnosis:
    usual, source = _COMPILERS.get(sys.platform, _LINUX_COMPILER)
    chosen = os.environ.get("CXX")
    if found := shutil.which(chosen or usual):
        return Diagnosis("ok", "C++ compiler", found)
    if chosen:
        text = f"CXX is {chosen!r}, which is no command. Unset it, or install one: {source}."
    else:
        text = f"No {usual} is on the path. Install it: {source}."
    return Diagnosis("FAIL", "C++ compiler", text)


def _headers() -> Diagnosis:
    # Debian's default scheme names /usr/local, and its headers are under /usr.
    folders = [sysconfig.get_path("include"), sysconfig.get_config_var("INCLUDEPY") or ""]
    for folder in folders:
        if Path(folder, "Python.h").is_file():
            return Diagnosis("ok", "Python headers", folder)
    package = f"python{sys.version_info.major}.{sys.version_info.minor}"
    advice = f"Install them: apt install {package}-dev, or dnf install {package}-devel."
    return Diagnosis("FAIL", "Python headers", f"No Python.h is in {folders[0]}. {advice}")


def _triton() -> Diagnosis:
    try:
        import triton
    except ImportError as error:
        package = "triton-windows" if sys.platform == "win32" else "--force-reinstall torch"
        text = f"GPU kernels need it ({error}). Get the one that fits: pip install {package}."
        return Diagnosis("FAIL", "Triton", text)
    return Diagnosis("ok", "Triton", triton.__version__)


def _front_ends() -> Iterator[Diagnosis]:
    from compile_magic.render.page import BUNDLE_PATH

    if BUNDLE_PATH.is_file():
        yield Diagnosis("ok", "Viewer", "built")
    else:
        text = "Not built, so there is no panel or .html page. Run: npm ci && npm run build."
        yield Diagnosis("note", "Viewer", text)
    for package, use in (
        ("jupyterlab", "the side panel"),
        ("onnxruntime", "--export PATH.onnx, with onnx and onnxscript"),
        ("timm", "timm: models"),
        ("torchvision", "torchvision: models"),
        ("transformers", "hf: models"),
    ):
        version = _version(package)
        absent = f"Not installed. For {use}: pip install {package}."
        yield Diagnosis("ok" if version else "note", package, version or absent)


def _compiles_on(device: str) -> Diagnosis:
    import torch

    from compile_magic.backends.config import Config
    from compile_magic.benchmark.method import benchmark
    from compile_magic.errors import first_line
    from compile_magic.report.units import count, seconds
    from compile_magic.step.definition import call_step

    def sines(x: Any) -> Any:
        return torch.sin(x) + torch.cos(x)

    subject = f"Compile on {device}"
    try:
        # With empty caches, or an old result would hide a compiler that has since gone.
        settings = Settings(cold=True, repeat=1, profile=False)
        step = call_step("sines", sines, [torch.randn(1000, device=device)], {}, code="sines(x)")
        report = benchmark(step, settings, [Config()]).report
    except Exception as error:
        return Diagnosis("FAIL", subject, first_line(error))
    variant = report.variants[0]
    if variant.status != "ok":
        return Diagnosis("FAIL", subject, variant.error or variant.summary)
    made = f"{count(len(variant.kernels), 'kernel')} in {seconds(variant.compile_s or 0)}"
    return Diagnosis(
        "ok", subject, f"{report.environment.device_name}: {made}, and the answer matches"
    )


def checks() -> Iterator[Diagnosis]:
    """Check each part of the installation, the quick checks first."""
    system = f"{platform.system()} {platform.machine()}"
    yield Diagnosis(
        "ok", "compile-magic", f"{__version__}, Python {platform.python_version()}, {system}"
    )
    yield from _front_ends()
    yield _compiler()
    yield _headers()
    try:
        import torch
    except (ImportError, OSError) as error:
        yield Diagnosis("FAIL", "torch", f"It does not import ({error}). Run: pip install torch.")
        return
    yield Diagnosis("ok", "torch", str(torch.__version__))
    devices = ["cpu"]
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        devices += [f"{accelerator.type}:{i}" for i in range(torch.accelerator.device_count())]
        if accelerator.type in ("cuda", "xpu"):
            yield _triton()
    elif shutil.which("nvidia-smi"):
        text = (
            "An NVIDIA driver is installed, but torch sees no GPU. Check CUDA_VISIBLE_DEVICES, "
            "and install the build of torch that fits the driver, from pytorch.org."
        )
        yield Diagnosis("note", "GPU", text)
    else:
        yield Diagnosis("note", "GPU", "Torch finds none, so models run on the CPU.")
    yield from map(_compiles_on, devices)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_json_flag(parser)
    parser.epilog = "The exit status is 1 if anything fails."


def run(arguments: argparse.Namespace) -> Answer:
    found = []
    for check in checks():
        found.append(check)
        lead = f"{check.state:<5} {check.subject:<18} "
        if not arguments.json:
            print(lead + textwrap.indent(check.text, " " * len(lead)).lstrip(), flush=True)
    failed = [check.subject for check in found if check.state == "FAIL"]
    summary = f"To mend: {', '.join(failed)}." if failed else "torch.compile works here."
    if not arguments.json:
        print(f"\n{summary}")
    data = [{**vars(check), "state": check.state.lower()} for check in found]
    return Answer(int(bool(failed)), {"summary": summary, "passed": not failed, "checks": data})
