import logging
import os

import hypothesis
import openai
import pytest
import torch

from minivllm.utils import logs
from tests.support import tiny
from tests.support.server import ALL_THREADS, Server, free_port

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.register_profile(
    "long", deadline=None, database=None, max_examples=8000, print_blob=True
)
hypothesis.settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is imported


@pytest.fixture(scope="session", autouse=True)
def state_dir(tmp_path_factory):
    """The tests see none of the user's settings, and leave nothing in the user's state folder."""
    base = tmp_path_factory.getbasetemp()  # xdist's processes share what they compile and prepare
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "state"
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("MINIVLLM_")]:
            patch.delenv(name)
        patch.setenv("MINIVLLM_STATE_DIR", str(folder))
        patch.setenv("MINIVLLM_DEVICE", "cpu")
        # Tests run side by side, so a second thread would mostly spin. Some ask for more.
        patch.setenv("MINIVLLM_THREADS", "1")
        yield folder


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Which tests ran earlier in a process varies, so none may pass on its logging or its seed."""
    logs.configure_logs("info", "text")
    logging.root.handlers[:] = [h for h in logging.root.handlers if not isinstance(h, logs._Bridge)]
    torch.manual_seed(0)


@pytest.fixture
def no_logs():
    logs.configure_logs("critical", "text")


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory, state_dir):
    return tiny.build(tmp_path_factory.mktemp("llama"), max_position_embeddings=8192)


@pytest.fixture(scope="session")
def server(state_dir):
    """SmolLM2, the default model, behind the real processes."""
    flags = [
        "--max-model-len=1024",
        "--served-model-name=smol",
        f"--grpc-port={(port := free_port())}",
    ]
    with Server(*flags, env=ALL_THREADS) as running:
        running.grpc_port = port
        yield running.wait_until_ready()


@pytest.fixture(scope="session")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client
