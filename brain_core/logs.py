"""The package's one logger. It speaks on rank 0 only, since every rank reaches the same decisions."""

import logging

from brain_core.distributed.group import is_main

logger = logging.getLogger("brain_core")
logger.addFilter(lambda record: is_main())
