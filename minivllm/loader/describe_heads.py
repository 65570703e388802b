"""A manifest's fields for what a model gives besides text: embeddings, or a classifier's scores."""

import json
from typing import Any

import msgspec

from minivllm.errors import ModelError
from minivllm.loader.pooling import UNREADABLE, Pipeline, torch_activation
from minivllm.loader.rerankers import RERANKER, yes_or_no
from minivllm.models.config import Unsupported
from minivllm.models.encoders.base import EncoderConfig
from minivllm.wire.messages.pooling import Classifier, HeadActivation, HeadLayer

PROBLEMS: dict[str, HeadActivation] = {
    "regression": "identity",
    "single_label_classification": "softmax",
    "multi_label_classification": "sigmoid",
}


def describe_heads(hf: Any, model: object, tokenizer: Any, pipeline: Pipeline) -> dict[str, Any]:
    """`hf` and `tokenizer` are transformers' own, and `model` is our config."""
    config = pipeline.config
    try:
        config.classifier = classifier = _classifier(hf, model, pipeline)
    except (Unsupported, *UNREADABLE) as error:
        raise ModelError(f"the model's classifier is not usable: {error}") from None
    if isinstance(model, EncoderConfig):
        config.bidirectional = True
        typed = "token_type_ids" in tokenizer.model_input_names
        config.token_types = typed and model.type_vocab_size > 1
        stated = config.default_length or int(tokenizer.model_max_length)
        config.default_length = min(stated, model.max_position_embeddings)
    else:  # a decoder's context is for generating too, and its embeddings are as they always were
        config.default_length = None
        config.normalize = True
        if classifier:
            classifier.pair_template = _pair_template(tokenizer, pipeline)
        else:
            config.default_prompt = ""
    cause = pipeline.fault
    if classifier:
        config.layers = []
        cause = RERANKER if len(classifier.labels) == 1 else "it is a classifier; use /classify"
    modes = ["mean"] if classifier else pipeline.modes
    return {"pooling": modes, "cannot_embed": cause, "pooler": msgspec.to_builtins(config)}


def is_classifier(hf: Any) -> bool:
    return bool((hf.architectures or [""])[0].endswith("ForSequenceClassification"))


def _classifier(hf: Any, model: object, pipeline: Pipeline) -> Classifier | None:
    if pipeline.answers:
        return yes_or_no(hf.model_type, pipeline.answers, _activation(hf, 1, pipeline))
    if pipeline.scores and not pipeline.fault:
        modes, layers = pipeline.modes, pipeline.config.layers
    elif not is_classifier(hf):
        return None
    elif isinstance(model, EncoderConfig):
        mode, layers = model.classifier(hf)
        modes = [mode]
    else:
        modes, layers = ["lasttoken"], [HeadLayer("linear", "score", hf.num_labels)]
    count = layers[-1].outputs
    names = hf.id2label if len(hf.id2label) == count else {}
    labels = [str(names.get(index, f"LABEL_{index}")) for index in range(count)]
    return Classifier(modes, layers, labels, _activation(hf, count, pipeline))


def _activation(hf: Any, labels: int, pipeline: Pipeline) -> HeadActivation:
    """One label's score is as `CrossEncoder` gives it, and several are as in transformers."""
    if labels > 1:
        return PROBLEMS.get(hf.problem_type, "softmax")
    newer = (getattr(hf, "sentence_transformers", None) or {}).get("activation_fn")
    older = getattr(hf, "sbert_ce_default_activation_function", None)
    return torch_activation(pipeline.score_activation or newer or older or "Sigmoid")


def _pair_template(tokenizer: Any, pipeline: Pipeline) -> str:
    source = tokenizer.chat_template
    if not isinstance(source, str) or pipeline.template_variables is None:
        return ""
    plain = {k: v for k, v in pipeline.template_variables.items() if isinstance(v, bool | str)}
    settings = (f"{{% set {name} = {json.dumps(value)} %}}" for name, value in plain.items())
    return "".join(settings) + source
