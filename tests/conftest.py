import collections
import gc
import math
import os
import zlib
from pathlib import Path

import pytest
import torch
import torch._dynamo  # The first optimizer would import it, too late to be frozen below.

# The models are tiny and the tests run side by side, so threads would only contend.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

# With this path, a Python that a test starts can import the project and the tests, and runs startup/sitecustomize.py.
TESTS = Path(__file__).resolve().parent
PATHS = [str(TESTS / "startup"), os.getenv("PYTHONPATH"), str(TESTS.parent)]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, PATHS))


def pytest_addoption(parser):
    parser.addoption("--every-case", action="store_true", help="run all the cases of the tests marked sampled")


def pytest_collection_modifyitems(config, items):
    """Of a slow test with many cases, run a fixed half. A test that is asked for by name runs whole."""
    if config.getoption("every_case") or config.getoption("keyword") or any("::" in each for each in config.args):
        return
    cases = collections.defaultdict(list)
    for item in items:
        if item.get_closest_marker("sampled"):
            cases[item.function].append(item)
    left_out = set()
    for own in cases.values():
        left_out.update(sorted(own, key=lambda item: zlib.crc32(item.name.encode()))[math.ceil(len(own) / 2) :])
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True, scope="module")
def _short_collections():
    """Spare the collector what is there already: each full pass over it would take longer than most tests."""
    gc.collect()
    gc.freeze()
