"""One description of the settings. Flags, help, completion, %config and the CLI derive from it."""

from compile_magic.settings.bench import Settings
from compile_magic.settings.show import ShowSettings

__all__ = ["Settings", "ShowSettings"]
