"""Tiny checkpoints that follow a script, with chat templates in the common styles."""

import torch
import transformers

from tests.support import tiny

HERMES = """{{ bos_token }}
{%- if tools %}[tools]{% for tool in tools %}{{ tool | tojson }}{% endfor %}{% endif %}
{%- for m in messages %}[{{ m.role }}]{{ m.content }}
{%- for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
{%- endfor %}
{%- if add_generation_prompt %}[assistant]{% endif %}"""
THINKER = HERMES.replace(
    "{{ m.content }}",
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}",
).replace("[assistant]", "[assistant]{{ suffix }}")
LLAMA3 = """{{ bos_token }}
{%- if tools %}Environment: ipython {{ tools | tojson(indent=2) }}{% endif %}
{%- for m in messages %}[{{ m.role }}]
{%- if 'tool_calls' in m %}{% set f = m.tool_calls[0].function -%}
{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}
{%- else %}{{ m.content }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}[assistant]{% endif %}"""
TAGS = ["<tool_call>", "</tool_call>", "<|python_tag|>"]
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Today's weather, in °C.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"enum": ["Oslo", "Lima"]}},
            "required": ["city"],
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "clock"}}


def build(folder, template, *scripts, special=()):
    """Each string of a script is a token, and all but certain to follow the one before it.

    Returns, for each script, the `logit_bias` that makes a reply begin it. No string may recur.
    """
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": [*TAGS, *special]})
    tokenizer.add_tokens(
        [text for script in scripts for text in script if text not in (*TAGS, *special)]
    )
    tokenizer.chat_template = template
    tiny.build(folder, max_position_embeddings=2048)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    embedding = model.model.embed_tokens.weight.data
    head = model.lm_head.weight.data
    starts = []
    places = iter(range(embedding.shape[1]))
    for name, weight in model.named_parameters():
        weight.data.fill_("norm" in name)
    for script in scripts:
        ids = [*tokenizer.convert_tokens_to_ids(script), tokenizer.eos_token_id]
        starts.append({str(ids[0]): 20})
        for token, following, place in zip(ids, ids[1:], places, strict=False):
            embedding[token, place] = 1
            head[following, place] = 10
    assert torch.all(embedding.sum(1) <= 1)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return starts
