"""A user's own corpus: manifests of audio paths and transcripts."""

import collections
import hashlib
import logging
import os
import re
import unicodedata
from pathlib import Path
from typing import Any

from tqdm import tqdm

from speech.audio import DataError, read_audio
from speech.tables import read_rows
from speech.utterances import Splits, Utterance

_COLUMNS = {
    "audio": ("audio", "path", "wav", "file", "audio_path", "audio_filepath", "file_name"),
    "text": ("text", "transcript", "transcription", "sentence", "words", "wrd"),
    "id": ("id",),
    "start": ("start", "offset", "begin", "start_time", "begin_time"),
    "stop": ("stop", "end", "stop_time", "end_time"),
}
_PROBLEMS_SHOWN = 20

logger = logging.getLogger(__name__)


def read_splits(train: str | None, valid: str | None, test: str | None, sample_rate: int) -> Splits:
    """Read the manifests. For each held-out one that is not given, a tenth of the training files is set aside."""
    if train is None:
        raise DataError("--train_manifest is needed too, even with --test_only.")
    training = read_manifest(Path(train).expanduser(), sample_rate)
    # By content, so that a file or its copy cannot be on both sides; by hash, so that the order of rows has no say.
    names = {each.checksum: each.id for each in sorted(training, key=lambda each: each.id)}
    files = sorted(names, key=lambda checksum: hashlib.sha256(names[checksum].encode()).digest())
    share, held_out = max(len(files) // 10, 1), []
    for index, (name, manifest) in enumerate([("valid", valid), ("test", test)]):
        if manifest is None:
            chosen = set(files[index * share : (index + 1) * share])
            held_out.append([each for each in training if each.checksum in chosen])
            training = [each for each in training if each.checksum not in chosen]
            logger.info(f"There is no --{name}_manifest, so {len(chosen)} training file(s) are set aside for it.")
        else:
            held_out.append(read_manifest(Path(manifest).expanduser(), sample_rate))
    if not training or not all(held_out):
        raise DataError(f"{train} has too few rows to split. Add more, or give --valid_manifest and --test_manifest.")
    return Splits(training, *held_out)


def read_manifest(path: Path, sample_rate: int) -> list[Utterance]:
    """The manifest's utterances. Every file is decoded once here, so that none fails in the middle of a run."""
    rows = read_rows(path, lambda names: {"audio", "text"} <= set(map(_role, names)))
    if rows is None:
        raise DataError(
            f"{path} has no line that is a JSON object, and no header with {_wanted('audio')} and {_wanted('text')}."
        )
    if not rows:
        raise DataError(f"{path} has no rows.")
    utterances, problems = [], []
    rows_by_id: dict[str, int] = {}
    uses = collections.Counter[str]()
    for number, cells in tqdm(rows, f"check {path.name}", unit="file", leave=False, delay=1, disable=None):
        try:
            audio, text, name = _fields(cells)
            uses[audio] += 1
            name = name or (audio if uses[audio] == 1 else f"{audio}#{uses[audio]}")
            if rows_by_id.setdefault(name, number) != number:
                raise DataError(f"the id {name!r} is on row {rows_by_id[name]} too")
            file = _locate(path.parent, audio)
            seconds = len(read_audio(file, sample_rate)) / sample_rate
            checksum = int.from_bytes(hashlib.sha256(file.read_bytes()).digest()[:7], "big")
            utterances.append(Utterance(name, text, seconds, (file,), checksum=checksum))
        except DataError as error:
            problems.append(f"{path}, row {number}: {error}.")
    if problems:
        advice = f"Mend or remove {len(problems)} row(s). A relative path starts from the manifest's folder."
        raise DataError("\n".join([*problems[:_PROBLEMS_SHOWN], advice]))
    return utterances


def _role(column: str) -> str | None:
    name = re.sub(r"[\W_]", "", column).lower()
    return next((role for role, names in _COLUMNS.items() if name in [each.replace("_", "") for each in names]), None)


def _wanted(role: str) -> str:
    return f"a column {role} (or {', '.join(_COLUMNS[role][1:])})"


def _fields(cells: list[tuple[str, Any]]) -> tuple[str, str, str]:
    """The row's audio path, transcript and id."""
    values: dict[str, str] = {}
    columns: dict[str, str] = {}
    for column, value in cells:
        if isinstance(value, str) and re.search(r"\n.*\.(wav|flac)\b", value, re.IGNORECASE):
            raise DataError(f'a quote in {column!r} is closed only on a later row; write " inside quotes as ""')
        if (role := _role(column)) is None:
            continue
        if role in columns:
            raise DataError(f"both {columns[role]!r} and {column!r} could be the {role} column; rename one")
        if isinstance(value, bool | list | tuple):
            raise DataError(f"{column!r} must be a string")
        columns[role], values[role] = column, "" if value is None else str(value).strip()
    for role in ("audio", "text"):
        if not values.get(role):
            raise DataError(f"{columns[role]!r} is empty" if role in columns else f"it lacks {_wanted(role)}")
    for role in ("start", "stop"):
        if values.get(role, "").strip("0.,"):
            raise DataError(f"{columns[role]!r} selects a part of a file, but files are read whole; cut it out first")
    # A word processor curls some apostrophes, which would make two words of one.
    text = " ".join(unicodedata.normalize("NFC", values["text"]).replace("\u2019", "'").split())
    return values["audio"], text, values.get("id", "")


def _locate(folder: Path, written: str) -> Path:
    """The file that a path means, even with Windows' backslashes or with macOS's way of storing accents."""
    slashed = written.replace("\\", "/")
    spellings = [written, slashed, unicodedata.normalize("NFC", slashed), unicodedata.normalize("NFD", slashed)]
    files = [folder / os.path.expanduser(spelling) for spelling in spellings]
    files.append(folder / "clips" / written)  # Common Voice keeps its files there, and lists only their names.
    return next((file for file in files if os.path.exists(file)), files[0])
