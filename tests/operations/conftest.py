import shutil

import pytest

from tests.support.server import Server


@pytest.fixture(scope="module")
def model(tiny_llama, tmp_path_factory):
    """A copy, since some tests damage it."""
    return shutil.copytree(tiny_llama, tmp_path_factory.mktemp("own") / "model")


@pytest.fixture(scope="module")
def own(model):
    """A server that the tests may mistreat."""
    with Server("--model", model) as running:
        yield running.wait_until_ready()
        running.press_ctrl_c()
        assert running.assert_gone() == 0
