"""The two speech recipes, run from their command lines on tones."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

from brain_core import Checkpointer
from tests.ranks import run_ranks
from tests.recipes.tones import tone, write_digits
from tests.scripts import execute, run_script

ROOT = Path(__file__).resolve().parents[2]
SMALL = {
    "spoken_digits": "--modules.model.width 16 --modules.model.dilations [1] --batch_seconds 2 --steps 21",
    "ctc_asr": "--model_class.width 24 --model_class.dilations [1] --batch_seconds 3 --steps 50 --rounds 6",
}
UNMASKED = "--modules.augment.bands 0 --modules.augment.frames 0"
recipes = pytest.mark.parametrize("recipe", SMALL)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_digits(tmp_path_factory.mktemp("data") / "recordings").parent


def command(recipe, data, folder, *flags):
    settings = f"{SMALL[recipe]} --lr 0.05 {UNMASKED} --device cpu --noprogressbar"
    places = ["--data_folder", data, "--data_url", (data / "absent").as_uri(), "--output_folder", folder]
    script, hparams = ROOT / f"recipes/{recipe}/train.py", ROOT / f"hparams/{recipe}.yaml"
    return [str(part) for part in (script, hparams, *settings.split(), *places, *flags)]


def as_rank(rank, arguments):
    execute(*arguments)


def run(recipe, data, folder, *flags, status=0):
    return run_script(*command(recipe, data, folder, *flags), status=status)


def error_percent(output):
    ((name, figure),) = re.findall(r"Test (accuracy|WER): ([\d.]+)%", output)
    return float(figure) if name == "WER" else 100 - float(figure)


def weights(folder):
    return torch.load(Checkpointer(folder / "checkpoints").find_checkpoint().paramfiles["model"])


def rows(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


@recipes
def test_it_learns_resumes_exactly_and_tests_alone(recipe, data, tmp_path):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    assert error_percent(run(recipe, data, whole)) <= 10
    events = {event["kind"] for row in rows(whole / "metrics.jsonl") for event in row.get("events", ())}
    assert not events & {"skip", "alarm", "rollback", "salvage"}
    assert f"valid/{'wer' if recipe == 'ctc_asr' else 'accuracy'}" in (whole / "metrics.jsonl").read_text()

    # A test between the two halves must not disturb the second.
    first_epoch = run(recipe, data, parts, "--number_of_epochs", 1)
    tested = run(recipe, data, parts, "--test_only")
    assert error_percent(tested) == error_percent(first_epoch) and "train: loss" not in tested
    assert "epoch 1 train" not in run(recipe, data, parts)
    torch.testing.assert_close(weights(parts), weights(whole), rtol=0, atol=0)


@recipes
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_it_learns_in_half_precision(recipe, precision, data, tmp_path):
    output = run(recipe, data, tmp_path / "run", "--precision", precision, "--eval_precision", precision)
    assert error_percent(output) <= 10


@recipes
def test_two_ranks_learn_and_report_once_on_the_whole_test_set(recipe, data, tmp_path):
    sharded = ["--parallel", "!new:brain_core.DataParallel {shard_evaluation: true}"]
    run_ranks(as_rank, 2, command(recipe, data, tmp_path, *sharded))
    log = (tmp_path / "log.txt").read_text()
    assert error_percent(log) <= 10
    if recipe == "ctc_asr":
        assert sum(len(row["text"].split()) for row in rows(tmp_path / "hypotheses.jsonl")) == 6 * 20
    else:
        assert "of 20)" in log


def write_manifest(path, count, damaged=False):
    """Utterances of three letters, in 16 kHz stereo."""
    draws, lines = np.random.default_rng(count), ["ID;Path;Transcript"]
    for number in range(count):
        letters = draws.permutation(4)[:3]
        name, text = f"{path.stem}{number}", "".join("abcé"[letter] for letter in letters)
        samples = np.concatenate([tone(2 * letter, 16000, 0.08) for letter in letters])
        if damaged and number == 0:
            name, samples[100] = "has-nan", np.nan
        if damaged and number == 1:
            name, text = "too-long", text * 20
        soundfile.write(path.parent / f"{name}.wav", np.stack([samples] * 2, 1), 16000, "FLOAT")
        lines.append(f"{name};{name}.wav;{text}")
    path.write_text("\n".join(lines), encoding="utf-8-sig", newline="\r\n")
    return path


def test_ctc_learns_a_users_manifest_despite_damaged_rows_and_names_them(data, tmp_path):
    folder, flags = tmp_path / "run", ["--units", "characters"]
    flags += ["--checks", "!new:brain_core.Checks {ignore: [validation_overlap]}"]  # The splits share their tones.
    for split, count in [("train", 100), ("valid", 8), ("test", 10)]:
        flags += [f"--{split}_manifest", write_manifest(tmp_path / f"{split}.csv", count, damaged=split == "train")]
    output = run("ctc_asr", data, folder, *flags)
    hypotheses = rows(folder / "hypotheses.jsonl")
    assert [row["id"] for row in hypotheses] == [f"test{number}" for number in range(10)]
    assert error_percent(output) == 10 * sum(row["text"] != row["hypothesis"] for row in hypotheses) <= 10
    assert sorted((row["id"], row["index"], row["cause"]) for row in rows(folder / "bad_examples.jsonl")) == [
        ("has-nan", 0, "batch.sig.data holds NaN"),
        ("too-long", 1, "its loss is not finite"),
    ]
    assert "Skipped step" not in output and "Rolled back" not in output

    # The same number of outputs, so that the weights would fit.
    (tmp_path / "train.csv").write_bytes((tmp_path / "train.csv").read_bytes().replace("é".encode(), b"z"))
    assert "another vocabulary" in run("ctc_asr", data, folder, *flags, status=1)


def test_a_trained_model_is_tested_on_other_manifests_with_its_own_vocabulary_and_rate(data, tmp_path):
    for number in range(25):  # Each has a word of its own, so the vocabulary shows which were trained on.
        soundfile.write(tmp_path / f"{number}.wav", tone(number / 3), 8000)
    for name, numbers in {"train": range(20), "new": range(20, 25)}.items():
        (tmp_path / name).write_text("audio,text\n" + "".join(f"{number}.wav,w{number}\n" for number in numbers))
    train = ["--train_manifest", tmp_path / "train", "--steps", 2]
    new = ["--test_manifest", tmp_path / "new"]

    run("ctc_asr", data, tmp_path / "carved", *train)
    output = run("ctc_asr", data, tmp_path / "carved", *train, *new, "--test_only")
    assert "on 5 utterances" in output and "too good" not in output
    run("ctc_asr", data, tmp_path / "carved", *train, "--debug")
    assert [row["text"] for row in rows(tmp_path / "carved/hypotheses.jsonl")] == [f"w{n}" for n in range(20, 25)]
    assert "--sample_rate 8000" in run("ctc_asr", data, tmp_path / "carved", *train, "--sample_rate", 16000, status=1)

    assert "too good" not in run("ctc_asr", data, tmp_path / "given", *train, *new)
    output = run("ctc_asr", data, tmp_path / "given", *train, "--test_only")
    assert re.search("2 test recording.* were in the checkpoint's training set", output)


def test_a_missing_file_stops_ctc_before_training(data, tmp_path):
    manifest = write_manifest(tmp_path / "train.csv", 5)
    (tmp_path / "train3.wav").unlink()
    output = run("ctc_asr", data, tmp_path / "run", "--train_manifest", manifest, status=1)
    assert re.search(r"train.csv, row 5: .*train3.wav does not exist", output)
    assert "Traceback" not in output and "train: loss" not in output
