"""Describe a model to the clients that ask."""

import contextlib
import hashlib
import os
import re

from minivllm.tokenizer.chat.model import ChatModel
from minivllm.tokenizer.pooling import why_not
from minivllm.wire.messages import Manifest, ModelInfo
from minivllm.wire.messages.pooling import Task

CAPABILITIES: dict[Task, str] = {"embed": "embedding", "rerank": "rerank", "classify": "classify"}
_GGUF_TYPE = re.compile(r"(?<![A-Z0-9])(I?Q\d(_[A-Z0-9]+)*|MXFP4|B?F16|F32)(?![A-Z0-9])")


def model_info(model: Manifest, chat: ChatModel) -> ModelInfo:
    is_gguf = not model.weight_files[0].endswith(".safetensors")
    info = ModelInfo(model.decoder["architecture"], "gguf" if is_gguf else "safetensors")
    if scheme := model.quantization:
        info.quantization = f"{scheme.method}-{scheme.bits}"
    elif is_gguf and (named := _GGUF_TYPE.search(os.path.basename(model.weight_files[0]).upper())):
        info.quantization = named[0]
    with contextlib.suppress(OSError):  # the files may have gone since the workers loaded them
        info.size = sum(map(os.path.getsize, model.weight_files))
    info.digest = hashlib.sha256("".join(model.weight_digests).encode()).hexdigest()
    info.hidden_size = model.decoder["hidden_size"]
    info.chat_template = chat.source
    if not model.cannot_generate:
        info.capabilities = ["completion", "tools", *["thinking"] * chat.thinks]
    info.capabilities += [name for task, name in CAPABILITIES.items() if not why_not(model, task)]
    if model.vision:
        info.capabilities.append("vision")
    return info
