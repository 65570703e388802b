"""Check a chat template with no model: its own renderings are the oracle for what we read back."""

import contextlib
import json
import random
import re

import jsonschema
import llguidance
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from minivllm.api.bodies import ChatBody
from minivllm.errors import RequestError
from minivllm.tokenizer.chat.conventions import write_calls
from minivllm.tokenizer.chat.model import ChatModel
from minivllm.tokenizer.chat.template import ChatTemplate
from minivllm.tokenizer.deltas import DeltaWriter
from minivllm.tokenizer.parsers.markers import after_common_prefix
from minivllm.wire import messages as m

SPECIAL = {"bos_token": "<s>", "eos_token": "</s>"}
TYPES = {"city": "string", "code": "string", "days": "integer", "hot": "boolean", "note": "string"}
TYPES |= {"tags": "array", "where": "object"}
PROPERTIES = {key: {"type": kind, "description": key} for key, kind in TYPES.items()}
PROPERTIES["tags"]["items"] = {"type": "string"}
CALLS = [
    ("forecast", {"city": "Tromsø", "code": "007", "days": 3, "hot": False}),
    ("forecast", {"note": ' if a < b:\n\tsay("it\'s \\n", {1: [2]})\n\n', "tags": ["a, b", "]"]}),
    ("forecast", {"city": "", "where": {"at": [1.5, -2], "name": "x"}}),
    ("get-time_2", {}),
]
BOUNDED = {
    "city": {"enum": ["Oslo", "Lima"]},
    "code": {"type": "string", "pattern": "^[0-9]{3}$"},
    "days": {"type": "integer", "minimum": 1, "maximum": 9},
    "note": {"type": "string"},
    "tags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
}


def tool(name, properties, required=(), **more):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    function = {"name": name, "description": "A tool.", "parameters": parameters, **more}
    return {"type": "function", "function": function}


TOOLS = [tool("forecast", PROPERTIES), tool("get-time_2", {})]
STRICT = [
    tool("forecast", BOUNDED, ["city", "days"], strict=True),
    tool("get-time_2", {}, strict=True),
]


