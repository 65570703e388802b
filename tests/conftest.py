import os

import hypothesis
import pytest
import torch

from tests.support import tiny
from tests.support.server import Server

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is imported


@pytest.fixture(scope="session", autouse=True)
def state_dir(tmp_path_factory):
    """The tests see none of the user's settings, and leave nothing in the user's state folder."""
    folder = tmp_path_factory.mktemp("state")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("MINIVLLM_")]:
            patch.delenv(name)
        patch.setenv("MINIVLLM_STATE_DIR", str(folder))
        patch.setenv("MINIVLLM_DEVICE", "cpu")
        yield folder


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory, state_dir):
    return tiny.build(tmp_path_factory.mktemp("llama"), max_position_embeddings=8192)


@pytest.fixture(scope="session")
def server(state_dir):
    """SmolLM2, the default model, behind the real processes."""
    with Server("--max-model-len", "1024", "--served-model-name", "smol") as running:
        yield running.wait_until_ready()
