"""Images in the engine: as transformers sees them, and the same whatever else happens."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from minivllm import LLM, SamplingParams
from minivllm.api.bodies import ChatBody
from minivllm.control import pixels
from minivllm.errors import RequestError
from minivllm.kernels import device_memory
from minivllm.scheduler import image_gate
from minivllm.settings import EngineSettings
from minivllm.wire import messages as m
from minivllm.worker.image_encoder import ImageEncoder
from tests.support.engine import change, greedy, lose_worker
from tests.support.vision import PLACEHOLDERS, TOKENS, messages, oracle_logprobs, part, picture

FAMILIES = pytest.mark.parametrize("family", TOKENS)
WIDE, TALL, SPECK = picture(131, 70), picture(45, 160, seed=1), picture(3, 2, seed=2)
LEAD = "My dog likes to play. " * 12  # fills a block or two
CHATS = [
    [[WIDE, "My dog"]],
    [[LEAD, TALL, SPECK, "and"], ["to play"], ["My", WIDE]],
    [["My dog has no picture"]],
]
SAMPLED = SamplingParams(max_tokens=24, seed=1, logprobs=3, ignore_eos=True)


def replies(llm, chats=CHATS, params=SAMPLED):
    """Each reply's tokens, with their logprobs to the bit."""
    return [each.logprobs for each in llm.chat([messages(*chat) for chat in chats], params)]


def encodings(llm):
    """A list that gets the digest of each image that the worker encodes."""
    found, worker = [], llm._ring.worker
    handle = worker.handle

    def spy(message, defer):
        found.extend([message.digest] if isinstance(message, m.EncodeImage) else [])
        handle(message, defer)

    worker.handle = spy
    return found


def blocks_before_image(model):
    """Count the tokens in the whole blocks before an image that follows LEAD."""
    ids = model.inputs([[LEAD, WIDE]])["input_ids"][0].tolist()
    return ids.index(model.model.config.image_token_id) // 32 * 32


def assert_as_transformers(model, llm, chat, sent=None, **options):
    [reply] = llm.chat(sent or messages(*chat), greedy(6, logprobs=20))
    inputs = model.inputs(chat, **options)
    assert reply.prompt_tokens == inputs["input_ids"].shape[1]
    expected = oracle_logprobs(model.model, inputs, reply.token_ids)
    for entry, row in zip(reply.logprobs, expected, strict=True):
        assert list(entry.top.values()) == pytest.approx(row[list(entry.top)].tolist(), abs=2e-3)


@FAMILIES
@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_logprobs_match_transformers(checkpoint, family, backend):
    model = checkpoint(family)
    llm = LLM(model.folder, backend=backend, max_batch_tokens=37)
    for chat in CHATS:
        assert_as_transformers(model, llm, chat)


def test_low_detail_is_smolvlm_with_no_tiles(checkpoint):
    model = checkpoint("smolvlm")
    sent = messages([part(WIDE, detail="low")])
    assert_as_transformers(model, LLM(model.folder), [[WIDE]], sent, do_image_splitting=False)


@FAMILIES
def test_the_bits_depend_on_no_batch_chunk_cache_thread_draft_or_worker(checkpoint, family):
    folder = checkpoint(family).folder
    plain = LLM(folder, prefix_cache_mb=0, speculation="off")
    alone = [replies(plain, [chat])[0] for chat in CHATS]
    chunked = LLM(folder, max_batch_tokens=19, threads=2, speculation="self", min_acceptance=0)
    assert replies(chunked) == alone
    assert replies(chunked) == alone  # from the cache
    drafted = LLM(folder, draft_model=str(folder), max_batch_tokens=50)
    first = drafted._ring.worker
    lose_worker(drafted, after_steps=4)
    assert replies(drafted) == alone
    assert drafted._ring.worker is not first


