"""The Free Spoken Digit Dataset, by the contributors to Jakobovski/free-spoken-digit-dataset (CC BY-SA 4.0)."""

import itertools
import logging
import random
import re
from pathlib import Path
from typing import NamedTuple

from brain_core.paths import URL_ADVICE, is_url
from speech.audio import DataError, read_audio
from speech.download import digest_of, download_recordings
from speech.utterances import Splits, Utterance

WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
DIGEST = "dbd573d7cafe79c4b49f65718115e1304e24e067fa39eff18a660dc6cb9c360f"
_NAME = re.compile(r"(\d)_([^_]+)_(\d+)\.(?:wav|flac)", re.IGNORECASE)

logger = logging.getLogger(__name__)


class _Recording(NamedTuple):
    path: Path
    digit: int
    speaker: str
    take: int


def isolated_digits(data_folder: str, url: str, sample_rate: int) -> Splits:
    """One utterance a recording. Takes 0-4 are the official test set, 5-9 validate, and the rest train."""
    splits = Splits([], [], [])
    for path, digit, speaker, take in _recordings(Path(data_folder).expanduser(), url):
        samples = read_audio(path, sample_rate)
        split = splits.test if take < 5 else splits.valid if take < 10 else splits.train
        split.append(Utterance(path.stem, WORDS[digit], len(samples) / sample_rate, (samples,), speaker))
    if not all(splits):
        raise DataError(f"{data_folder} needs takes 0-4 for the test, 5-9 for validation and later ones to train on.")
    return splits


def connected_digits(data_folder: str, url: str, sample_rate: int, rounds: int) -> Splits:
    """Strings of digits, each joined from one speaker's recordings in one split. No seed changes them."""
    return Splits(*(_joined(split, rounds) for split in isolated_digits(data_folder, url, sample_rate)))


def _joined(recordings: list[Utterance], rounds: int) -> list[Utterance]:
    """Use each recording once a round, in strings of three to five. A speaker's last string may be shorter."""
    strings = []
    for number, speaker in itertools.product(range(rounds), sorted({each.speaker for each in recordings})):
        draws = random.Random(f"{speaker} {number}")
        # Of Python's random functions, only random() is sure to give the same in every version.
        waiting = sorted((each for each in recordings if each.speaker == speaker), key=lambda _: draws.random())
        while waiting:
            size = 3 + int(3 * draws.random())
            parts, waiting = waiting[:size], waiting[size:]
            # Of 7_theo_12, the name keeps the digit and the take.
            name = f"{speaker}-{number}-" + "+".join(part.id.replace(f"_{speaker}", "") for part in parts)
            text, seconds = " ".join(part.text for part in parts), sum(part.seconds for part in parts)
            strings.append(Utterance(name, text, seconds, tuple(part.audio[0] for part in parts), speaker))
    return strings


def _recordings(data_folder: Path, url: str) -> list[_Recording]:
    folder = data_folder / "recordings"
    found = _listed(folder) or _listed(data_folder)
    if not found:
        if is_url(data_folder):
            raise DataError(f"--data_folder must be {URL_ADVICE}.")
        if folder.is_dir() and any(folder.iterdir()):
            raise DataError(f"{folder} has no file named like 7_theo_12.wav. Choose another --data_folder.")
        logger.info(f"Downloading the Free Spoken Digit Dataset (CC BY-SA 4.0) to {folder}.")
        download_recordings(url, folder, DIGEST)
        return _listed(folder)
    if len({each.path.stem for each in found}) < len(found):
        raise DataError(f"{found[0].path.parent} has recordings in two formats under one name. Keep one of each.")
    if digest_of(each.path for each in found if each.path.is_file()) != DIGEST:
        logger.warning(
            f"The {len(found)} recordings in {found[0].path.parent} are not the 3000 of the published data set, so "
            "results may differ from the documented ones. For a fresh copy, choose an empty --data_folder."
        )
    return found


def _listed(folder: Path) -> list[_Recording]:
    names = [(path, _NAME.fullmatch(path.name)) for path in sorted(folder.glob("*"))]
    return [_Recording(path, int(name[1]), name[2], int(name[3])) for path, name in names if name]
