"""Reranking and classifying, as in vLLM, whose rerank is also Cohere's and Jina's."""

from typing import Annotated, Any, NotRequired

from pydantic import AliasChoices, BeforeValidator, Field
from typing_extensions import TypedDict

from minivllm.api import checks, shapes
from minivllm.api.bodies import Length
from minivllm.api.checks import Json, Text, invalid
from minivllm.api.dialects.base import ModelEndpoint
from minivllm.api.dialects.embeddings import POOLING_UNSUPPORTED, pooling_usage
from minivllm.api.dialects.openai import head
from minivllm.api.params import Count, Prompts
from minivllm.api.pooling import PoolingBody
from minivllm.api.results import Choice, total_usage
from minivllm.wire import messages as m

MAX_QUERY_CHARACTERS = 1 << 24  # of a query's copies, one for each document


def _text_of(document: Any) -> Any:
    if isinstance(document, dict) and "text" not in document:
        raise ValueError("a document must be a string, or an object with `text`")
    return document["text"] if isinstance(document, dict) else document


class TextDocument(TypedDict):
    text: str


Document = Annotated[Text, BeforeValidator(_text_of, json_schema_input_type=str | TextDocument)]


class RerankBody(PoolingBody):
    query: Annotated[Text, Field(min_length=1)]
    documents: Annotated[
        list[Document], Field(min_length=1, max_length=checks.MAX_CHOICES, fail_fast=True)
    ]
    top_n: Count = Field(
        0, validation_alias=AliasChoices("top_n", "top_k"), description="0 returns all."
    )
    return_documents: bool = True
    max_tokens_per_doc: Length | None = Field(None, description="It implies `truncate`.")
    truncate: bool = Field(
        False,
        validation_alias=AliasChoices("truncate", "truncation"),
        description="Cut a pair that is too long.",
    )

    def message(self, request_id: str) -> m.Request:
        if len(self.query) * len(self.documents) > MAX_QUERY_CHARACTERS:
            cause = f"its length times the number of documents is over {MAX_QUERY_CHARACTERS}"
            raise invalid("query", cause)
        options = self.options("rerank")
        options.document_tokens = self.max_tokens_per_doc
        options.truncate |= self.max_tokens_per_doc is not None
        pairs: list[m.Prompt] = [m.Pair(self.query, each) for each in self.documents]
        return self.to_request(request_id, pairs, options)


class ClassifyBody(PoolingBody):
    input: Prompts

    def message(self, request_id: str) -> m.Request:
        return self.to_request(request_id, [*self.input], self.options("classify"))


class RerankResult(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[TextDocument]


class Reranking(TypedDict):
    id: str
    model: str
    results: list[RerankResult]
    usage: shapes.EmbeddingUsage


class Classification(TypedDict):
    index: int
    label: str
    probs: list[float]
    num_classes: int


class Classifications(shapes.Head):
    data: list[Classification]
    usage: shapes.Usage


class Rerank(ModelEndpoint):
    summary = "Order documents by their relevance to a query."
    body: RerankBody
    body_type = RerankBody
    reply_type = Reranking
    unsupported = POOLING_UNSUPPORTED | {
        "normalize": (),
        "rank_fields": (["text"],),
        "max_chunks_per_doc": (1,),
        **dict.fromkeys(("relevant_spans", "return_embeddings"), ()),
    }

    def reply(self, result: list[Choice]) -> Reranking:
        scores = [choice.vector()[0] for choice in result]
        order = sorted(range(len(scores)), key=lambda index: -scores[index])
        results: list[RerankResult] = []
        for index in order[: self.body.top_n or None]:
            results.append({"index": index, "relevance_score": scores[index]})
            if self.body.return_documents:
                results[-1]["document"] = {"text": self.body.documents[index]}
        usage = pooling_usage(result)
        return {"id": self.request.id, "model": self.model, "results": results, "usage": usage}


class Classify(ModelEndpoint):
    summary = "Give each text a label, with the probability of every label."
    body_type = ClassifyBody
    reply_type = Classifications
    unsupported = POOLING_UNSUPPORTED | {"normalize": ()}

    def reply(self, result: list[Choice]) -> Classifications:
        data: list[Classification] = []
        for index, choice in enumerate(result):
            probs = choice.vector()
            data.append(
                {"index": index, "label": choice.text, "probs": probs, "num_classes": len(probs)}
            )
        return {**head(self, "list"), "data": data, "usage": total_usage(result, 1)}


def as_call(request: m.Request) -> tuple[str, Json]:
    """Return the path and the body that give a request with `pooling` again."""
    options = request.pooling
    assert options
    body: Json = {
        "truncate": options.truncate,
        "truncate_prompt_tokens": options.truncate_to,
        "truncation_side": "left" if options.truncate_left else "right",
        "prompt_name": options.prompt_name,
        "instruction": options.instruction,
        "use_activation": options.activate,
    }
    if pairs := [each for each in request.prompts if isinstance(each, m.Pair)]:
        body |= {"query": pairs[0].query, "documents": [pair.document for pair in pairs]}
        return "/rerank", body | {"max_tokens_per_doc": options.document_tokens}
    if options.task == "classify":
        return "/classify", body | {"input": request.prompts}
    return "/embeddings", body | {"input": request.prompts, "dimensions": options.dimensions}
