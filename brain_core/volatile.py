"""Values that differ between two starts of the same command, and so say nothing of the experiment."""

from __future__ import annotations

import os
import re
import socket
import time

_DAY = 86400
_LOW_PID = 4096  # In a container the process may be number 1, and so may a seed.
_DATES = ("%y%m%d", "%d%m%Y", "%m%d%Y", "%b%d", "%d%b")
_UUID = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}")


def is_volatile(value: object) -> bool:
    """Whether the value is, or holds, today's date or the present time, a UUID, or this process's or machine's name."""
    if isinstance(value, str):
        joined = re.sub(r"[-_./]", "", re.sub(r" (\d)\b", r"0\1", value)).replace(" ", "")
        has_date = any(time.strftime(form) in joined for form in _DATES)
        has_time = any(is_volatile(int(digits)) for digits in re.findall(r"\d{10,19}", value))
        return has_date or has_time or bool(_UUID.search(value)) or value == socket.gethostname()
    if not isinstance(value, int | float) or not _LOW_PID < value < 1e19:
        return False
    return value == os.getpid() or any(abs(value / unit - time.time()) < _DAY for unit in (1, 1e3, 1e6, 1e9))
