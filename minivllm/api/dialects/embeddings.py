"""OpenAI's embeddings."""

import base64

from minivllm.api import shapes
from minivllm.api.dialects.base import ModelEndpoint
from minivllm.api.dialects.openai import head
from minivllm.api.pooling import EmbeddingBody
from minivllm.api.results import Choice
from minivllm.api.unsupported import ANYWHERE, IN_EMBEDDINGS

POOLING_UNSUPPORTED = {
    name: neutral
    for name, neutral in (ANYWHERE | IN_EMBEDDINGS).items()
    if name not in EmbeddingBody.model_fields
}


class Embeddings(ModelEndpoint):
    summary = "Embed texts."
    body: EmbeddingBody
    body_type = EmbeddingBody
    reply_type = shapes.Embeddings
    unsupported = POOLING_UNSUPPORTED

    def reply(self, result: list[Choice]) -> shapes.Embeddings:
        packed = self.body.encoding_format == "base64"
        data: list[shapes.Embedding] = []
        for index, choice in enumerate(result):
            vector = base64.b64encode(choice.embedding).decode() if packed else choice.vector()
            data.append({"object": "embedding", "index": index, "embedding": vector})
        return {**head(self, "list"), "data": data, "usage": pooling_usage(result)}


def pooling_usage(result: list[Choice]) -> shapes.EmbeddingUsage:
    count = sum(choice.finish.prompt_tokens for choice in result)
    return {"prompt_tokens": count, "total_tokens": count}