def with_calls(calls, before="", after="{% if m.role == 'assistant' %}</s>{% endif %}"):
    """Return a template that writes `calls` for a turn that has any. There `f` is a function."""
    return (
        "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
        "{% for m in messages %}<|{{ m.role }}|>"
        + before
        + "{{ m.content }}{% if m.tool_calls %}"
        + calls.replace("{each}", "{% for c in m.tool_calls %}{% set f = c.function %}")
        .replace("{pairs}", "{% for key, value in f.arguments.items() %}")
        .replace("{end}", "{% endfor %}")
        .replace("{comma}", "{{ ', ' if not loop.last }}")
        .replace("{value}", "{{ value if value is string else value | tojson }}")
        + "{% endif %}"
        + after
        + "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )


# A template for each way of writing calls. No model has these very ones.
OURS = {
    "list": with_calls(
        '[CALLS][{each}{"with": {{ f.arguments | tojson }}, "n": {{ loop.index }}, "use": "'
        '{{ f.name }}"}{comma}{end}]'
    ),
    "named": with_calls(
        "{each}<|do|>{{ c.id }}<|as|>tools.{{ f.name }}:{{ loop.index0 }}\n```\n"
        "{{ f.arguments | tojson }}\n```{end}"
    ),
    "text": with_calls("{each}<do {{ f.name }}>{{ '' + f.arguments }}</do>{end}"),
    "xml": with_calls(
        "{each}{{ '\n' }}<call={{ f.name }}>\n{pairs}<arg={{ key }}>\n{{ value }}\n</arg>\n"
        "{end}</call>{end}",
        before="{% if m.thinking %}<|ponder|>{{ m.thinking }}<|answer|>{% endif %}",
    ),
    "keys": with_calls(
        "{each}<tool_call>{{ f.name }}\n{pairs}<arg_key>{{ key }}</arg_key>\n<arg_value>"
        "{value}</arg_value>{end}</tool_call>{end}"
    ),
    "typed": with_calls(
        '<all>{each}<one is="{{ f.name }}">{pairs}<{{ key }} raw="{{ value is string }}">'
        "{value}</{{ key }}>{end}</one>{end}</all>"
    ),
    "python": with_calls(
        "[{each}{{ f.name }}({pairs}{{ key }}={{ '%r' % (value,) }}{comma}{end}){comma}{end}]"
    ).replace("{{ m.content }}", "{{ m.content if not m.tool_calls }}"),
    "quoted": with_calls(
        "{% macro put(v) %}{% if v is string %}<|q|>{{ v }}<|q|>{% elif v is mapping %}{{ '{' }}"
        "{% for k in v %}{{ k }}:{{ put(v[k]) }}{comma}{end}}{% elif v is sequence %}["
        "{% for x in v %}{{ put(x) }}{comma}{end}]{% else %}{{ v | tojson }}{% endif %}"
        "{% endmacro %}"
        "{each}<|run|>{{ f.name }}{{ put(f.arguments) }}<|ran|>{end}"
    ),
    "instructed": "{% if tools %}Reply <|tool_call|> and a list. {% endif %}" + with_calls(""),
    "harmony": (
        "{{ tools }}{% for m in messages %}<|start|>{{ m.role }}{% if m.tool_calls %}"
        "{% set f = m.tool_calls[0].function %}{% if m.thinking %}<|channel|>analysis<|message|>"
        "{{ m.thinking }}<|end|><|start|>assistant{% endif %} to=functions.{{ f.name }}<|channel|>"
        "commentary <|constrain|>json<|message|>{{ f.arguments | tojson }}<|call|>{% else %}"
        "{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>"
        "{% endif %}{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
    ),
}


class Model:
    """A template with a tokenizer of bytes. With `special`, each tag of its source is a token."""

    def __init__(self, source, end_tokens=(), special=True):
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        self.tokenizer = Tokenizer(models.BPE({each: at for at, each in enumerate(alphabet)}, []))
        self.tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        self.tokenizer.decoder = decoders.ByteLevel()
        self.end_tokens = ["</s>", *end_tokens]
        tags = re.findall(r"<\|[^<>\s]+>|</?(?:think|tool_call|arg_value)>|\[[A-Z_]{4,}\]", source)
        self.tokenizer.add_special_tokens(sorted({*self.end_tokens, *tags * special}))
        self.ends = list(map(self.tokenizer.token_to_id, self.end_tokens))
        manifest = m.Manifest(1, "", [], [], "", "", {}, 0, 0, self.ends, [], {}, {}, SPECIAL, [])
        self.template = ChatTemplate(source, SPECIAL)
        self.chat = ChatModel(manifest, self.tokenizer, source)

    def ask(self, messages, **fields):
        """Return the prompt, the grammar, and the request as the detokenizer gets it."""
        request = ChatBody.check({"messages": messages, **fields}).message("a")
        prompt = self.chat.render(request.prompts[0], json.loads(request.prompts[0].turns))
        shared = m.SequenceRequest("a/0", 1, [1], 10**6, m.Sampling(0, 0, 1, 0), [], [-1])
        return prompt, self.chat.prepare(request, prompt, shared), shared

    def read(self, shared, reply, size):
        """Return the reasoning, content and calls of a reply that comes `size` bytes at a time."""
        for token in self.end_tokens:
            reply = reply.partition(token)[0]
        added = {token.content for token in self.tokenizer.get_added_tokens_decoder().values()}
        pieces = [b"x", b"x"]
        for part in re.split(f"({'|'.join(map(re.escape, added))})", reply):
            data = part.encode()
            pieces += (
                [part]
                if part in added
                else [data[at : at + size] for at in range(0, len(data), size)]
            )
        writer = DeltaWriter(m.Started(shared, 0), _Pieces(pieces))
        deltas = writer.add_tokens([*range(2, len(pieces)), -1])
        calls = []
        for part in (part for delta in deltas for part in delta.calls or ()):
            calls += [[part.name, ""]] * (part.name is not None)
            calls[part.index][1] += part.arguments
        texts = ("".join(getattr(delta, key) for delta in deltas) for key in ("reasoning", "text"))
        return *texts, [(name, json.loads(arguments)) for name, arguments in calls]


class _Pieces(list):
    """Stands in for `TokenBytes`: token i is piece i, and special if that is a string."""

    def within(self, token):
        return b"" if isinstance(self[token], str) else self[token]

    def display(self, token):
        return self.within(token) or self[token].encode()

    def text(self, token):
        return ""

    at_start = within


def user(text):
    return {"role": "user", "content": text}


def calling(calls, first_id=0, text=False, **fields):
    listed = [
        {
            "id": f"call{first_id + at:05}",
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(given) if text else given},
        }
        for at, (name, given) in enumerate(calls)
    ]
    return {"role": "assistant", "content": "", "tool_calls": listed, **fields}


def written_reply(model, calls, **fields):
    """Return what the template writes for these calls after its generation prompt, or None."""
    tools = [tool(each["function"]["name"], {"city": PROPERTIES["city"]}) for each in TOOLS]
    prompt = model.template.render([user("Q?")], tools=tools).partition("Q?")[2]
    for text, content in ((False, ""), (True, ""), (False, None), (True, None)):
        turn = calling(calls, text=text, **{"content": content, "reasoning_content": ""} | fields)
        with contextlib.suppress(RequestError):
            turns = [user("Q?"), turn]
            whole = model.template.render(turns, tools=tools, add_generation_prompt=False)
            reply = after_common_prefix(whole.partition("Q?")[2], prompt)
            if all(reply.count(name) >= [n for n, _ in calls].count(name) for name, _ in calls):
                return reply
    return None


