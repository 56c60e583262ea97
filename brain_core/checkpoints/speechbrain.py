"""The files through which SpeechBrain and brain_core read each other's checkpoints.

SpeechBrain takes a folder for a checkpoint if it has a ``CKPT.yaml``, and loads each recoverable from ``NAME.ckpt``.
Where it could not read our form of one, that file has its form, and ours is in ``NAME.pt``.
"""

from __future__ import annotations

import json
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from brain_core.counters import EpochCounter
from brain_core.extras import imported

META = "CKPT.yaml"
SUFFIX = ".ckpt"
OWN_SUFFIX = ".pt"
_THEIR_HEADING = b"# yamllint disable"
_OUR_HEADING = b"# A copy for SpeechBrain. brain_core reads manifest.json.\n"
_POINTER = "# brain_core reads brain.pt.\n"


def write_meta(folder: Path, meta: Mapping[str, Any]) -> None:
    """Have SpeechBrain find the checkpoint."""
    try:
        import yaml

        text = yaml.safe_dump(dict(meta))
    except ImportError:  # PyYAML comes with HyperPyYAML, which a Brain does not need. YAML parsers read JSON too.
        text = json.dumps(dict(meta))
    (folder / META).write_bytes(_OUR_HEADING + text.encode())


def wrote(folder: Path, manifest: Path) -> bool:
    """Whether SpeechBrain wrote the checkpoint. It saves a name again in place, and so may leave our manifest."""
    try:
        text = (folder / META).read_bytes()
    except OSError:
        return os.path.exists(folder / META) and not os.path.exists(manifest)
    return text.startswith(_THEIR_HEADING) or not (text.startswith(_OUR_HEADING) or os.path.exists(manifest))


def write_text_state(part: Any, state: Any, path: Path) -> bool:
    """Write a Brain's or an epoch counter's state as SpeechBrain's would, if the program uses it. Return whether."""
    if imported("speechbrain.core", "Brain") is None:
        return False
    if isinstance(part, EpochCounter):
        path.write_text(str(part.current))
    elif path.stem == "brain" and isinstance(state, Mapping) and "counters" in state:
        # Its loader is not told where ours stood, and so begins an unfinished epoch again.
        updates = state["counters"]["optimizer_step"]
        path.write_text(f"{_POINTER}avg_train_loss: 0.0\noptimizer_step: {updates}\nstep: 0\n")
    else:
        return False
    return True


def own_file(path: Path) -> Path:
    """The file that we read in this one's place, in a checkpoint that SpeechBrain's Checkpointer lists."""
    if not os.path.exists(own := path.with_suffix(OWN_SUFFIX)):
        return path
    with path.open(errors="replace") as file:
        return own if file.read(len(_POINTER)) == _POINTER else path


def read_text_state(part: Any, path: Path, end_of_epoch: bool) -> dict[str, Any] | None:
    """The state in a file that SpeechBrain's Brain or epoch counter wrote as text; ``None`` for any other file."""
    if not (isinstance(part, EpochCounter) or path.stem == "brain") or zipfile.is_zipfile(path):
        return None
    import yaml

    saved = yaml.safe_load(path.read_bytes())
    if isinstance(part, EpochCounter):
        return {"current": int(saved) - (not end_of_epoch)}
    step = 0 if end_of_epoch else saved["step"]
    return {"optimizer_step": saved["step"], **saved, "step": step}
