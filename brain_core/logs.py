"""The package's one logger. It speaks on rank 0 only."""

import logging

logger = logging.getLogger("brain_core")
