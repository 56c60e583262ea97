"""A folder at an fsspec URL, through the few operations that every kind of storage has."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import urllib.parse
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from brain_core.checkpoints.errors import CheckpointError, RemoteUnavailable
from brain_core.extras import check_extra
from brain_core.redaction import redact, remember, remember_environment

_S3 = ("s3://", "s3a://")
_LOCAL = ("file://", "local://")
_PART = 8 << 20  # A driver copies each part with the GIL held, so a large one stalls training.
_MOST_PARTS = 9000  # S3 allows 10,000.


class Remote:
    """Files by their names below a URL. Nothing connects until one is asked for."""

    def __init__(self, url: str) -> None:
        if not isinstance(url, str) or "://" not in url:
            raise CheckpointError(
                f"remote must be the text of a URL, as 's3://bucket/run' or 'file:///mnt/run', not {redact(repr(url))}."
            )
        if url.startswith(_S3):
            check_extra("s3fs", "s3")
        remember("remote", url)
        self._url = url

    def __reduce__(self) -> tuple[Any, ...]:
        return Remote, (self._url,)

    def __str__(self) -> str:
        return redact(self._url)

    def describe(self, error: BaseException) -> str:
        """A driver's error as text, without the credentials that it may quote."""
        remember_environment()
        return redact(f"{type(error).__name__}: {error}").rstrip(".")

    @contextlib.contextmanager
    def required(self, action: str) -> Iterator[None]:
        """For work that a run cannot start without. Each driver has errors of its own, and all become ours."""
        try:
            yield
        except CheckpointError:
            raise
        except Exception as error:
            is_drivers = isinstance(error, ImportError)
            advice = "Install its fsspec driver" if is_drivers else "Check the URL, the credentials and the network"
            raise RemoteUnavailable(f"Cannot {action} the remote {self}: {self.describe(error)}. {advice}.") from None

    def is_at(self, folder: Path) -> bool:
        """Whether the URL names this local folder."""
        return self._url.startswith(_LOCAL) and os.path.realpath(self._storage[1]) == os.path.realpath(folder)

    def probe(self) -> dict[str, int]:
        """Write, list, read and delete a file, and return that listing, which is thus known to work."""
        self.sizes()  # To write is to make the folders, also those of a disk that is not mounted.
        self.write(name := f".probe-{uuid.uuid4().hex}", b"0")
        try:
            listing = self.sizes()
            self.read(name)  # A key that may only write would fail at the resume.
        finally:
            self.delete([name])
        if name not in listing:
            raise OSError("its listing lacks a file that has just been written")
        return listing

    def sizes(self) -> dict[str, int]:
        """The size of each file, at any depth. A listing that fails is an error, and never an empty one."""
        root = self._storage[1]
        # An object store has no folders to miss, so there "not found" means the bucket, or a fault on the way.
        found = self._fs.find(root, detail=True) if self._is_object_store else dict(self._walk(root))
        if not found and self._url.startswith(_LOCAL) and not os.path.isdir(parent := os.path.dirname(root)):
            raise FileNotFoundError(f"there is no folder {parent}; mount it, or make it")
        prefix = self._path("")
        sizes = {path.removeprefix(prefix): info["size"] for path, info in found.items() if path.startswith(prefix)}
        # A key may be any text, and must not lead out of the folder that it is downloaded to.
        return {name: size for name, size in sizes.items() if not {"", ".."} & set(name.split("/"))}

    def read(self, name: str) -> bytes:
        """A small file's content."""
        return bytes(self._fs.cat_file(self._path(name)))

    def write(self, name: str, content: bytes) -> None:
        """Make or replace a small file, whole or not at all."""
        path = self._new_path(name)
        if self._is_object_store:
            self._fs.pipe_file(path, content)
        else:
            self._fs.pipe_file(draft := f"{path}.part", content)
            self._fs.mv(draft, path)

    def upload(self, name: str, chunks: Iterable[bytes], size: int) -> None:
        """Write a file of any size. A failure may leave a shorter one."""
        part = max(_PART, size // _MOST_PARTS)
        with self._fs.open(self._new_path(name), "wb", block_size=part) as target:
            for chunk in chunks:
                target.write(chunk)

    def download(self, name: str, target: Path) -> None:
        """Copy a file to the disk."""
        target.parent.mkdir(parents=True, exist_ok=True)
        self._fs.get_file(self._path(name), str(target))

    def delete(self, names: Iterable[str]) -> None:
        """Delete files, in this order."""
        for name in names:
            self._fs.rm_file(self._path(name))

    def delete_folder(self, name: str) -> None:
        """Delete what is left of a folder whose files are deleted."""
        if not self._is_object_store:
            with contextlib.suppress(FileNotFoundError):
                self._fs.rm(self._path(name), recursive=True)

    def _walk(self, folder: str) -> Iterator[tuple[str, dict[str, Any]]]:
        """fsspec's own walk takes a subfolder that it cannot read for an empty one."""
        try:
            entries = self._fs.ls(folder, detail=True)
        except FileNotFoundError:  # It is not made yet, or a live run has just deleted it.
            if self._fs.exists(folder):
                raise
            return
        for entry in entries:
            if entry["type"] == "directory":
                yield from self._walk(entry["name"])
            else:
                yield entry["name"], entry

    @functools.cached_property
    def _storage(self) -> tuple[Any, str]:
        import fsspec

        options: dict[str, Any] = {"skip_instance_cache": True, "use_listings_cache": False}
        if self._url.startswith(_S3):
            # botocore draws its delays from Python's global generator, so an outage would change the run's numbers.
            configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
            options["config_kwargs"] = {**configured, "retries": {"total_max_attempts": 1}}
        # Path.as_uri() writes a space as %20, which fsspec would take for part of a folder's name.
        url = urllib.parse.unquote(self._url) if self._url.startswith(_LOCAL) else self._url
        fs, root = fsspec.core.url_to_fs(url, **options)
        return fs, re.sub(r"(?<=[^/:])/+", "/", root).rstrip("/")  # s3fs cannot list below "bucket//".

    @property
    def _fs(self) -> Any:
        return self._storage[0]

    @property
    def _is_object_store(self) -> bool:
        """Such storage has no folders, and writes a file at once. Its drivers are fsspec's asynchronous ones."""
        return bool(self._fs.async_impl)

    def _path(self, name: str) -> str:
        return f"{self._storage[1]}/{name}"

    def _new_path(self, name: str) -> str:
        if not self._is_object_store:  # There it would make a bucket of a mistyped name.
            self._fs.makedirs(self._path(name).rpartition("/")[0], exist_ok=True)
        return self._path(name)
