"""Fields of other servers that change a prompt or a reply in ways that minivllm cannot."""

from typing import Any

from minivllm.api.checks import Json
from minivllm.errors import RequestError

Unsupported = dict[str, tuple[Any, ...]]  # fields, each with the values that ask for nothing

_OPENAI: Unsupported = {
    "best_of": (1,),
    "suffix": ("",),
    "functions": ([],),
    "function_call": ("none",),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    **dict.fromkeys(("audio", "moderation", "web_search_options"), ()),
}
_VLLM: Unsupported = {
    "min_tokens": (0,),
    "length_penalty": (1,),
    "include_reasoning": (True,),
    **dict.fromkeys(("bad_words", "logits_processors", "logprob_token_ids"), ([],)),
    **dict.fromkeys(("mm_processor_kwargs", "kv_transfer_params", "vllm_xargs"), ({},)),
    **dict.fromkeys(("prompt_logprobs", "prompt_embeds", "truncate_prompt_tokens"), ()),
    **dict.fromkeys(("use_beam_search", "repetition_detection", "chat_template"), ()),
    **dict.fromkeys(("return_token_ids", "return_tokens_as_token_ids"), ()),
    **dict.fromkeys(("structural_tag", "guided_whitespace_pattern"), ()),
}
SAMPLERS: Unsupported = {  # llama-server's, and so Ollama's
    **dict.fromkeys(("mirostat", "dynatemp_range", "dry_multiplier", "xtc_probability"), (0,)),
    **dict.fromkeys(("typical_p", "tfs_z"), (1,)),
    **dict.fromkeys(("top_n_sigma", "adaptive_target"), (0, -1)),
    "min_keep": (0, 1),
    "samplers": (),
}
_LLAMA_SERVER: Unsupported = {
    "n_cmpl": (1,),
    "t_max_predict_ms": (0, -1),
    "reasoning_format": ("auto", "deepseek"),
    **dict.fromkeys(("n_indent", "n_probs"), (0,)),
    **dict.fromkeys(("lora", "response_fields", "grammar_triggers", "image_data"), ([],)),
    **dict.fromkeys(("grammar_lazy", "post_sampling_probs", "return_tokens"), ()),
}
ANYWHERE = _OPENAI | _VLLM | SAMPLERS | _LLAMA_SERVER
WITHOUT_A_TEMPLATE: Unsupported = {
    **dict.fromkeys(("tools", "documents"), ([],)),
    **dict.fromkeys(("continue_final_message", "thinking_token_budget"), ()),
    "tool_choice": ("none", "auto"),
    "truncation": ("disabled",),
    "reasoning_effort": ("none",),
}
IN_EMBEDDINGS: Unsupported = {
    "embd_normalize": (2,),
    "embed_dtype": ("float32",),
    "endianness": ("native", "little"),
}


def refuse_unsupported(fields: Json, unsupported: Unsupported, prefix: str = "") -> None:
    for name, value in fields.items():
        neutral = unsupported.get(name)
        if neutral is None or value is None or value in neutral:
            continue
        # False turns a feature off, which is neutral unless the feature is on by default.
        if value is not False or any(each is True for each in neutral):
            param = prefix + name
            raise RequestError(f"{param} is not supported here", "unsupported_parameter", param)
