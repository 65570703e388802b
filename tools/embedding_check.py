"""Compare a real model's embeddings or scores with sentence-transformers' or transformers'.

    python -m tools.embedding_check MODEL... [--gguf FILE] [--precision P]

With --gguf, minivllm runs that file in place of the one model.
"""

import argparse
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sentence_transformers import CrossEncoder, SentenceTransformer

from minivllm import LLM
from minivllm.api.dialects.scoring import ClassifyBody, RerankBody
from minivllm.api.pooling import EmbeddingBody

QUERY = "How does the assert statement work?"
TEXTS = [
    *(text[: 20 * 2 ** (number % 8)] for number, text in enumerate(list(topics.values())[:32])),
    "Ünïcödé, naïve café — and a tab\tor  two.",
    "今天天气很好。Привет, мир! 🙂",
    " a",
]


def results(llm: LLM, body: Any, **fields: Any) -> NDArray[np.float64]:
    request = body.check({"truncate": True} | fields).message("check")
    return np.array([choice.vector() for _, choice in llm._run([request])])


def compare(model: str, llm: LLM) -> str:
    worker = llm._ring.worker
    classifier, length = worker.model_runner.manifest.pooler.classifier, worker.ready.max_model_len
    if classifier is None:
        reference = SentenceTransformer(model, device="cpu")
        reference.max_seq_length = length
        found, expected = results(llm, EmbeddingBody, input=TEXTS), reference.encode(TEXTS)
        sizes = np.linalg.norm(found, axis=1), np.linalg.norm(expected, axis=1)
        cosine = ((found * expected).sum(1) / sizes[0] / sizes[1]).min()
        return f"lowest cosine {cosine:.6f}; lengths differ by {abs(sizes[0] - sizes[1]).max():.4f}"
    scorer = CrossEncoder(model, device="cpu", max_length=length)
    if len(classifier.labels) == 1:
        found = results(llm, RerankBody, query=QUERY, documents=TEXTS)[:, 0]
        expected = scorer.predict([(QUERY, text) for text in TEXTS])
    else:
        found = results(llm, ClassifyBody, input=TEXTS)
        inputs = scorer.tokenizer(TEXTS, padding=True, truncation=True, return_tensors="pt")
        expected = scorer.model(**inputs).logits.softmax(1).detach().numpy()
    spread = f"{expected.min():.2f} to {expected.max():.2f}"
    return f"largest error {abs(found - expected).max():.6f}, in scores of {spread}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--gguf")
    parser.add_argument("--precision", default="auto")
    args = parser.parse_args()
    for model in args.models:
        llm = LLM(args.gguf or model, precision=args.precision, log_level="error")
        print(f"{args.gguf or model}: {compare(model, llm)}", flush=True)


if __name__ == "__main__":
    main()
