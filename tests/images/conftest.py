import functools

import pytest

from tests.support.vision import Checkpoint


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory, state_dir):
    """Give it a family's name."""
    return functools.cache(lambda family: Checkpoint(tmp_path_factory.mktemp(family), family))
