"""Time and memory of saves and loads: against torch's own, and in the background against the foreground.

    python benchmarks/checkpoint_io.py [--gigabytes 1] [--repeats 5] [--folder DIR] [--remote URL]

With --remote it compares saves that are uploaded to a new folder under that URL, and later deleted, with those that
are not.

Linux only. Put the folder on the disk that you train with: /tmp may be held in memory.
"""

import argparse
import functools
import os
import re
import statistics
import tempfile
import threading
import time
import uuid
import zlib
from pathlib import Path

import fsspec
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


def in_turns(actions, repeats, before):
    """Each action's measurements. They take turns to go first, and a first round is thrown away.

    Without that round, one pays for memory that a virtual machine has yet to get from its host, and the next does not.
    """
    results = [[] for _ in actions]
    for repeat in range(repeats + 1):
        for side in range(len(actions))[:: -1 if repeat % 2 else 1]:
            before()
            results[side].append(measure(actions[side]))
    return [side[1:] for side in results]


def median(results):
    return statistics.median(seconds for seconds, _ in results)


def row(name, theirs, ours):
    print(f"| {name} | {theirs:.2f} s | {ours:.2f} s | {ours / theirs:.2f} |", flush=True)


def against_torch(model, folder, repeats):
    checkpointer = Checkpointer(folder / "checkpoints", {"model": model})
    plain = folder / "plain.pt"

    def plain_save():
        torch.save(model.state_dict(), plain)
        with plain.open("rb") as file:
            os.fsync(file.fileno())

    def plain_load():
        model.load_state_dict(torch.load(plain, weights_only=True))

    def clear():
        plain.unlink(missing_ok=True)
        checkpointer.delete_checkpoints(num_to_keep=0)
        os.sync()

    print("| | torch | Checkpointer | ratio |\n|---|---|---|---|")
    saves, loads = (plain_save, checkpointer.save_checkpoint), (plain_load, checkpointer.recover_if_possible)
    saved = in_turns(saves, repeats, clear)
    row("save", *map(median, saved))
    clear()
    for save in saves:
        save()
    row("load, cached", *map(median, in_turns(loads, repeats, os.sync)))
    row("load, from disk", *map(median, in_turns(loads, repeats, lambda: evict(folder))))
    theirs, ours = (max(peak for _, peak in side) / 2**20 for side in saved)
    print(f"| extra memory while saving, at most | {theirs:.0f} MiB | {ours:.0f} MiB | |")
    clear()


def timed_save(checkpointer):
    """Seconds in the call, seconds until the checkpoint is whole, and the longest that Python then stood still."""
    checkpointer.delete_checkpoints(num_to_keep=0)
    os.sync()
    start = time.perf_counter()
    checkpointer.save_checkpoint()
    returned = time.perf_counter()
    pause = longest_pause(checkpointer.list_checkpoints)
    return returned - start, time.perf_counter() - start, pause


def longest_pause(wait):
    """The longest that this thread stands still until ``wait`` returns in another."""
    now = time.perf_counter()
    (waiter := threading.Thread(target=wait)).start()
    pause = 0.0
    while waiter.is_alive():
        time.sleep(0.001)
        last, now = now, time.perf_counter()
        pause = max(pause, now - last)
    return pause


def against_the_foreground(model, folder, repeats):
    sides = [Checkpointer(folder / str(flag), {"model": model}, background=flag) for flag in (False, True)]
    firsts, kept = [], []
    for checkpointer in sides:
        before = memory("VmRSS")
        firsts.append(timed_save(checkpointer)[0])
        kept.append(max(memory("VmRSS") - before, 0) / 2**20)
    rounds = [{each: timed_save(each) for each in sides[:: -1 if repeat % 2 else 1]} for repeat in range(repeats)]
    held, whole, pauses = ([[times[each][at] for times in rounds] for each in sides] for at in range(3))

    print("| | foreground | background | ratio |\n|---|---|---|---|")
    row("training waits", *map(statistics.median, held))
    row("at the first save, which allocates the buffers", *firsts)
    row("until the checkpoint is whole", *map(statistics.median, whole))
    print(f"| longest pause of the training thread meanwhile | | {max(pauses[1]) * 1000:.0f} ms | |")
    print(f"| memory that is kept | {kept[0]:.0f} MiB | {kept[1]:.0f} MiB | |")


def two_saves(checkpointer):
    """Seconds in a save's call, and in that of one which follows once it is on the disk. Then the longest pause."""

    def wait():
        checkpointer.list_checkpoints()
        if checkpointer.mirror:
            checkpointer.mirror.uploader.wait()

    os.sync()
    first, _ = measure(checkpointer.save_and_keep_only)
    checkpointer.list_checkpoints()
    second, _ = measure(checkpointer.save_and_keep_only)
    return first, second, longest_pause(wait)


def difference(ours, theirs):
    """The mean difference within a round, and twice its standard error."""
    gaps = [1000 * (one - other) for one, other in zip(ours, theirs, strict=True)]
    return f"{statistics.mean(gaps):+.0f} ± {2 * statistics.stdev(gaps) / len(gaps) ** 0.5:.0f} ms"


def against_no_remote(model, folder, repeats, url):
    """A second checkpointer without a remote shows what the method makes of no difference at all."""
    remotes = {"background": None, "control": None, "remote": f"{url.rstrip('/')}/{uuid.uuid4().hex}"}
    sides = {
        name: Checkpointer(folder / name, {"model": model}, background=True, remote=remote)
        for name, remote in remotes.items()
    }
    names = list(sides)
    rounds = [{name: two_saves(sides[name]) for name in (names * 2)[at % 3 :][:3]} for at in range(repeats + 1)][1:]
    storage, path = fsspec.core.url_to_fs(remotes["remote"])
    storage.rm(path, recursive=True)

    print("| | background | with `remote` | difference | between two without |\n|---|---|---|---|---|")
    rows = (
        "training waits",
        "while the last save is being uploaded",
        "longest pause of training afterwards",
    )
    for at, title in enumerate(rows):
        plain, control, remote = ([times[name][at] for times in rounds] for name in names)
        medians = " | ".join(f"{1000 * statistics.median(each):.0f} ms" for each in (plain, remote))
        print(f"| {title} | {medians} | {difference(remote, plain)} | {difference(control, plain)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gigabytes", type=float, default=1)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--folder", help="where to write; by default the system's temporary folder")
    parser.add_argument("--remote", help="an fsspec URL, such as s3://bucket/scratch; needs 2 repeats or more")
    args = parser.parse_args()

    layers = max(1, round(args.gigabytes * 64))
    model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(layers)))
    versions = f"torch {torch.__version__}, zlib {zlib.ZLIB_RUNTIME_VERSION}"
    print(f"{layers / 64:g} GiB, {os.cpu_count()} cores, {versions}. Medians of {args.repeats}:")
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        uploading = functools.partial(against_no_remote, url=args.remote)
        for table in [uploading] if args.remote else [against_torch, against_the_foreground]:
            print()
            table(model, Path(folder), args.repeats)


if __name__ == "__main__":
    main()
