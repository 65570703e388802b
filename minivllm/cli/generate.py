"""`minivllm generate`"""

import sys
from typing import Any

from minivllm.api.params import SamplingParams
from minivllm.cli.sampling import take_sampling
from minivllm.cli.startup import start_up
from minivllm.cli.terminal import show
from minivllm.errors import RequestError
from minivllm.settings import EngineSettings


def run(options: dict[str, Any]) -> int:
    prompt = options.pop("prompt")
    params = SamplingParams(**take_sampling(options))
    start_up(EngineSettings, options)
    if prompt == "-":
        prompt = _read_stdin()
    from minivllm.llm import LLM  # after the checks above, since torch is slow to import

    for text in LLM(**options).stream(prompt, params):
        show(text)
    print()
    return 0


def _read_stdin() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise RequestError(f"the prompt on stdin is not UTF-8 (byte {error.start})") from None
