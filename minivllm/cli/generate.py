"""`minivllm generate`"""

import sys
from typing import Any

from minivllm.cli.startup import start_up
from minivllm.errors import RequestError
from minivllm.logs import printable
from minivllm.params import SamplingParams
from minivllm.settings import EngineSettings


def run(options: dict[str, Any]) -> int:
    prompt = options.pop("prompt")
    params = SamplingParams(**{name: options.pop(name) for name in SamplingParams.model_fields})
    start_up(EngineSettings, options)
    if prompt == "-":
        prompt = _read_stdin()
    from minivllm.llm import LLM  # after the checks above, since torch is slow to import

    for text in LLM(**options).stream(prompt, params):
        print(printable(text, keep="\n\t") if sys.stdout.isatty() else text, end="", flush=True)
    print()
    return 0


def _read_stdin() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise RequestError(f"the prompt on stdin is not UTF-8 (byte {error.start})") from None
