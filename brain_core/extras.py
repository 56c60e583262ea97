"""Libraries that a run may lack: those that come with an extra, and those that only the user imports."""

import importlib
import importlib.util
import sys
from types import ModuleType
from typing import Any


def imported(module: str, name: str) -> Any:
    """A name from `module`, or ``None`` unless the program has imported that, and so can have objects from it."""
    return getattr(sys.modules.get(module), name, None)


def check_extra(module: str, extra: str) -> None:
    """Raise an ``ImportError`` that names `extra` unless `module` is installed. Nothing is imported."""
    package = module.partition(".")[0]
    if importlib.util.find_spec(package) is None:
        raise ImportError(
            f"{package} is not installed. It comes with brain_core's {extra!r} extra: "
            f'run  pip install ".[{extra}]"  in your clone of brain_core.',
            name=package,
        )


def import_extra(module: str, extra: str) -> ModuleType:
    """Import `module`, or raise an ``ImportError`` that names the `extra` that provides it."""
    check_extra(module, extra)
    return importlib.import_module(module)
