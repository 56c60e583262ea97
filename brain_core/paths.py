"""The folders that users name."""

from __future__ import annotations

import os
import re

# One slash is enough, since ``Path`` turns s3://bucket into s3:/bucket. One letter would be a drive of Windows.
_URL = re.compile(r"[a-z][a-z0-9+.-]+:[/\\]", re.IGNORECASE)
URL_ADVICE = "a local folder and not a URL (to use a bucket, mount it and give the mount's path)"


def is_url(folder: str | os.PathLike[str]) -> bool:
    """Whether it is a URL, which the file system would take for a local folder with a name such as ``s3:``."""
    return bool(_URL.match(os.fspath(folder)))
