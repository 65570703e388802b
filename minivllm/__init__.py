"""minivllm: a small, fast LLM inference server, and the same engine as a library."""

import importlib
from typing import TYPE_CHECKING, Any

from minivllm.errors import MinivllmError, ModelError, RequestError, SettingsError

if TYPE_CHECKING:
    from minivllm.api.params import SamplingParams
    from minivllm.api.results import ToolCall
    from minivllm.llm import LLM, Completion, TokenLogprob

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "Completion",
    "MinivllmError",
    "ModelError",
    "RequestError",
    "SamplingParams",
    "SettingsError",
    "TokenLogprob",
    "ToolCall",
]


def __getattr__(name: str) -> Any:
    """Import on first use: every stage imports this package, and most must not load torch."""
    if name not in __all__:
        raise AttributeError(f"module 'minivllm' has no attribute {name!r}")
    home = {"SamplingParams": "api.params", "ToolCall": "api.results"}.get(name, "llm")
    return getattr(importlib.import_module(f"minivllm.{home}"), name)
