import pytest

from brain_core.near_misses import settled_keys


@pytest.fixture(autouse=True)
def no_file_was_read():
    settled_keys.clear()