@FAMILIES
def test_the_cache_tells_images_apart_and_each_is_encoded_once(checkpoint, family):
    folder = checkpoint(family).folder
    llm, other = LLM(folder), picture(*WIDE.size, seed=9)
    encoded = encodings(llm)

    def ask(image, lead=LEAD, **more):
        return llm.chat(messages([lead, image, LEAD]), greedy(8, logprobs=1, **more))[0]

    first, count = ask(WIDE), len(encoded)
    assert ask(WIDE).cached_tokens > first.prompt_tokens - 33
    assert ask(WIDE, lead="Another").cached_tokens == 0
    assert len(encoded) == count
    second = ask(other)
    assert second.cached_tokens == blocks_before_image(checkpoint(family)) > 0
    assert second.logprobs != first.logprobs
    assert [second.logprobs] == replies(LLM(folder), [[[LEAD, other, LEAD]]], greedy(8, logprobs=1))
    assert ask(WIDE, cache_salt="another caller").logprobs == first.logprobs
    assert len(set(encoded)) == len(encoded) == 3 * count


def test_unused_images_are_dropped_and_cached_blocks_need_none(checkpoint, monkeypatch):
    monkeypatch.setattr(image_gate, "IDLE_TOKENS", 20)  # two tiles
    llm = LLM(checkpoint("smolvlm").folder)
    encoded, chat = encodings(llm), [[[WIDE, LEAD]]]
    first = replies(llm, chat)
    assert replies(llm, chat) == first and len(encoded) == 7
    assert len(llm._ring.worker.model_runner.images) == 2


def test_a_request_that_leaves_stops_the_encoding_of_its_tiles(checkpoint):
    llm = LLM(checkpoint("smolvlm").folder)
    encoded, ring = encodings(llm), llm._ring
    ring._mail.append((m.TOKENIZER, ChatBody.check({"messages": messages([WIDE])}).message("gone")))
    ring._settle()
    ring._mail.append((m.TOKENIZER, m.Abort("gone", [0])))
    replies(llm, CHATS[2:])
    assert len(encoded) == image_gate.AT_ONCE
    replies(llm, CHATS[:1])
    assert len(encoded) == 7


def test_a_server_holds_only_so_many_pixels(checkpoint, monkeypatch):
    monkeypatch.setattr(pixels, "MAX_BYTES", 72 * 72 * 3)  # one image
    llm = LLM(checkpoint("gemma3").folder)
    llm._ring._stages[m.SCHEDULER]._in_process = False
    expected = replies(llm, CHATS[:1])
    with pytest.raises(RequestError, match="overloaded: open requests hold"):
        replies(llm, CHATS[:1] * 2)
    replies(llm, CHATS[2:])  # meanwhile the other of the two is aborted
    assert replies(llm, CHATS[:1]) == expected


def test_a_saved_image_needs_no_tower_and_is_never_recomputed_from_tokens(checkpoint, tmp_path):
    folder, chat = checkpoint("smolvlm").folder, messages([LEAD, WIDE, LEAD])
    llm = LLM(folder)
    [cold] = llm.chat(chat, SAMPLED)
    change(llm, "save", name=(name := tmp_path.name[-20:]))
    restored = LLM(folder)
    change(restored, "load", name=name)
    encoded = encodings(restored)
    assert restored.chat(chat, SAMPLED)[0].logprobs == cold.logprobs and not encoded

    other_bits = LLM(folder, kv_dtype="fp16")
    loaded = change(other_bits, "load", name=name).content
    assert loaded["tokens"] == blocks_before_image(checkpoint("smolvlm"))
    expected = LLM(folder, kv_dtype="fp16").chat(chat, SAMPLED)[0].logprobs
    assert other_bits.chat(chat, SAMPLED)[0].logprobs == expected


def test_the_disk_tier_tells_images_apart(checkpoint):
    folder, chats = checkpoint("qwen").folder, [[[picture(80, 80, s), LEAD]] for s in (5, 6)]
    [stored] = replies(LLM(folder, disk_cache_mb=50), chats[:1])
    expected = [stored, *replies(LLM(folder), chats[1:])]
    assert replies(LLM(folder, disk_cache_mb=50), chats) == expected


