"""Build a named model, and the step that runs it on random inputs."""

from __future__ import annotations

import importlib.util
import inspect
from dataclasses import dataclass
from typing import Any

import torch

from compile_magic.errors import CompileMagicError, SettingsError, StepError, first_line, unknown
from compile_magic.models import huggingface
from compile_magic.models.spec import FAMILIES, ModelSpec, Setup
from compile_magic.state.modes import Modes
from compile_magic.step.definition import Step, call_step

_USUAL_SIDE = 224
_VIDEO_FRAMES = 16


def device_of(name: str | None) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name is None:
        return accelerator or torch.device("cpu")
    count = torch.accelerator.device_count() if accelerator else 0
    present = ["cpu", *(f"{accelerator.type}:{i}" for i in range(count) if accelerator)]
    if name not in present and f"{name}:0" not in present:
        raise SettingsError(f"Torch finds no device {name!r}. Choose from: {', '.join(present)}.")
    return torch.device(name)


def _timm(name: str, *, pretrained: bool) -> Any:
    import timm

    if ":" not in name and not timm.is_model(name):
        raise SettingsError(unknown("timm model", name, timm.list_models()))
    return timm.create_model(name, pretrained=pretrained)


def _torchvision(name: str, *, pretrained: bool) -> Any:
    from torchvision import models

    if name.lower() not in models.list_models():
        raise SettingsError(unknown("torchvision model", name, models.list_models()))
    if pretrained:
        return models.get_model(name, weights="DEFAULT")
    has_backbone = (
        "weights_backbone" in inspect.signature(models.get_model_builder(name)).parameters
    )
    return models.get_model(name, **({"weights_backbone": None} if has_backbone else {}))


_BUILDERS = {"hf": huggingface.build, "timm": _timm, "torchvision": _torchvision}


def _wake_zero_weights(model: torch.nn.Module) -> None:
    """Randomise all-zero weights, as in heads and residual branches, which would hide errors."""
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith("weight") and not weight.any():
                weight.normal_(std=0.02)


@dataclass(frozen=True)
class Built:
    model: Any
    setup: Setup
    weights: str
    """Which weights the model has: ``pretrained`` or ``random``."""
    notes: list[str]

    def _pictures(self, spec: ModelSpec) -> list[torch.Tensor]:
        home, batch = type(self.model).__module__, spec.batch_size or 1
        usual = getattr(self.model, "image_size", 299 if "inception" in home else _USUAL_SIDE)
        own = getattr(self.model, "pretrained_cfg", {}).get("input_size", (3, usual, usual))
        channels, *sides = own
        sides = [spec.image_size] * 2 if spec.image_size else sides
        frames = [_VIDEO_FRAMES] if ".video." in home else []
        count = 2 if ".optical_flow." in home else 1
        return [torch.randn(batch, channels, *frames, *sides) for _ in range(count)]

    def inputs(self, spec: ModelSpec, *, train: bool) -> tuple[list[Any], dict[str, Any]]:
        """The model's positional and keyword inputs: random, but the same on every run."""
        device, dtype = device_of(self.setup.device), getattr(torch, self.setup.dtype)

        def placed(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(device, dtype if tensor.is_floating_point() else None)

        torch.manual_seed(0)
        if spec.source == "hf":
            named = huggingface.inputs_for(self.model, spec, train=train)
            return [], {key: placed(value) for key, value in named.items()}
        return list(map(placed, self._pictures(spec))), {}

    def step(self, spec: ModelSpec, *, train: bool) -> tuple[Step, str]:
        """Return the step (a forward call, with backward if ``train``) and its input's shape."""
        args, kwargs = self.inputs(spec, train=train)
        model = self.model.train(train and ".detection." not in type(self.model).__module__)
        shape = "×".join(map(str, next(iter(args or kwargs.values())).shape))
        names = {"model": model, **({"inputs": kwargs} if kwargs else {"x": args[0]})}
        code = "model(**inputs)" if kwargs else "model(x)"
        modes = Modes.current().changed(grad=train)
        try:  # here a size that the model refuses can still be named as the cause
            with torch.no_grad():
                model(*args, **kwargs)
        except Exception as error:
            raise StepError(
                f"{spec} fails on an input of {shape}, before any compiling ({first_line(error)}). "
                "Try another --batch-size, --image-size, --seq-len or --dtype."
            ) from error
        details = {"names": names, "modes": modes, "notes": self.notes}
        return call_step("model", model, args, kwargs, code=code, **details), shape


def build(spec: ModelSpec, setup: Setup) -> Built:
    """Build a model, with random weights unless pretrained ones are asked for and can be had."""
    device, package = device_of(setup.device), FAMILIES[spec.source]
    if importlib.util.find_spec(package) is None:
        raise SettingsError(f"{spec} needs {package}. Run: pip install {package}")
    model, notes = None, []
    torch.manual_seed(0)
    try:
        model = _BUILDERS[spec.source](spec.name, pretrained=True) if setup.pretrained else None
    except CompileMagicError:
        raise
    except Exception as error:  # each library has its own kinds for a failed download
        notes.append(f"The weights could not be fetched ({first_line(error)}), so they are random.")
    weights = "random" if model is None else "pretrained"
    try:
        if model is None:
            model = _BUILDERS[spec.source](spec.name, pretrained=False)
            _wake_zero_weights(model)
        return Built(model.to(device, getattr(torch, setup.dtype)), setup, weights, notes)
    except CompileMagicError:
        raise
    except Exception as error:
        advice = "Check the name, or build it in a script.py."
        raise StepError(f"{spec} could not be built ({first_line(error)}). {advice}") from error
