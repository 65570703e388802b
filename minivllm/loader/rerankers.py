"""Decoders that rerank by answering yes or no, and the setting `pooling`."""

import json
import re

from msgspec.structs import replace
from tokenizers import Tokenizer

from minivllm.errors import ModelError
from minivllm.wire.messages import Manifest
from minivllm.wire.messages.pooling import Classifier, HeadActivation, HeadLayer

RERANKER = "it is a reranker; use /v1/rerank"
# Those whose logits are a plain product, with no scale, cap or bias.
PLAIN_HEADS = re.compile(r"llama|mistral|mixtral|qwen\w+|gemma|gemma3\w*|smollm3|lfm2")
QWEN3_TASK = "Given a web search query, retrieve relevant passages that answer the query"
QWEN3_PROMPT = (  # word for word what Qwen3's rerankers were trained on
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    f"<|im_start|>user\n<Instruct>: {QWEN3_TASK}\n<Query>: {{query}}\n<Document>: {{document}}"
    "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
SLOTS = {
    QWEN3_TASK: f"messages[0].content if messages[2] else {json.dumps(QWEN3_TASK)}",
    "{query}": "messages[-2].content",
    "{document}": "messages[-1].content",
}


def yes_or_no(architecture: str, answers: list[int], activation: HeadActivation) -> Classifier:
    """Return the head that takes the logit of the second answer, if any, from the first's."""
    if not PLAIN_HEADS.fullmatch(architecture):
        raise ModelError(f"a {architecture!r} model cannot rerank by its logits for yes and no")
    layer = HeadLayer("linear", "lm_head", len(answers), tokens=answers)
    return Classifier(["lasttoken"], [layer], ["yes"], activation, contrast=True)


def as_template(prompt: str) -> str:
    """Turn a prompt with {query} and {document} in it into Jinja."""
    parts = re.split(f"({'|'.join(map(re.escape, SLOTS))})", prompt)
    values = (SLOTS.get(part) or json.dumps(part, ensure_ascii=False) for part in parts)
    return "".join(f"{{{{ {value} }}}}" for value in values)


def apply_pooling_setting(manifest: Manifest, setting: str) -> Manifest:
    """The setting stands in for a mode that we lack, but not for a module that we lack."""
    if setting == "rank" or (setting == "auto" and _named_as_reranker(manifest)):
        return _as_reranker(manifest)
    if setting == "auto":
        return manifest
    if manifest.pooler.classifier and manifest.cannot_generate:
        raise ModelError(f"{manifest.name} gives scores, so it cannot have pooling = {setting}")
    cause = manifest.cannot_embed if manifest.pooling else ""
    mode = "lasttoken" if setting == "last" else setting
    return replace(manifest, pooling=[mode], cannot_embed=cause)


def _named_as_reranker(manifest: Manifest) -> bool:
    """Only the name tells the first of Qwen3's rerankers from its chat models."""
    name = manifest.name.rstrip("/").rpartition("/")[2].lower()
    return manifest.decoder["architecture"] == "qwen3" and "rerank" in name


def _as_reranker(manifest: Manifest) -> Manifest:
    classifier = manifest.pooler.classifier
    if classifier and (classifier.pair_template or manifest.pooler.bidirectional):
        return manifest
    tokenizer = Tokenizer.from_file(manifest.tokenizer_file)
    if classifier is None:
        if cause := manifest.cannot_generate:
            raise ModelError(f"{manifest.name} cannot rerank, as it cannot answer: {cause}")
        answers = [_token(manifest, tokenizer, word) for word in ("yes", "no")]
        classifier = yes_or_no(manifest.decoder["architecture"], answers, "sigmoid")
    _token(manifest, tokenizer, "<|im_start|>")
    classifier = replace(classifier, pair_template=as_template(QWEN3_PROMPT))
    return replace(manifest, pooler=replace(manifest.pooler, classifier=classifier))


def _token(manifest: Manifest, tokenizer: Tokenizer, text: str) -> int:
    if (token := tokenizer.token_to_id(text)) is None:
        raise ModelError(f"{manifest.name} cannot rerank as Qwen3 does: it has no token {text!r}")
    return int(token)
