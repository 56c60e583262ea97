"""Optional dependencies: each belongs to an extra, and its absence is explained in one way."""

import importlib
import importlib.util
from types import ModuleType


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
