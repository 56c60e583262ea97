"""Fetching a folder of recordings, so that it appears whole or not at all."""

import hashlib
import http.client
import re
import shutil
import tarfile
import tempfile
import urllib.request
import zlib
from collections.abc import Iterable
from pathlib import Path

from tqdm import tqdm

from speech.audio import DataError

_MEMBER = re.compile(r"(?:[^/]+/)?recordings/([a-z0-9_]+\.wav)")
_MOST_BYTES = 500 * 2**20
_TIMEOUT_SECONDS = 60


def digest_of(files: Iterable[Path]) -> str:
    """A SHA-256 of the files' names and contents. An archive's own would change with its compression."""
    lines = sorted(f"{file.name} {hashlib.sha256(file.read_bytes()).hexdigest()}\n" for file in files)
    return hashlib.sha256("".join(lines).encode()).hexdigest()


def download_recordings(url: str, folder: Path, digest: str) -> None:
    """Make ``folder`` from the ``recordings`` in a tar archive, if they have this digest."""
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".download-", dir=folder.parent) as scratch:
            archive, unpacked = Path(scratch, "archive"), Path(scratch, "recordings")
            _fetch(url, archive)
            _unpack(archive, unpacked)
            if digest_of(unpacked.iterdir()) != digest:
                raise ValueError("it does not hold the expected recordings")
            try:
                unpacked.rename(folder)
            except OSError:  # Another run may have got there first.
                if digest_of(folder.glob("*.wav")) != digest:
                    raise
    except (OSError, ValueError, EOFError, zlib.error, tarfile.TarError, http.client.HTTPException) as error:
        raise DataError(
            f"Cannot download {url}: {' '.join(str(error).split())}. Nothing was kept. Try again, or fetch it "
            f"yourself and put its recordings in {folder}."
        ) from None


def _fetch(url: str, archive: Path) -> None:
    with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response, archive.open("wb") as file:
        size = int(response.headers.get("Content-Length", 0))
        with tqdm(desc="download", total=size or None, unit="B", unit_scale=True) as bar:
            while chunk := response.read(2**16):
                bar.update(file.write(chunk))
                if file.tell() > _MOST_BYTES:
                    raise ValueError("it is far larger than expected")
        if file.tell() < size:
            raise ValueError(f"it was cut off after {file.tell()} of {size} bytes")


def _unpack(archive: Path, folder: Path) -> None:
    """Copy out plain files by their bare names, so that no path or link in the archive is ever followed."""
    folder.mkdir()
    total = 0
    with tarfile.open(archive) as tar:
        for member in tar:
            if (total := total + member.size) > _MOST_BYTES:
                raise ValueError("it unpacks to far more than expected")
            if member.isfile() and (name := _MEMBER.fullmatch(member.name)) and (source := tar.extractfile(member)):
                with (folder / name[1]).open("wb") as file:
                    shutil.copyfileobj(source, file)
