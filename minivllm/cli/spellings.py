"""What vLLM, llama-server and Ollama call our settings. It is docs/switching.md's source too."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

Arity = Literal[0, 1, "?", "+"]  # how many values follow a flag, as argparse counts them
Changes = Mapping[str, str]  # our settings' values, by name


class Spelling(NamedTuple):
    """With `to` it sets something. Without, it is refused if `lacking`, and else not needed."""

    names: str  # with spaces between them
    note: str = ""
    to: str = ""  # the setting
    convert: Callable[[list[str]], Changes] | None = None  # raises ValueError with the fix
    arity: Arity = 1
    lacking: bool = False
    harmless: tuple[str, ...] = ()  # values for which what we lack is not needed


def same(names: str, to: str, note: str = "") -> Spelling:
    return Spelling(names, note, to)


def words(names: str, to: str, ours: Mapping[str, str], note: str = "") -> Spelling:
    """`ours` has our value for each of theirs. Ours are taken too."""

    def convert(values: list[str]) -> Changes:
        if (word := values[0].lower()) not in (*ours, *ours.values()):
            raise ValueError(f"use one of {', '.join(ours)}")
        return {to: ours.get(word, word)}

    return Spelling(names, note, to, convert)


def needless(names: str, why: str, arity: Arity = 0) -> Spelling:
    return Spelling(names, why, arity=arity)


def lacking(names: str, instead: str, *harmless: str) -> Spelling:
    return Spelling(names, instead, arity="?", lacking=True, harmless=harmless)


def _length(values: list[str]) -> Changes:
    """vLLM's k is 1,000 and its K 1,024."""
    if values[0] in ("auto", "-1", "0"):
        return {}
    units = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}
    found = re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([kKmM])", values[0])
    return {"max_model_len": str(round(float(found[1]) * units[found[2]])) if found else values[0]}


def _names(values: list[str]) -> Changes:
    aliases = {"model_aliases": ",".join(values[1:])} if values[1:] else {}
    return {"served_model_name": values[0], **aliases}


def _adapters(values: list[str]) -> Changes:
    try:
        pairs = ["{name}={path}".format(**json.loads(v)) if v[:1] == "{" else v for v in values]
    except (ValueError, KeyError):
        raise ValueError("write each as NAME=PATH, or as JSON with a name and a path") from None
    return {"adapters": ",".join(pairs)}


def _origins(values: list[str]) -> Changes:
    return {"cors_origins": ",".join(re.findall(r"[^\s\[\]\"',]+", values[0]))}


def _layers(values: list[str]) -> Changes:
    return {"device": "cpu"} if values[0] == "0" else {}


FLOATS = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32"}
LEARNT = "tool calls and reasoning are learnt from the model's template"
IN_REQUEST = "send it in each request"

