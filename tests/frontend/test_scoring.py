"""Rerank, classify and encoders' embeddings over HTTP, with the real clients."""

import cohere
import numpy as np
import openai
import pytest
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.support import sdk
from tests.support.server import Server, describe_now

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
QUERY = "How many people live in Berlin?"
DOCUMENTS = [
    "My dog likes to play.",
    "Berlin had 3,520,031 registered inhabitants in an area of 891.82 square kilometres.",
    "Berlin is well known for its museums. " * 100,  # too long for either model
    "Über München, naïvely: 今天天气很好 🙂",
]
RERANK = {"query": QUERY, "documents": DOCUMENTS, "truncate": True}


@pytest.fixture(scope="module")
def served(state_dir):
    for model in (RERANKER, EMBEDDER):
        describe_now(model)
    with Server(f"--model={RERANKER}", f"--models=embedder={EMBEDDER}") as running:
        yield running.wait_until_ready()


def test_rerank_gives_the_cross_encoders_scores_best_first(served):
    expected = CrossEncoder(RERANKER).rank(QUERY, DOCUMENTS)
    status, reply = served.call("/v1/rerank", RERANK)
    assert status == 200 and reply["usage"]["total_tokens"] > 512
    assert reply["results"] == [
        {
            "index": each["corpus_id"],
            "relevance_score": pytest.approx(each["score"], abs=0.02),
            "document": {"text": DOCUMENTS[each["corpus_id"]]},
        }
        for each in expected
    ]
    best = [{key: each[key] for key in ("index", "relevance_score")} for each in reply["results"]]
    fewer = {"top_n": 2, "return_documents": False}
    assert served.call("/rerank", RERANK | fewer)[1]["results"] == best[:2]

    asked = {"model": RERANKER, "query": QUERY, "top_n": 1}
    newer = cohere.ClientV2("none", base_url=served.url)
    [first] = newer.rerank(documents=DOCUMENTS, max_tokens_per_doc=4096, **asked).results
    assert (first.index, first.relevance_score) == tuple(best[0].values())
    older = cohere.Client("none", base_url=served.url)
    objects = [{"text": text} for text in DOCUMENTS[:2]]
    [first] = older.rerank(documents=objects, return_documents=True, **asked).results
    assert first.document.text == DOCUMENTS[1]


def test_embeddings_are_sentence_transformers(served):
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="none") as client:
        cut = {"truncate_prompt_tokens": -1}
        reply = client.embeddings.create(model="embedder", input=DOCUMENTS, extra_body=cut)
        with pytest.raises(openai.BadRequestError, match=r"256 tokens, but input\[2\]"):
            client.embeddings.create(model="embedder", input=DOCUMENTS)
    found = [each.embedding for each in reply.data]
    assert (np.array(found) * SentenceTransformer(EMBEDDER).encode(DOCUMENTS)).sum(1).min() > 0.9999
    ollama = served.call("/api/embed", {"model": "embedder", "input": DOCUMENTS})[1]
    assert ollama["embeddings"] == found
    assert served.call("/api/show", {"model": "embedder"})[1]["capabilities"] == ["embedding"]


def test_classify_gives_a_label_and_its_scores(served):
    expected = transformers.pipeline("text-classification", RERANKER, function_to_apply="none")
    status, reply = served.call("/classify", {"input": DOCUMENTS[:2]})
    assert status == 200 and reply["usage"]["completion_tokens"] == 0
    for index, each in enumerate(expected(DOCUMENTS[:2])):
        fields = {"label": each["label"], "probs": [pytest.approx(each["score"], abs=0.02)]}
        assert reply["data"][index] == {"index": index, "num_classes": 1} | fields


@pytest.mark.parametrize("path", ["/v1/rerank", "/rerank", "/v2/rerank", "/classify"])
def test_replies_are_as_the_openapi_document_says(path, served):
    status, reply = served.call(path, {"input": "a"} if path == "/classify" else RERANK)
    assert status == 200
    sdk.assert_described(served.call("/openapi.json")[1], path, reply)


@pytest.mark.parametrize(
    ("path", "body", "param", "cause"),
    [
        ("/rerank", RERANK | {"truncate": False}, "documents", "documents[2] makes a prompt of"),
        ("/rerank", RERANK | {"documents": []}, "documents", "at least 1"),
        ("/rerank", RERANK | {"documents": [{"image": "x"}]}, "documents", "with `text`"),
        ("/rerank", RERANK | {"query": ""}, "query", "at least 1"),
        ("/rerank", {"query": "a" * 9000, "documents": ["a"] * 2048}, "query", "number of doc"),
        ("/rerank", RERANK | {"top_n": -1}, "top_n", "greater than"),
        ("/rerank", RERANK | {"rank_fields": ["title"]}, "rank_fields", "not supported"),
        ("/rerank", RERANK | {"model": "embedder"}, "model", "cannot rerank"),
        ("/classify", {"model": "embedder", "input": "a"}, "model", "cannot classify"),
        ("/v1/embeddings", {"input": "a"}, "model", "use /v1/rerank"),
        (
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": "a"}]},
            "model",
            "cannot",
        ),
    ],
)
def test_bad_requests_are_named(path, body, param, cause, served):
    status, reply = served.call(path, body)
    assert (status, reply["error"]["param"]) == (400, param) and cause in reply["error"]["message"]
