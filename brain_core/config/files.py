"""The text of a hparams file, however it was saved and whatever the locale."""

import json
import os
from pathlib import Path

from brain_core.config.errors import HparamsError, nearest
from brain_core.config.limits import MAX_BYTES


def read_text(path: Path, where: str) -> str:
    """Decode the file, with plain line ends. ``where`` opens the message if it cannot be opened."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        match = nearest(path.name, os.listdir(path.parent) if path.parent.is_dir() else ())
        fix = f"Did you mean {path.with_name(match)}?" if match else "Check the path."
        raise HparamsError(f"{where}: there is no file {path.absolute()}. {fix}") from None
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise HparamsError(f"{where}: cannot be read ({reason}). Name a readable YAML file.") from None
    if len(data) > MAX_BYTES:
        raise HparamsError(
            f"{path}: the file is over the limit of {MAX_BYTES // 1024} KiB. "
            "Keep data in a file of its own, and give its path here."
        )
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise HparamsError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:
        raise HparamsError(f"{path}: this is not UTF-8 text (it has NUL bytes). Save the file as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
