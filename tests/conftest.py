import gc
import os

import pytest
import torch
import torch._dynamo  # The first optimizer would import it, too late to be frozen below.

# The models are tiny and the tests run side by side, so threads would only contend.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True, scope="module")
def _short_collections():
    """Spare the collector what is there already: each full pass over it would take longer than most tests."""
    gc.collect()
    gc.freeze()
