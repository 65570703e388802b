"""One server with a key, whose model thinks and calls tools, for the APIs that agents speak."""

import pytest

from tests.support import scripted
from tests.support.server import Server

SCRIPTS = {
    "calls": [
        *("<think>", "\nHm, ", "rain?\n", "</think>", "\n\nLet me look.", "<tool_call>"),
        *('\n{"name": "wea', 'ther", "arguments": {"ci', 'ty": "Oslo"}}\n', "</tool_call>"),
        *("\n<tool", '_call>\n{"name": "clock", "arguments": {}}', "\n</tool_call>"),
    ],
    "answer": ["It is ", "raining", " in Oslo."],
    "patch": [
        '<tool_call>\n{"name": "files__patch", "arguments": {"input": "+a\\n',
        '"}}\n</tool_call>',
    ],
}


@pytest.fixture(scope="session")
def served(tmp_path_factory):
    """Each script's `logit_bias` is in `begin`."""
    folder = tmp_path_factory.mktemp("agent")
    starts = scripted.build(folder, scripted.THINKER, *SCRIPTS.values())
    flags = ["--model", folder, "--served-model-name=m", "--model-aliases=gpt-*"]
    with Server(*flags, env={"MINIVLLM_API_KEY": (key := "sk-test-0123456789")}) as server:
        server.key = key
        server.headers = {"Authorization": f"Bearer {key}"}
        server.begin = {
            name: {"logit_bias": bias, "temperature": 0}
            for name, bias in zip(SCRIPTS, starts, strict=True)
        }
        server.wait_until_ready()
        server.document = server.call("/openapi.json")[1]
        yield server
