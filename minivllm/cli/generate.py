"""`minivllm generate`"""

import sys
from typing import Any

from minivllm.api.params import SamplingParams
from minivllm.cli.parser import take_sampling
from minivllm.errors import RequestError
from minivllm.settings import EngineSettings, configure_process
from minivllm.utils.terminal import print_text
from minivllm.utils.text import decode


def run(options: dict[str, Any]) -> int:
    prompt = options.pop("prompt")
    params = SamplingParams(**take_sampling(options))
    configure_process(EngineSettings, options)
    if prompt == "-":
        prompt = _read_stdin()
    from minivllm.llm import LLM  # after the checks above, since torch is slow to import

    for text in LLM(**options).stream(prompt, params):
        print_text(text)
    print()
    return 0


def _read_stdin() -> str:
    try:
        return decode(sys.stdin.buffer.read())
    except UnicodeError as error:
        raise RequestError(f"cannot read the prompt on stdin: {error}") from None
