"""Train the CTC recipe on clean connected digits, then with 2% of its training examples damaged, and compare.

python -m benchmarks.damaged_speech [--data_folder FOLDER] [--output_folder FOLDER] [the recipe's other flags]
"""

import argparse
import json
import math
import random
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import soundfile
import torch

from benchmarks import tables
from brain_core import load_hparams
from brain_core.bad_examples import FILE, read_bad_examples

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "recipes"))
from speech import fsdd  # noqa: E402
from speech.audio import DataError  # noqa: E402
from speech.utterances import SpeechSet, Utterance  # noqa: E402

RECIPE, HPARAMS = ROOT / "recipes/ctc_asr/train.py", ROOT / "hparams/ctc_asr.yaml"
DAMAGED_SHARE = 0.02
# The model has 50 frames a second, and CTC needs a frame for each word.
TOO_MANY_WORDS_A_SECOND = 100
COLUMNS = ("run", "damaged", "of them listed", "others listed", "skips", "rollbacks", "valid WER", "test WER")


def write_manifest(path: Path, utterances: list[Utterance], rate: int, damaged_share: float) -> set[str]:
    """Write a file for each utterance, and return the ids of the damaged ones, which say what is wrong."""
    chosen = random.Random(0).sample(range(len(utterances)), round(damaged_share * len(utterances)))
    faults = {index: ("NAN", "LONG")[place % 2] for place, index in enumerate(chosen)}
    examples, damaged = SpeechSet(utterances, rate, len), set()
    with path.open("w", encoding="utf-8") as manifest:
        for index, (name, text, seconds, *_) in enumerate(utterances):
            samples, audio, fault = examples[index]["sig"], f"{path.stem}{index}.wav", faults.get(index)
            if fault == "NAN":
                samples[len(samples) // 2] = torch.nan
            if fault == "LONG":
                text = " ".join([text] * math.ceil(TOO_MANY_WORDS_A_SECOND * seconds / len(text.split())))
            if fault:
                damaged.add(name := f"{fault}-{name}")
            soundfile.write(path.parent / audio, samples.numpy(), rate, "FLOAT")
            print(json.dumps({"id": name, "audio": audio, "text": text}), file=manifest)
    return damaged


class Outcome(NamedTuple):
    events: Counter[str]
    listed: set[str]
    valid_wer: float
    test_wer: float

    def row(self, name: str, damaged: set[str]) -> list[str]:
        counts = [len(damaged), len(self.listed & damaged), len(self.listed - damaged)]
        counts += [self.events["skip"], self.events["rollback"]]
        return [name, *map(str, counts), f"{self.valid_wer:.2%}", f"{self.test_wer:.2%}"]


def train(folder: Path, flags: list[str]) -> Outcome:
    """Run the recipe, or finish an earlier run of it, and read what it has left in its folder."""
    if status := subprocess.call([sys.executable, RECIPE, HPARAMS, "--output_folder", folder, *flags]):
        sys.exit(status)
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text(encoding="utf-8").splitlines()]
    valid, test = ([row[name] for row in rows if name in row] for name in ("valid/wer", "test/wer"))
    events = Counter(event["kind"] for row in rows for event in row.get("events", ()))
    return Outcome(events, {each.name for each in read_bad_examples(folder / FILE)}, min(valid), test[-1])


def main() -> None:
    defaults = load_hparams(HPARAMS, {"checkpointer": None})
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--data_folder", default=defaults["data_folder"])
    parser.add_argument("--data_url", default=defaults["data_url"])
    parser.add_argument("--rounds", type=int, default=defaults["rounds"])
    parser.add_argument("--output_folder", type=Path, default=Path("results/damaged_speech"))
    options, flags = parser.parse_known_args()
    rate = defaults["sample_rate"]
    try:
        splits = fsdd.connected_digits(options.data_folder, options.data_url, rate, options.rounds)
    except DataError as error:
        sys.exit(str(error))

    flags += ["--data_folder", options.data_folder, "--data_url", options.data_url, "--rounds", str(options.rounds)]
    clean = train(options.output_folder / "clean", flags)
    with tempfile.TemporaryDirectory() as scratch:
        damaged = set()
        for name, split in splits._asdict().items():
            manifest = Path(scratch, f"{name}.jsonl")
            damaged |= write_manifest(manifest, split, rate, DAMAGED_SHARE if name == "train" else 0)
            flags += [f"--{name}_manifest", str(manifest)]
        dirty = train(options.output_folder / "damaged", flags)

    print(f"\nOf {len(splits.train)} training examples:\n")
    print(tables.markdown(COLUMNS, [clean.row("clean", set()), dirty.row("damaged", damaged)]))


if __name__ == "__main__":
    main()
