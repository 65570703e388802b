"""Ids to text, against what transformers makes of all the ids at once."""

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from minivllm.tokenizer.incremental import IncrementalDetokenizer
from minivllm.tokenizer.token_bytes import TokenBytes
from minivllm.wire import messages as m
from tests.support import tiny

TEXTS = st.lists(
    st.sampled_from(["My", " dog", " likes", " to", " ", "\n", "天气", "🎉", "👩‍💻", "é", "."]),
    min_size=2,
    max_size=12,
).map("".join)


class Vocabulary:
    def __init__(self, tokenizer, folder):
        tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
        self.tokenizer = tokenizer
        self.token_bytes = TokenBytes(str(folder / "tokenizer.json"))

    def ids(self, text):
        return self.tokenizer(text, add_special_tokens=False).input_ids

    def stream(self, prompt, reply, stop=(), ends=()):
        request = m.SequenceRequest("a", 1, prompt, len(reply), None, list(stop), list(ends))
        detokenizer = IncrementalDetokenizer(m.Started(request, 0), self.token_bytes)
        texts = [detokenizer.push(token) for token in reply if not detokenizer.finish]
        return texts, detokenizer.finish


@pytest.fixture(scope="module", params=["sentencepiece", "gpt2", tiny.SMOL])
def vocabulary(request, tmp_path_factory):
    made_here = request.param == "sentencepiece"
    load = transformers.AutoTokenizer.from_pretrained
    tokenizer = tiny.tokenizer() if made_here else load(request.param)
    return Vocabulary(tokenizer, tmp_path_factory.mktemp("vocabulary"))


@given(TEXTS, TEXTS)
def test_prompt_plus_deltas_equals_all_ids_decoded_together(vocabulary, before, after):
    prompt = vocabulary.tokenizer(before).input_ids
    reply = vocabulary.ids(after)
    deltas, _ = vocabulary.stream(prompt, reply)
    decode = lambda ids: vocabulary.tokenizer.decode(ids, skip_special_tokens=True)  # noqa: E731
    assert decode(prompt) + "".join(deltas) == decode(prompt + reply)
    assert "\ufffd" not in "".join(deltas)


def test_the_first_space_is_kept_after_text_and_dropped_after_a_bare_bos(tmp_path):
    vocabulary = Vocabulary(tiny.tokenizer(), tmp_path)
    play = vocabulary.ids("play")
    assert vocabulary.stream([1, *vocabulary.ids("My dog likes to")], play)[0] == [" play"]
    assert vocabulary.stream([1], play)[0] == ["play"]


def test_a_prompt_that_ends_inside_a_character(vocabulary):
    ids = vocabulary.ids("My 🦩 dog")
    inside = len(vocabulary.ids("My 🦩")) - 1
    assert "".join(vocabulary.stream(ids[:inside], ids[inside:])[0]) == "🦩 dog"


def test_a_character_cut_by_the_limit_is_marked(vocabulary):
    deltas, finish = vocabulary.stream(vocabulary.ids("My"), vocabulary.ids("🦩")[:-1])
    assert ("".join(deltas).strip(), finish.reason) == ("\ufffd", "length")


@given(st.text("ab天", min_size=1), st.lists(st.text("ab天", min_size=1, max_size=4), max_size=3))
def test_no_part_of_a_stop_string_is_sent(vocabulary, text, stops):
    prompt, reply = vocabulary.ids("My"), vocabulary.ids(text)
    plain, _ = vocabulary.stream(prompt, reply)
    deltas, finish = vocabulary.stream(prompt, reply, stops)
    seen = "".join(plain[: len(deltas)])
    cut = min((seen.index(stop) for stop in stops if stop in seen), default=None)
    assert "".join(deltas) == seen[:cut]
    assert not any(stop in "".join(plain[: len(deltas) - 1]) for stop in stops)
    assert (finish.reason, finish.completion_tokens) == (
        ("length", len(reply)) if cut is None else ("stop_sequence", len(deltas))
    )


def test_text_is_held_only_while_it_could_become_a_stop(tmp_path):
    vocabulary = Vocabulary(tiny.tokenizer(), tmp_path)
    reply = [*vocabulary.ids("dog likes to play dog"), 2]
    deltas, finish = vocabulary.stream(vocabulary.ids("My"), reply, ["dog likes it"], ends=[2])
    assert (deltas, finish.reason) == ([" ", "", "dog likes to", " play", " ", "dog"], "stop")