VLLM = (
    Spelling("--max-model-len", "", "max_model_len", _length),
    same("--max-num-seqs", "max_batch_size"),
    same("--max-num-batched-tokens", "max_batch_tokens"),
    Spelling("--served-model-name", "", "served_model_name", _names, "+"),
    words("--dtype", "dtype", {"auto": "auto", "half": "fp16", "float": "fp32", **FLOATS}),
    words("--kv-cache-dtype", "kv_dtype", {"auto": "auto", **FLOATS, "int8": "int8"}),
    same(
        "--gpu-memory-utilization",
        "kv_cache_fraction",
        "here it is the KV pool's share of the memory that the weights leave",
    ),
    Spelling("--lora-modules", "", "adapters", _adapters, "+"),
    same("--ssl-certfile", "tls_cert"),
    same("--ssl-keyfile", "tls_key"),
    Spelling("--allowed-origins", "", "cors_origins", _origins),
    same("--data-parallel-size -dp", "workers"),
    words("--distributed-executor-backend", "launcher", {"mp": "local", "ray": "ray"}),
    Spelling(
        "--no-enable-prefix-caching",
        "it becomes 0",
        "prefix_cache_mb",
        lambda _: {"prefix_cache_mb": "0"},
        0,
    ),
    needless("--enable-auto-tool-choice --enable-reasoning", LEARNT),
    needless("--tool-call-parser --reasoning-parser", LEARNT, 1),
    needless(
        "--enable-prefix-caching --enable-chunked-prefill --async-scheduling", "it is always on"
    ),
    needless("--enable-prompt-tokens-details", "usage always has the cached tokens"),
    needless("--enable-lora", "adapters can be loaded at any time"),
    needless(
        "--max-loras --max-lora-rank --max-cpu-loras", "an adapter takes the room it needs", 1
    ),
    needless("--trust-remote-code", "a model's own code is never run"),
    needless("--enforce-eager", "CUDA graphs are used only if they pass the self-check"),
    needless("--disable-log-requests --no-enable-log-requests", "no prompt is logged"),
    needless("--swap-space", "a preempted request is computed again", 1),
    needless("--block-size", "a block has 32 tokens", 1),
    needless("--guided-decoding-backend", "llguidance does all structured output", 1),
    lacking(
        "--quantization -q",
        "a quantized checkpoint is known by its files; for another, use --precision int8 or int4",
        *("awq", "awq_marlin", "gptq", "gptq_marlin", "gguf", "compressed-tensors", "mxfp4"),
    ),
    lacking(
        "--tensor-parallel-size -tp --pipeline-parallel-size -pp",
        "a model must fit one GPU; --precision int4 shrinks it, and --workers puts a copy on each",
        "1",
    ),
    lacking("--load-format", "name safetensors or GGUF files", "auto", "safetensors", "gguf"),
    lacking("--generation-config", "the model's is used; edit that file", "auto"),
    lacking("--cpu-offload-gb", "use --precision int4, or --device cpu", "0"),
    lacking("--speculative-config", "use --speculation and --draft-model"),
    lacking("--task --runner --convert", "a model's files say what it does; see --pooling", "auto"),
    lacking("--tokenizer --hf-overrides --rope-scaling", "edit a copy of the model's folder"),
    lacking("--download-dir", "set HF_HUB_CACHE"),
    lacking("--hf-token", "set HF_TOKEN"),
    lacking("--otlp-traces-endpoint", "set OTEL_EXPORTER_OTLP_ENDPOINT"),
    lacking("--uvicorn-log-level --disable-log-stats", "use --log-level"),
    lacking("--seed", IN_REQUEST),
)

LLAMA_SERVER = (
    same("-m -hf --hf-repo", "model"),
    Spelling(
        "-c --ctx-size",
        "here it is each request's, and all share one pool",
        "max_model_len",
        _length,
    ),
    same("-np --parallel", "max_batch_size"),
    same("-ub --ubatch-size", "max_batch_tokens"),
    same("-t", "threads"),
    same("-a --alias", "served_model_name"),
    same("-md --model-draft", "draft_model"),
    same("--chat-template-file", "chat_template"),
    same("--ssl-cert-file", "tls_cert"),
    same("--ssl-key-file", "tls_key"),
    words(
        "-ctk -ctv --cache-type-k --cache-type-v",
        "kv_dtype",
        {"f16": "fp16", "bf16": "bf16", "f32": "fp32", "q8_0": "int8"},
        "keys and values have one type",
    ),
    Spelling(
        "-ngl --gpu-layers --n-gpu-layers",
        "0 is the CPU; any other leaves all layers to a GPU if there is one",
        "device",
        _layers,
    ),
    needless("--jinja", "the model's template is always used"),
    needless("-fa --flash-attn", "attention is always fused", "?"),
    needless("-cb --cont-batching -kvu --kv-unified --metrics", "it is always on"),
    needless("--embedding --embeddings --rerank --reranking", "a model serves all that it can"),
    needless("-b --batch-size", "only -ub sizes a step", 1),
    needless("--mlock --no-mmap", "packed weights are mapped, and read in at the start"),
    lacking("--mmproj", "for images, name the model's safetensors"),
    lacking("--lora", "use --adapters NAME=PATH, with a PEFT folder"),
    lacking("-n --n-predict", "use --max-output-tokens, or send max_tokens", "-1"),
    lacking("--temp --top-k --top-p --min-p --repeat-penalty", IN_REQUEST),
)

# Ollama has variables. They are not read, since an Ollama on the same machine may need them.
OLLAMA = (
    same("OLLAMA_HOST", "port", "Ollama's clients look at 11434"),
    same("OLLAMA_CONTEXT_LENGTH", "max_model_len"),
    same("OLLAMA_NUM_PARALLEL", "max_batch_size"),
    same("OLLAMA_MAX_QUEUE", "queue_high"),
    same("OLLAMA_KEEP_ALIVE", "keep_alive_s", "in seconds, for the models of --models"),
    same("OLLAMA_KV_CACHE_TYPE", "kv_dtype"),
    same("OLLAMA_ORIGINS", "cors_origins"),
)
