import shutil

import pytest

from brain_core import KeepBest
from tests.shipping.runs import losses, train


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("finished"), KeepBest(num_to_keep=2))
    *earlier, last = losses(folder).values()
    assert min(earlier) < 0.9 * last  # Or else the latest weights could pass for the best.
    return folder


@pytest.fixture
def run(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")
