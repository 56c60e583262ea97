"""What the server that forks the tests' processes imports once for all of them."""

import gc
import importlib

for name in (
    "brain_core",
    "brain_core.config.experiment",
    "pytest",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
):
    importlib.import_module(name)

# Or else each process's first full collection would walk all of it, and so copy its pages.
gc.freeze()