def check_calls(model):
    """If the template shows no calls, the reply is what we write for them in a history."""
    _, _, shared = model.ask([user("Q?")], tools=TOOLS)
    shows_calls = written_reply(model, CALLS[:1]) is not None
    cases = [([call], {}) for call in CALLS] + [
        (CALLS, {}),
        (CALLS[:1], {"content": "Let me see."}),
    ]
    for calls, fields in cases:
        if not shows_calls:
            reply = write_calls(calling(calls)["tool_calls"], shared.markup.calls)
        elif (reply := written_reply(model, calls, **fields)) is None:
            continue  # the template takes one call a turn
        if shared.thinking == "begun" and shared.markup.end_think not in reply:
            reply = shared.markup.end_think + reply
        if fields and any(end in reply.partition(calls[0][0])[0] for end in model.end_tokens):
            continue  # the template ends a turn between its text and its calls
        for size in (1, 2, 7, 10**6):
            _, content, read = model.read(shared, reply, size)
            assert read == calls, (reply, read, content)
            assert content.strip() in ("", fields.get("content")), (reply, content)


def walk(model, grammar, seed):
    """Return a random reply that the grammar allows. It prefers tags, so that it ends."""
    vocabulary = llguidance.LLTokenizer(model.tokenizer.to_str(), None, model.ends)
    matcher = llguidance.LLMatcher(vocabulary, grammar, log_level=0)
    chance, tokens = random.Random(seed), []
    while True:
        mask = matcher.compute_logit_bias()
        assert not matcher.is_error(), matcher.get_error()
        allowed = [token for token, bias in enumerate(mask) if bias]
        if len(allowed) > 50 and chance.random() < 0.3:  # free text: spell out a marker
            wanted = chance.choice(re.findall(r'"((?:[^"\\\n]|\\.)+)"', grammar) or ["a"])
            spelt = model.tokenizer.encode(json.loads(f'"{wanted}"')).ids
            if matcher.validate_tokens(spelt) == len(spelt):
                matcher.consume_tokens(spelt)
                tokens += spelt
                continue
        tags = [token for token in allowed if token > 255]
        token = chance.choice(tags if tags and chance.random() < 0.3 else allowed)
        if token in model.ends:
            return model.tokenizer.decode(tokens, skip_special_tokens=False)
        matcher.consume_token(token)
        tokens.append(token)
        assert len(tokens) < 20000, "the reply never ends"


def check_grammar(model, seeds=3):
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in STRICT}
    for choice in ("required", "auto"):
        _, grammar, shared = model.ask([user("Q?")], tools=STRICT, tool_choice=choice)
        for seed in range(seeds):
            _, content, calls = model.read(shared, reply := walk(model, grammar, seed), 3)
            assert choice == "auto" or (calls and not content.strip()), (reply, content)
            for name, arguments in calls:
                assert jsonschema.Draft202012Validator(schemas[name]).is_valid(arguments), reply


def conversations():
    def system(text):
        return {"role": "system", "content": text}

    def said(text):
        return {"role": "assistant", "content": text}

    def call(*cities, **fields):
        turn = calling([("forecast", {"city": city}) for city in cities], text=True, **fields)
        for each, city in zip(turn["tool_calls"], cities, strict=True):
            each["id"] = f"call_abcdefgh{city}ijklmnopqrs"
        return turn

    def result(city, text):
        return {"role": "tool", "tool_call_id": f"call_abcdefgh{city}ijklmnopqrs", "content": text}

    yield [system("t1"), system("t2"), user("t3"), user("t4"), said("t5"), system("t6"), user("t7")]
    yield [system("t1"), said("t2"), said("t3"), user("t4"), system("t5")]
    yield [user("t1"), call("c1"), result("c1", "t2"), user("t3")]
    yield [
        user("t1"),
        call("c1", "c2"),
        result("c1", "t2"),
        result("c2", "t3"),
        said("t4"),
        user("t5"),
    ]
    yield [
        *(system("t1"), user("t2"), call("c1", content="c3"), result("c1", "t3"), system("t4")),
        *(call("c2", content="c4"), result("c2", "t5"), said("t6"), user("t7")),
    ]


def check_conversations(model):
    for turns in conversations():
        turns = json.loads(re.sub(r'"([tc]\d)(\\?")', r'"zz\1\2', json.dumps(turns)))
        for tools in (TOOLS, []):
            prompt = model.ask(turns, tools=tools)[0]
            sent = re.findall(r"zz[tc]\d", json.dumps(turns))
            assert set(sent) <= set(re.findall(r"zz[tc]\d", prompt)), (turns, prompt[-600:])
            order = [mark for mark in sent if "t" in mark]
            assert sorted(order, key=prompt.index) == order, (turns, prompt[-600:])
