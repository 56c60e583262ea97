"""Train the CTC recipe on clean connected digits, then with 2% of its training examples damaged, and compare.

python benchmarks/damaged_speech.py [--data_folder FOLDER] [--output_folder FOLDER] [the recipe's other flags]
"""

import argparse
import json
import math
import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import jiwer
import soundfile
import torch

from brain_core import load_hparams

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "recipes"))
from speech import fsdd  # noqa: E402
from speech.audio import DataError  # noqa: E402
from speech.utterances import SpeechSet, Utterance  # noqa: E402

RECIPE, HPARAMS = ROOT / "recipes/ctc_asr/train.py", ROOT / "hparams/ctc_asr.yaml"
DAMAGED_SHARE = 0.02
# The model has 50 frames a second, and CTC needs a frame for each word.
TOO_MANY_WORDS_A_SECOND = 100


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


def train(folder: Path, flags: list[str]) -> float:
    """Run the recipe, or finish an earlier run of it, and return its test WER."""
    if status := subprocess.call([sys.executable, RECIPE, HPARAMS, "--output_folder", folder, *flags]):
        sys.exit(status)
    rows = [json.loads(line) for line in (folder / "hypotheses.jsonl").read_text(encoding="utf-8").splitlines()]
    return jiwer.wer([row["text"] for row in rows], [row["hypothesis"] for row in rows])


def skipped_batches(folder: Path) -> list[set[str]]:
    """The examples that the run named for each update that it skipped."""
    lists = re.findall(r"Skipped step .*? Examples: ([^.]*)\.", (folder / "metrics.jsonl").read_text(encoding="utf-8"))
    return [set(names.split(", ")) for names in lists]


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
    clean_wer = train(options.output_folder / "clean", flags)
    with tempfile.TemporaryDirectory() as scratch:
        damaged = set()
        for name, split in splits._asdict().items():
            manifest = Path(scratch, f"{name}.jsonl")
            damaged |= write_manifest(manifest, split, rate, DAMAGED_SHARE if name == "train" else 0)
            flags += [f"--{name}_manifest", str(manifest)]
        damaged_wer = train(options.output_folder / "damaged", flags)

    skipped = skipped_batches(options.output_folder / "damaged")
    print(f"\nTest WER: {clean_wer:.2%} clean, {damaged_wer:.2%} with {len(damaged)} of {len(splits.train)} damaged")
    print(f"Skips that name a damaged example: {sum(bool(damaged & each) for each in skipped)} of {len(skipped)}")
    print(f"Damaged examples named: {len(damaged & set().union(*skipped))} of {len(damaged)}")


if __name__ == "__main__":
    main()