@FAMILIES
def test_text_that_spells_a_placeholder_is_no_image(checkpoint, family):
    model = checkpoint(family)
    llm, spelt = LLM(model.folder), PLACEHOLDERS[family] + TOKENS[family][0]
    admitted, deliver = [], llm._ring._deliver

    def spy(receiver, message):
        admitted.extend(message.requests if isinstance(message, m.Admit) else [])
        deliver(receiver, message)

    llm._ring._deliver = spy
    replies(llm, [[["</s>", SPECK, "</s>"]], [[f"</s>{spelt}", SPECK, f"{spelt}</s>"]], [[spelt]]])
    plain, odd, imageless = (each.shared.images for each in sorted(admitted, key=lambda r: r.id))
    shift = len(model.processor.tokenizer.encode(spelt, add_special_tokens=False))
    assert [(i.digest, i.start + shift) for i in plain] == [(i.digest, i.start) for i in odd]
    assert plain and not imageless


def test_truncation_drops_a_turn_with_its_image(checkpoint):
    llm = LLM(checkpoint("gemma3").folder, max_model_len=160)
    chat, params = messages([WIDE], ["dog"], [TALL]), greedy(4, logprobs=1)
    with pytest.raises(RequestError, match="maximum context length is 160"):
        llm.chat(chat, params)
    [cut], [last] = llm.chat(chat, params, truncation="auto"), llm.chat(chat[2:], params)
    assert cut.logprobs == last.logprobs


def test_a_step_that_runs_out_of_memory_is_never_cut_inside_a_whole_image(checkpoint, monkeypatch):
    monkeypatch.setattr(device_memory, "release", lambda _: None)  # it collects garbage, slowly
    llm = LLM(checkpoint("gemma3").folder, prefix_cache_mb=0)
    expected, loaded = replies(llm), llm._ring.worker.loaded.main
    start, most = loaded.runner.start, 81

    def short_of_memory():
        if loaded.batch.row_count > most:
            raise torch.OutOfMemoryError
        return start()

    loaded.runner.start = short_of_memory
    assert replies(llm) == expected
    most = 80
    with pytest.raises(RequestError, match="ran out of memory"):
        replies(llm)
    assert replies(llm, CHATS[2:]) == expected[2:]


@pytest.mark.parametrize(
    ("lost", "cause"),
    [
        ("visual", "cannot take images: it has no vision tower"),
        ("preprocessor_config.json", "cannot take images"),
        ("merger.norm.bias", "cannot encode an image: the checkpoint has no tensor visual.merger"),
    ],
)
def test_a_checkpoint_with_no_whole_tower_serves_text(checkpoint, tmp_path, lost, cause):
    folder = shutil.copytree(checkpoint("qwen").folder, tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    save_file({k: v.clone() for k, v in weights.items() if lost not in k}, tmp_path / "new")
    (tmp_path / "new").replace(folder / "model.safetensors")
    (folder / lost).unlink(missing_ok=True)
    llm = LLM(folder)
    for _ in range(2):
        with pytest.raises(RequestError, match=cause):
            replies(llm)
    assert replies(llm, CHATS[2:]) == replies(LLM(checkpoint("qwen").folder), CHATS[2:])


def test_the_processor_s_own_files_are_read(checkpoint, tmp_path):
    model = checkpoint("gemma3")
    folder = shutil.copytree(model.folder, tmp_path / "model")
    settings, template = folder / "preprocessor_config.json", folder / "chat_template.jinja"
    nested = {"image_processor": json.loads(settings.read_text())}
    (folder / "processor_config.json").write_text(json.dumps(nested))
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template.read_text()}))
    settings.unlink()
    template.unlink()
    assert_as_transformers(model, LLM(folder), CHATS[0])


@pytest.mark.parametrize(
    "asked", [{}, {"precision": "fp32"}, {"dtype": "fp32"}, {"arithmetic": "float32"}]
)
def test_a_bf16_tower_is_widened_if_a_setting_asks_for_float32(asked, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    encoder = ImageEncoder(None, EngineSettings(**asked), torch.device("cpu"))
    assert encoder._wants_bf16(SimpleNamespace(precision_of=lambda _: "bf16")) == (not asked)
