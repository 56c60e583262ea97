"""How a process learns that it is a replay, which writes nothing into the run's folder."""

from __future__ import annotations

import os

#: Holds the path of the bundle to replay.
BUNDLE = "BRAIN_CORE_REPLAY"
#: Holds the file in which ``brain-core replay`` expects the outcome. It is unset if the user has set the other.
OUTCOME = "BRAIN_CORE_REPLAY_OUTCOME"


def replaying() -> bool:
    """Whether this process is to replay an incident."""
    return BUNDLE in os.environ
