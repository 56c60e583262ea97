"""The language-model recipe, run as a user runs it."""

import json
import math
import os
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from brain_core import Checkpointer
from tests.ranks import free_port
from tests.scripts import run_script

ROOT = Path(__file__).parents[2]
RECIPE = ROOT / "recipes/language_model"
SMALL = [
    "--context",
    "16",
    "--model.width",
    "16",
    "--model.layers",
    "1",
    "--warmup_steps",
    "2",
    "--lr",
    "0.02",
    "--sample_length",
    "9",
    "--device",
    "cpu",
]
LOOPBACK = {**os.environ, "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}


@pytest.fixture
def command(tmp_path):
    text = tmp_path / "a text.txt"
    text.write_text("the quick brown fox jumps over the lazy dog. " * 60)

    def build(*flags, hparams="language_model.yaml"):
        folder = ["--output_folder", tmp_path / "run", "--text_file", text]
        return [RECIPE / "train.py", ROOT / "hparams" / hparams, *SMALL, *folder, *flags]

    return build


def start(*arguments):
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=LOOPBACK,
    )


def finish(process):
    try:
        return process.communicate(timeout=200)[0]
    finally:
        process.terminate()


def succeed(process):
    output = finish(process)
    assert process.returncode == 0, output
    return output


def held_out_loss(output):
    (loss,) = re.findall(r"Held-out loss: (\S+) nats a byte\nSample:\nThe ", output)
    return float(loss)


def torchrun(*options, port=None):
    address = ["--master-addr", "127.0.0.1", "--master-port", port or free_port()]
    return ["-m", "torch.distributed.run", *address, *options]


def test_it_learns_resumes_and_tests_its_best_checkpoint(command, tmp_path):
    first = held_out_loss(run_script(*command("--steps", 40, "--optimizer_step_limit", 15)))
    second = held_out_loss(run_script(*command("--steps", 40)))
    assert second < first < math.log(256) / 2
    assert held_out_loss(run_script(*command("--test_only"))) == second
    assert Checkpointer(tmp_path / "run/checkpoints").find_checkpoint().meta["epoch"] == 4
    assert "Resuming after step 15" in (tmp_path / "run/log.txt").read_text()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(
    ("hparams", "flags", "scale"),
    [
        ("language_model.yaml", ["--precision", "bf16"], None),
        ("language_model_fp16.yaml", ["--scaler_factory.init_scale", 256], 256),
    ],
)
def test_it_runs_in_half_precision(hparams, flags, scale, device, command, tmp_path):
    output = run_script(*command("--steps", 20, "--device", device, *flags, hparams=hparams))
    assert held_out_loss(output) < math.log(256) / 2
    row = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[0])
    assert row.get("train/loss_scale") == scale


def test_it_runs_under_fsdp2_by_overrides_alone(command):
    arguments = command("--steps", 20, "--parallel", "!new:brain_core.FullyShard")
    assert held_out_loss(succeed(start(*torchrun("--nproc-per-node", 2), *arguments))) < math.log(256) / 2


def test_it_runs_under_ddp_as_two_nodes(command):
    port = free_port()
    main, other = (
        start(*torchrun("--nnodes", 2, "--node-rank", node, port=port), *command("--steps", 20)) for node in (0, 1)
    )
    try:
        assert held_out_loss(succeed(main)) < math.log(256) / 2
    finally:
        assert "loss" not in finish(other)
    assert other.returncode == 0


def test_a_crash_of_one_rank_ends_the_job_with_its_error(command, tmp_path):
    script = tmp_path / "crash.py"
    script.write_text(
        f"import os, sys\nsys.path.insert(0, {str(RECIPE)!r})\nfrom train import *\n"
        "def fail(self, batch, should_step):\n"
        "    assert (os.environ['RANK'], self.step) != ('1', 2), 'the disk caught fire'\n"
        "LanguageModel.on_fit_batch_start = fail\nmain()\n"
    )
    process = start(*torchrun("--nproc-per-node", 2), script, *command()[1:])
    assert "AssertionError: the disk caught fire" in finish(process)
    assert process.returncode == 1


def test_the_held_out_text_is_unseen():
    corpus = runpy.run_path(str(RECIPE / "corpus.py"))
    train, *held_out = (
        b" ".join(bytes(part.bytes.tolist()).split()) for part in corpus["split"](corpus["read_text"](None), 64)
    )
    for text in held_out:
        passages = [text[start : start + 64] for start in range(0, len(text) - 64, 16)]
        assert sum(passage in train for passage in passages) < 0.02 * len(passages)
