"""``brain-core export``, and the files that it writes: a plain state dict, as safetensors or by ``torch.save``."""

from __future__ import annotations

import contextlib
import json
import os
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

from brain_core.checkpoints.checksums import sync
from brain_core.checkpoints.encoding import read_state, write_state
from brain_core.checkpoints.errors import CheckpointError
from brain_core.extras import check_extra, import_extra
from brain_core.logs import some_of
from brain_core.paths import URL_ADVICE, is_url
from brain_core.shipping.weights import Weights, read_weights
from brain_core.tensors import is_dense
from brain_core.torch_private import VERSIONS

_SAFETENSORS = ".safetensors"
SUFFIXES = (_SAFETENSORS, ".pt")
# Our key in a file's metadata, which other readers ignore. It has ``left_out`` and ``modes``, as JSON.
_NOTES = "brain_core"


def export(run: Path, output: Path, name: str | None, min_key: str | None, max_key: str | None) -> str:
    """Write one module's best weights, and return what to tell the user. The file is whole or as it was."""
    if is_url(output):
        raise ValueError(f"The exported file must be in {URL_ADVICE}.")
    if output.suffix not in SUFFIXES or output.is_dir():
        raise ValueError(f"Cannot export to {output}. Name a file that ends in {' or '.join(SUFFIXES)}.")
    if output.suffix == _SAFETENSORS:
        check_extra("safetensors", "export")
    weights = read_weights(run, name, min_key, max_key)
    state = {**weights.state, **weights.averages}
    notes = {_NOTES: json.dumps({"left_out": weights.left_out, "modes": weights.modes})}
    draft = output.with_name(f".{output.name}.{os.getpid()}")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        if output.suffix == _SAFETENSORS:
            _write_safetensors(state, notes, draft)
        else:
            _write_torch(state, {**getattr(weights.state, VERSIONS), _NOTES: notes}, draft)
        sync(draft)
        draft.replace(output)
    except (OSError, RuntimeError) as error:  # torch.save buries a failed write under an error of its own.
        raise OSError(f"Cannot write {output}: {error.__context__ or error}. Choose another place.") from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
    return "\n".join([f"Wrote {output}: {weights.origin}.", *_caveats(weights)])


def read_file(path: Path) -> Weights:
    """Read an exported file, or any other state dict in one of the two formats."""
    if not path.is_file():
        raise CheckpointError(f"{path} does not exist. Name an exported file, a checkpoint or a run's folder.")
    safetensors = import_extra("safetensors", "export") if path.suffix == _SAFETENSORS else None
    try:
        if safetensors is not None:
            with safetensors.safe_open(path, "pt") as file:
                state = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
                notes = file.metadata() or {}
        else:
            state = read_state(path)
            notes = getattr(state, VERSIONS, {}).get(_NOTES, {})
        if not isinstance(state, dict):
            raise TypeError(f"It holds a {type(state).__name__}.")
    except Exception as error:  # safetensors has an error class of its own.
        raise CheckpointError(
            f"{path} is damaged, or is no state dict that loads without running pickled code. Export it again."
        ) from error
    return Weights(state, f"the weights in {path}", **json.loads(notes.get(_NOTES, "{}")))


def _write_torch(state: dict[str, Any], metadata: dict[str, Any], path: Path) -> None:
    ordered = OrderedDict(state)
    setattr(ordered, VERSIONS, metadata)
    write_state(ordered, path)


def _write_safetensors(state: dict[str, Any], notes: dict[str, str], path: Path) -> None:
    """The format cannot share memory. A tied weight is written under each key, so that a strict load finds all."""
    tensors = {}
    storages = set()
    for key, value in state.items():
        if not isinstance(value, torch.Tensor) or not is_dense(value):
            raise ValueError(f"safetensors holds only dense tensors, which {key!r} is not. Export to a .pt file.")
        storage = value.untyped_storage().data_ptr()
        tensors[key] = (value.clone() if storage in storages else value).contiguous()
        storages.add(storage)
    path.touch()
    mode = path.stat().st_mode
    try:
        import_extra("safetensors.torch", "export").save_file(tensors, path, {"format": "pt", **notes})
    except KeyError as error:
        raise ValueError(f"safetensors cannot hold the dtype {error}. Export to a .pt file.") from error
    except import_extra("safetensors", "export").SafetensorError as error:
        raise OSError(str(error)) from None
    path.chmod(mode)  # Some releases leave the file readable by its owner alone.


def _caveats(weights: Weights) -> list[str]:
    caveats = []
    if frozen := list(weights.left_out):
        caveats.append(
            f"The run saved with skip_frozen, so the file leaves out {len(frozen)} frozen weight(s): "
            f"{some_of(frozen)}. Build the base model that the run began with, and load the file with strict=False."
        )
    if in_eval := [key or "the module" for key, training in weights.modes.items() if not training]:
        advice = "use load_weights instead of this file" if weights.averages else "call eval() before you load the file"
        caveats.append(
            f"Saved in eval mode, with a train() of its own: {some_of(in_eval)}. If that method changes weights, as "
            f"one that merges an adapter does, {advice}."
        )
    return caveats
