"""One save, from live objects to a published checkpoint. All ranks go through it together."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from brain_core.checkpoints import folders, sharded, speechbrain
from brain_core.checkpoints.checksums import Digest, seal
from brain_core.checkpoints.devices import devices_in
from brain_core.checkpoints.encoding import encode, write_state
from brain_core.checkpoints.errors import folder_error
from brain_core.checkpoints.frozen import Omissions
from brain_core.checkpoints.hooks import SaveHook, find_inherited_save_hook, find_save_hook
from brain_core.checkpoints.manifest import BRAIN, FORMAT, Checkpoint, Manifest
from brain_core.checkpoints.recoverable import Recoverable
from brain_core.checkpoints.store import Store, file_name
from brain_core.distributed.collectives import in_step, run_on_all, run_on_main
from brain_core.distributed.group import is_main, rank, world_size
from brain_core.optim import parameters_of


def save(
    store: Store, items: Sequence[Recoverable], omissions: Omissions, meta: dict[str, Any], name: str | None
) -> Checkpoint:
    """Write a checkpoint. On any failure the folder is left as it was."""
    # State dicts share their tensors with the objects, so holding all of them copies nothing.
    captured = [in_step(_capture, item, omissions.reduced(item, in_step(item.state_to_save))) for item in items]
    unixtime, staging = run_on_main(store.next_time), None
    try:
        staging = run_on_main(store.begin, [name])
        names = [item.name for item in items]
        entries = {
            item.name: _write(item, state, shards, staging, file_name(item.name, names)) | omissions.entry(item) | notes
            for item, (state, shards, notes) in zip(items, captured, strict=True)
        }
        files = _seal(staging, everywhere=any(shards for _, shards, _ in captured))
        manifest = Manifest(staging, FORMAT, name, {"unixtime": unixtime, **meta}, entries, files)
        return run_on_main(_publish, [store, manifest])
    except BaseException as error:
        if staging is not None and _writes():
            folders.abandon(staging)
        if (cause := _os_error(error)) is None:
            raise
        raise folder_error(store.folder, cause) from error


def _writes() -> bool:
    return is_main() or world_size() == 1


def _capture(item: Recoverable, state: Any) -> tuple[Any, dict[str, Any], dict[str, Any]]:
    """The encoded state without its shards, the shards, and what the manifest must say of the state."""
    if item.name != BRAIN:  # Its tensors are copies of the user's, where a mask has lost its excuse.
        item.baseline.check(item.name, state)
    if item.save_hook is not None:
        return None, {}, {}
    skeleton, shards = sharded.split(item.name, state)
    on_device = list(devices_in(item.obj, state))
    return encode(skeleton, (item.name,)), shards, {"on_device": on_device} if on_device else {}


def _write(item: Recoverable, state: Any, shards: dict[str, Any], staging: Path, stem: str) -> dict[str, Any]:
    """Write one recoverable, and return its entry in the manifest."""
    path = staging / f"{stem}{speechbrain.SUFFIX}"
    if _write_for_speechbrain(item, state, path):
        path = staging / f"{stem}{speechbrain.OWN_SUFFIX}"
    if item.save_hook is not None:
        kind = "hook"
        _write_by_hook(item.save_hook, item.obj, path)
    elif shards:
        kind = "sharded"
        in_step(sharded.write_shards, shards, path)
        run_on_main(write_state, [state, path / sharded.SKELETON])
    else:
        kind = "state"
        run_on_main(write_state, [state, path])
    entry: dict[str, Any] = {"path": path.name, "kind": kind}
    if item.is_optimizer:
        entry["shapes"] = [list(parameter.shape) for parameter in parameters_of(item.obj)]
    return entry


def _write_for_speechbrain(item: Recoverable, state: Any, path: Path) -> bool:
    """Write the form that SpeechBrain reads, and return true, if ours is another."""
    if item.save_hook is None:
        return run_on_main(speechbrain.write_text_state, [item.obj, state, path])
    inherited = find_inherited_save_hook(item.obj) if item.save_hook is find_save_hook(item.obj) else None
    if inherited is not None:
        _write_by_hook(inherited, item.obj, path)
    return inherited is not None


def _write_by_hook(hook: SaveHook, obj: Any, path: Path) -> None:
    """Every rank calls a hook, since it may communicate, but no two are given the same file."""

    def call() -> None:
        folder = path.parent if _writes() else path.parent / f".rank-{rank()}"
        if not _writes():
            folder.mkdir(parents=True)
        hook(obj, folder / path.name)

    in_step(call)
    run_on_main(_collect_rank_files, [path.parent])


def _collect_rank_files(staging: Path) -> None:
    """Keep the files that only another rank's hook wrote."""
    for folder in sorted(staging.glob(".rank-*")):
        for file in list(folder.rglob("*")):
            if file.is_file() and not (target := staging / file.relative_to(folder)).exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                folders.move_file(file, target)
        shutil.rmtree(folder)


def _seal(staging: Path, everywhere: bool) -> dict[str, Digest]:
    def names() -> list[str]:
        return sorted(file.relative_to(staging).as_posix() for file in staging.rglob("*") if file.is_file())

    if not everywhere:
        return run_on_main(lambda: {name: seal(staging / name) for name in names()})
    share = run_on_main(names)[rank() :: world_size()]
    shares = run_on_all(lambda: {name: seal(staging / name) for name in share})
    return {name: digest for digests in shares for name, digest in digests.items()}


def _publish(store: Store, manifest: Manifest) -> Checkpoint:
    store.publish(manifest)
    return manifest.checkpoint


def _os_error(error: BaseException) -> OSError | None:
    """The failed write behind an error. ``torch.save`` buries it under one from closing its archive."""
    cause = error.__context__ if type(error) is RuntimeError else error
    return cause if isinstance(cause, OSError) else None
