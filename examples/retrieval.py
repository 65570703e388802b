"""Embed, rerank, and answer about a picture, with the server of configs/retrieval.toml.

python examples/retrieval.py PICTURE QUESTION [URL]
"""

import base64
import mimetypes
import sys
from pathlib import Path
from typing import Any

import httpx2

NOTES = [
    "The live page has a chat playground, with charts of throughput and of the queue beside it.",
    "A snapshot saves the prefix cache of every worker to one file.",
    "The tap shows the messages that pass between the processes.",
    "A worker that freezes is killed, and its requests go on elsewhere.",
    "Batch jobs read a file of requests, and resume after a kill.",
]


def main(picture: str, question: str, url: str = "http://127.0.0.1:3000") -> None:
    def post(path: str, **body: Any) -> Any:
        reply = httpx2.post(f"{url}/v1/{path}", json=body, timeout=600)
        return reply.raise_for_status().json()

    embedded = post("embeddings", model="embed", input=[question, *NOTES])["data"]
    query, *vectors = (each["embedding"] for each in embedded)
    cosines = [sum(a * b for a, b in zip(query, each, strict=True)) for each in vectors]
    closest = [note for _, note in sorted(zip(cosines, NOTES, strict=True), reverse=True)[:3]]

    [best] = post("rerank", model="rerank", query=question, documents=closest, top_n=1)["results"]
    note = closest[best["index"]]
    print("Note:", note)

    data = base64.b64encode(Path(picture).read_bytes()).decode()
    image = {"url": f"data:{mimetypes.guess_type(picture)[0]};base64,{data}", "detail": "low"}
    content = [
        {"type": "image_url", "image_url": image},
        {"type": "text", "text": f"{note}\n{question}"},
    ]
    chat = {"messages": [{"role": "user", "content": content}], "temperature": 0, "max_tokens": 60}
    [choice] = post("chat/completions", model="chat", **chat)["choices"]
    print("Answer:", choice["message"]["content"].strip())


if __name__ == "__main__":
    main(*sys.argv[1:])
