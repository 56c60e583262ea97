"""Compare the fine-tuning recipe with the Hugging Face Trainer: python -m benchmarks.finetune [--modes lora]

Each contender has its own process with one thread, and takes 22 steps on the same batches of 2 blocks, without dropout,
then validates and saves. The first two steps are not timed. Peak memory is the whole process's, with freed tensors
handed back to the kernel; the Trainer's process imports brain_core too, to read the hparams.
"""

import argparse
import importlib.metadata
import os
import platform

from benchmarks import tables
from benchmarks.finetune import targets
from benchmarks.finetune.contenders import BASELINE, Job
from benchmarks.finetune.turns import UNTIMED_STEPS, measure

MODES = {"whole": "finetune.yaml", "lora": "finetune_lora.yaml"}
MODEL = "distilbert/distilgpt2"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.finetune", description=__doc__)
    parser.add_argument("--modes", nargs="+", choices=list(MODES), default=list(MODES))
    parser.add_argument("--steps", type=int, default=22, help="Rollback's first full snapshot follows step 20")
    parser.add_argument("--batch_size", type=int, default=2, help="blocks of 64 tokens")
    arguments = parser.parse_args()
    if arguments.steps <= UNTIMED_STEPS or arguments.batch_size < 1:
        parser.error(f"--steps must be more than {UNTIMED_STEPS}, and --batch_size 1 or more")
    return arguments


def main() -> None:
    from huggingface_hub import snapshot_download

    arguments = parse_arguments()
    folder = snapshot_download(
        MODEL, allow_patterns=["*.json", "merges.txt", "model.safetensors"], ignore_patterns="*/*"
    )
    overrides = {"pretrained": folder, "steps": arguments.steps, "batch_size": arguments.batch_size}
    names = ("torch", "transformers", "peft", "accelerate")
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in names)
    print(f"{MODEL}; {versions}; {os.cpu_count()} {platform.machine()} cores, one thread", flush=True)
    for mode in arguments.modes:
        results = measure(Job(MODES[mode], {**overrides, "held_out_tokens": 256}))
        theirs = results.pop(BASELINE)
        rows = [
            [name, *row] for name, ours in results.items() for row in targets.rows(ours, theirs, is_lora=mode == "lora")
        ]
        header = [mode, "beside the Trainer", "at most", "measured", "result"]
        print(f"\n{tables.markdown(header, rows)}", flush=True)


if __name__ == "__main__":
    main()
