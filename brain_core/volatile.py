"""Values that differ between two starts of the same command, and so say nothing of the experiment."""

from __future__ import annotations

import os
import re
import socket
import time

_DAY = 86400
_UUID = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}")


def is_volatile(value: object) -> bool:
    """Whether the value is, or holds, the present time, a UUID, or the name of this process or machine."""
    if isinstance(value, str):
        has_date = time.strftime("%Y%m%d") in re.sub(r"[-_./]", "", value)
        return has_date or bool(_UUID.search(value)) or value == socket.gethostname()
    return isinstance(value, int | float) and (abs(value - time.time()) < _DAY or value == os.getpid())
