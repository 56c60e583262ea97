"""The manifest: what one checkpoint folder holds. docs/checkpoint_format.md describes the format."""

from __future__ import annotations

import dataclasses
import json
import os
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np
import torch

from brain_core.checkpoints import speechbrain
from brain_core.checkpoints.checksums import Digest, digest
from brain_core.checkpoints.errors import CheckpointError, DamagedCheckpoint

FORMAT = 1
MANIFEST = "manifest.json"
PREFIX = "CKPT+"
#: The recoverable in which a Brain keeps the state that has no file of its own.
BRAIN = "brain"
#: The last good weights, for a trial after a resume.
REFERENCE = "brain_reference"


class Checkpoint(NamedTuple):
    """One saved checkpoint: its folder, its metadata, and the file of each recoverable."""

    path: Path
    meta: dict[str, Any]
    paramfiles: dict[str, Path]

    def __hash__(self) -> int:
        return hash(self.path)


@dataclasses.dataclass
class Manifest:
    """A checkpoint's description. SpeechBrain's checkpoints are read as format 0, which lists no files."""

    path: Path
    format: int
    name: str | None
    meta: dict[str, Any]
    recoverables: dict[str, dict[str, Any]]
    files: dict[str, Digest]

    @property
    def checkpoint(self) -> Checkpoint:
        paramfiles = {name: self.path / entry["path"] for name, entry in self.recoverables.items()}
        return Checkpoint(self.path, self.meta, paramfiles)

    @classmethod
    def read(cls, path: Path) -> Manifest:
        """Read a checkpoint's manifest, and check that its files are there and of the right size."""
        if speechbrain.wrote(path, path / MANIFEST):
            return cls._read_speechbrain(path)
        try:
            content = json.loads((path / MANIFEST).read_bytes())
            # The checksum comes first, since it vouches for the format's number.
            if (stated := content.pop("crc32", None)) not in (None, _crc32(content)):
                raise ValueError("it fails its checksum")
            if content["format"] > FORMAT:
                raise CheckpointError(
                    f"Checkpoint {path} has format {content['format']}, and this version of brain_core reads "
                    f"up to format {FORMAT}. Upgrade brain_core."
                )
            if stated is None:
                raise ValueError("it has no checksum")
            manifest = cls(path, **content)
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise _damaged(path, f"{MANIFEST} cannot be read ({error})", error) from error
        for name, expected in manifest.files.items():
            try:
                size = (path / name).stat().st_size
            except OSError as error:
                raise _damaged(path, f"{name} is missing", error) from error
            if size != expected["size"]:
                raise _damaged(path, f"{name} has {size} bytes instead of {expected['size']}")
        return manifest

    @classmethod
    def _read_speechbrain(cls, path: Path) -> Manifest:
        import yaml

        try:
            meta = yaml.safe_load((path / speechbrain.META).read_bytes())
            meta["unixtime"] = float(meta["unixtime"])
            files = sorted(path.glob(f"*{speechbrain.SUFFIX}"))
            entries = {file.stem: {"path": speechbrain.own_file(file).name} for file in files}
        except (OSError, ValueError, LookupError, TypeError, yaml.YAMLError) as error:
            raise _damaged(path, f"{speechbrain.META} must hold plain YAML with a unixtime ({error})") from error
        return cls(path, 0, path.name.removeprefix(PREFIX), meta, entries, {})

    def write(self) -> None:
        content = {name: value for name, value in vars(self).items() if name != "path"}
        (self.path / MANIFEST).write_text(json.dumps({**content, "crc32": _crc32(content)}, indent=1) + "\n")

    def verify(self, names: Iterable[str] | None = None) -> None:
        """Compare the named files, by default all, with their checksums."""
        for name in self.files if names is None else names:
            try:
                intact = digest(self.path / name) == self.files[name]
            except OSError as error:
                raise _damaged(self.path, f"{name} cannot be read ({error})", error) from error
            if not intact:
                raise _damaged(self.path, f"{name} fails its checksum")


def stated_checkpoint(path: Path) -> Checkpoint | None:
    """What a damaged checkpoint's manifest says of it, if that much can be read."""
    try:
        meta = json.loads((path / MANIFEST).read_bytes())["meta"]
        return Checkpoint(path, {**meta, "unixtime": float(meta["unixtime"])}, {})
    except (OSError, ValueError, LookupError, TypeError):
        return None


def plain_meta(meta: Mapping[str, Any]) -> dict[str, Any]:
    """The metadata as it will read back: tensors and NumPy values as numbers or lists, paths as text."""
    if not isinstance(meta, Mapping):
        raise CheckpointError(f"meta must be a dict such as {{'loss': 0.5}}, not {meta!r}.")
    plain: dict[str, Any] = {}
    for key, value in meta.items():
        try:
            plain |= json.loads(json.dumps({key: value}, default=_plain))
        except (TypeError, ValueError) as error:
            raise CheckpointError(f"Cannot save meta[{key!r}]: {error}. Use numbers, text, lists and dicts.") from error
    if not isinstance(plain.get("unixtime", 0), int | float):
        raise CheckpointError(f"meta['unixtime'] must be a number of seconds, not {plain['unixtime']!r}.")
    return plain


def _plain(value: object) -> object:
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"it holds a {type(value).__name__}")


def _crc32(content: object) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())


def _damaged(path: Path, reason: str, cause: Exception | None = None) -> CheckpointError:
    if isinstance(cause, PermissionError):  # It may well be intact, and to pass it over would lose its work.
        return CheckpointError(f"Checkpoint {path} cannot be read: {cause}. Change its permissions.")
    if not os.path.lexists(path):
        return DamagedCheckpoint(f"Checkpoint {path} is not there. It has been deleted or moved.")
    return DamagedCheckpoint(f"Checkpoint {path} is damaged: {reason}.")
