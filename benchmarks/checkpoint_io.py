"""Time and peak memory of the Checkpointer, against a synced torch.save and a plain torch.load.

    python benchmarks/checkpoint_io.py [--gigabytes 1] [--repeats 5] [--folder DIR]

Linux only. Put the folder on the disk that you train with: /tmp may be held in memory.
"""

import argparse
import os
import re
import statistics
import tempfile
import time
import zlib
from collections import defaultdict
from pathlib import Path

import torch

from brain_core import Checkpointer


def memory(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def measure(action):
    """Seconds taken, and by how many bytes resident memory peaked above its start."""
    Path("/proc/self/clear_refs").write_text("5")
    before, start = memory("VmRSS"), time.perf_counter()
    action()
    return time.perf_counter() - start, memory("VmHWM") - before


def evict(folder):
    """Drop the files from the page cache, as a restart on another machine does."""
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def compare(model, folder, repeats):
    checkpointer = Checkpointer(folder / "checkpoints", {"model": model})
    plain = folder / "plain.pt"

    def plain_save():
        torch.save(model.state_dict(), plain)
        with plain.open("rb") as file:
            os.fsync(file.fileno())

    def plain_load():
        model.load_state_dict(torch.load(plain, weights_only=True))

    actions = {
        "save": (plain_save, checkpointer.save_checkpoint),
        "load, cached": (plain_load, checkpointer.recover_if_possible),
        "load, from disk": (plain_load, checkpointer.recover_if_possible),
    }
    results = defaultdict(lambda: ([], []))
    for repeat in range(repeats):
        for name, pair in actions.items():
            for side in (0, 1) if repeat % 2 else (1, 0):
                if name == "load, from disk":
                    evict(folder)
                results[name][side].append(measure(pair[side]))
        plain.unlink()
        checkpointer.delete_checkpoints(num_to_keep=0)
        os.sync()
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gigabytes", type=float, default=1)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--folder", help="where to write; by default the system's temporary folder")
    args = parser.parse_args()

    layers = max(1, round(args.gigabytes * 64))
    model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(layers)))
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        results = compare(model, Path(folder), args.repeats)

    versions = f"torch {torch.__version__}, zlib {zlib.ZLIB_RUNTIME_VERSION}"
    print(f"{layers / 64:g} GiB, {os.cpu_count()} cores, {versions}")
    print(f"Medians of {args.repeats}:\n\n| | torch | Checkpointer | ratio |\n|---|---|---|---|")
    for name, sides in results.items():
        theirs, ours = (statistics.median(seconds for seconds, _ in side) for side in sides)
        print(f"| {name} | {theirs:.2f} s | {ours:.2f} s | {ours / theirs:.2f} |")
    theirs, ours = (max(peak for _, peak in side) / 2**20 for side in results["save"])
    print(f"| extra memory while saving, at most | {theirs:.0f} MiB | {ours:.0f} MiB | |")


if __name__ == "__main__":
    main()
