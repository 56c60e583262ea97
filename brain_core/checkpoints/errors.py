"""The ways in which saving and loading fail."""

import errno
import os
from pathlib import Path

from brain_core.paths import URL_ADVICE, is_url
from brain_core.redaction import redact


class CheckpointError(RuntimeError):
    """A checkpoint could not be saved, found or loaded."""


class DamagedCheckpoint(CheckpointError):
    """A checkpoint's files are not as they were written. Recovery passes over such a checkpoint."""


class RemoteUnavailable(CheckpointError):
    """The remote cannot be read or written, for now or for good."""


class NonFiniteState(CheckpointError):
    """A save was refused because a tensor has turned NaN or infinite."""


def refuse_url(folder: str | os.PathLike[str]) -> None:
    """Raise if the checkpoints would land in a local folder with a name such as ``s3:``."""
    if is_url(folder):
        raise CheckpointError(
            f"checkpoints_dir must be {URL_ADVICE}, but is {redact(os.fspath(folder))!r}. Our Checkpointer takes a URL "
            "as remote, and copies its folder there."
        )


def folder_error(folder: Path, cause: OSError) -> CheckpointError:
    """The error for a write that has failed in the folder, with what that says about it."""
    if cause.errno == errno.ENOENT and not os.path.exists(folder):
        advice = "The folder has been deleted, moved or unmounted while the run was using it. Bring it back."
    elif cause.errno in (errno.EEXIST, errno.ENOTDIR) and not os.path.isdir(folder):
        advice = "It, or a part of its path, is not a folder. Move that away, or choose another checkpoints_dir."
    elif cause.errno in (errno.ENOSYS, errno.ENOTSUP):
        advice = "A save needs a file system that can write, sync and delete files. Choose another checkpoints_dir."
    elif cause.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
        advice = "The folder is not writable. Change its permissions, or choose another checkpoints_dir."
    elif cause.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        advice = "Earlier checkpoints are untouched. The folder needs room for one more checkpoint than it keeps."
    else:
        advice = "Earlier checkpoints are untouched. If this lasts, choose another checkpoints_dir."
    return CheckpointError(f"Cannot save a checkpoint in {folder}: {cause}. {advice}")
