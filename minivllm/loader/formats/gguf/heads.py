"""A manifest's fields for a GGUF model's embeddings, or its scores."""

from typing import Any

import msgspec

from minivllm.loader.formats.gguf.architectures.base import Architecture
from minivllm.loader.rerankers import QWEN3_PROMPT, RERANKER, as_template
from minivllm.wire.messages.pooling import Classifier, HeadActivation, PoolerConfig

POOLING = {0: "mean", 1: "mean", 2: "cls", 3: "lasttoken"}  # 0 is a model that names none


def describe_heads(file: Architecture, decoder: dict[str, Any]) -> dict[str, Any]:
    config = PoolerConfig(file.bidirectional, classifier=_classifier(file))
    config.token_types = decoder.get("type_vocab_size", 0) > 1
    fields = {"pooler": msgspec.to_builtins(config), "pooling": ["mean"], "cannot_generate": ""}
    if config.classifier:
        cause = RERANKER if len(config.classifier.labels) == 1 else "it is a classifier"
        return fields | {"cannot_embed": cause, "cannot_generate": cause}
    if file.bidirectional:
        fields["cannot_generate"] = "it is an encoder"
    if (kind := file.get(".pooling_type", int, 0)) not in POOLING:
        cause = f"its GGUF pooling type, {kind}, is not supported"
        return fields | {"pooling": [], "cannot_embed": cause}
    return fields | {"pooling": [POOLING[kind]]}


def _classifier(file: Architecture) -> Classifier | None:
    if not (layers := file.head()):
        return None
    if not file.bidirectional:
        prompt = file.get("tokenizer.chat_template.rerank", str, QWEN3_PROMPT)
        return Classifier(["lasttoken"], layers, ["yes"], "sigmoid", True, as_template(prompt))
    count = layers[-1].outputs
    labels = file.get(".classifier.output_labels", list[str], [])
    if len(labels) != count:
        labels = [f"LABEL_{index}" for index in range(count)]
    kind = file.get(".classifier.pooling_type", int, 0)
    mode = POOLING[kind] if kind in (1, 2) else file.head_pooling
    activation: HeadActivation = "softmax" if count > 1 else "sigmoid"
    return Classifier([mode], layers, labels, activation)
