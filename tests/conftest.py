import gc
import os

import pytest
import torch

# The models are tiny and the tests run side by side, so threads would only contend.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


def pytest_collection_finish():
    """Spare the collector what has been imported: each full pass over it would take longer than most tests."""
    gc.collect()
    gc.freeze()
