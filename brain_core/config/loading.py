"""Load a hparams file from Python, with overrides."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from brain_core.config.document import Document
from brain_core.config.errors import HparamsError
from brain_core.config.overrides import apply_overrides
from brain_core.config.parsing import parse_file
from brain_core.options import OPTION_FIELDS


def load_hparams(path: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Load a HyperPyYAML file and build its objects. Like a script, the file can run any code.

    If the file has a whole number under ``seed``, every random number generator is seeded with it first. To seed from
    another key, put ``__set_seed: !apply:brain_core.seed_everything [!ref <my_seed>]`` above the models.

    ``device`` is not checked, so a GPU run's file loads anywhere.

    Args:
        path: The YAML file.
        overrides: New values by key, as in ``{"lr": 0.1, "model.dropout": 0.2}``. Text is read as on the
            command line; paths become text, and NumPy values plain ones.

    Raises:
        HparamsError: The file or an override has a mistake.
    """
    overrides = {} if overrides is None else overrides
    if not isinstance(path, str | os.PathLike):
        raise HparamsError(f"load_hparams takes the path of a YAML file, but got a {type(path).__name__}.")
    if not isinstance(overrides, Mapping) or not all(isinstance(key, str) for key in overrides):
        raise HparamsError("overrides must be a dict with text keys, as in {'model.dropout': 0.2}.")
    written = parse_file(Path(path))
    apply_overrides(written, overrides, flags=False)
    document = Document(written)
    # The saved file of a run on a GPU must load on a machine without one.
    document.run_options(name for name in OPTION_FIELDS if name != "device" or name in overrides)
    return document.build()
