"""Images through real processes: every dialect, the limits, the tap, and a killed worker."""

import json
import subprocess

import anthropic
import ollama
import openai
import psutil
import pytest

from minivllm.cli import main
from tests.support.commands import run
from tests.support.server import BIN, Server, eventually
from tests.support.vision import claiming, data_url, in_base64, messages, part, picture, saved

PHOTO = picture(131, 70)
QUESTION = "My dog"
CHAT = messages([PHOTO, QUESTION])
BLOCK = {
    "type": "image",
    "source": {"type": "base64", "media_type": "image/png", "data": in_base64(PHOTO)},
}
ITEM = {"type": "input_image", "image_url": data_url(PHOTO), "detail": "auto"}
FIXED = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def served(checkpoint):
    flags = ["--served-model-name=m", "--allowed-media-domains=127.0.0.1"]
    with Server("--model", checkpoint("qwen").folder, *flags) as server:
        yield server.wait_until_ready()
        assert in_base64(PHOTO)[:40] not in server.log() and "Traceback" not in server.log()


def chat(server, turns, **more):
    """Return a reply's text, and its prompt's length."""
    body = {"messages": turns, "max_tokens": 12} | FIXED | more
    status, reply = server.call("/v1/chat/completions", body)
    assert status == 200, reply
    return reply["choices"][0]["message"]["content"], reply["usage"]["prompt_tokens"]


def by_responses(server, items):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        made = client.responses.create(model="m", **items, max_output_tokens=12, extra_body=FIXED)
        listed = client.responses.input_items.list(made.id, order="asc").data
    return (made.output_text, made.usage.input_tokens), made.id, listed


def by_messages(server, turns):
    with anthropic.Anthropic(base_url=server.url, api_key="none") as client:
        made = client.messages.create(model="m", messages=turns, max_tokens=12, extra_body=FIXED)
        return made.content[0].text, client.messages.count_tokens(
            model="m", messages=turns
        ).input_tokens


def by_ollama(server, turns):
    with ollama.Client(server.url) as client:
        made = client.chat("m", turns, options=FIXED | {"num_predict": 12})
    return made.message.content, made.prompt_eval_count


def test_every_dialect_gives_the_same_reply(served, checkpoint):
    expected = chat(served, CHAT)
    assert expected[0] != chat(served, messages([picture(*PHOTO.size, seed=1), QUESTION]))[0]
    ids = checkpoint("qwen").inputs([[PHOTO, QUESTION]])["input_ids"][0].tolist()
    assert served.call("/tokenize", {"messages": CHAT})[1]["tokens"] == ids
    assert expected[1] == len(ids)
    native = served.call("/chat", {"messages": CHAT, "max_tokens": 12} | FIXED)[1]
    assert native["choices"][0]["message"]["content"] == expected[0]
    asked = {"role": "user", "content": [BLOCK, {"type": "text", "text": QUESTION}]}
    assert by_messages(served, [asked]) == expected
    asked = {"role": "user", "content": QUESTION, "images": [saved(PHOTO)]}
    assert by_ollama(served, [asked]) == expected
    with ollama.Client(served.url) as client:
        options = FIXED | {"num_predict": 12}
        made = client.generate("m", QUESTION, images=[saved(PHOTO)], options=options)
        assert made.response == expected[0] and "vision" in client.show("m").capabilities

    asked = {"role": "user", "content": [ITEM, {"type": "input_text", "text": QUESTION}]}
    reply, stored, [listed] = by_responses(served, {"input": [asked]})
    assert reply == expected and listed.content[0].image_url == ITEM["image_url"]
    later = by_responses(served, {"input": "play", "previous_response_id": stored})[0]
    assert later == chat(served, messages([PHOTO, QUESTION], [expected[0]], ["play"]))


def test_a_tool_s_result_can_be_an_image(served):
    asked = {"role": "user", "content": QUESTION}
    call = {"id": "c", "function": {"name": "look", "arguments": {}}}
    calling = {"role": "assistant", "tool_calls": [call]}
    result = {"role": "tool", "tool_call_id": "c", "content": [part(PHOTO)]}
    expected = chat(served, [asked, calling, result])
    assert expected[1] > chat(served, [asked, calling, result | {"content": ""}])[1] + 80

    use = {"type": "tool_use", "id": "c", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": [BLOCK]}
    turns = [asked, {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    assert by_messages(served, turns) == expected
    result = {"role": "tool", "images": [saved(PHOTO)]}
    assert by_ollama(served, [asked, calling, result]) == expected
    use = {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "c", "output": [ITEM]}
    reply, _, listed = by_responses(served, {"input": [asked, use, result]})
    assert reply == expected and listed[2].output[0].image_url == ITEM["image_url"]


def at(url):
    return messages([{"type": "image_url", "image_url": url}])


def test_base64_as_tools_write_it(served):
    text = in_base64(PHOTO)
    wrapped = "\r\n".join(text[start : start + 76] for start in range(0, len(text), 76))
    url_safe = text.replace("+", "-").replace("/", "_").rstrip("=")
    for url in (f"data:image/jpeg;base64,{wrapped}\n", f"DATA:;charset=utf-8;base64,{url_safe}"):
        assert chat(served, at(url)) == chat(served, messages([PHOTO]))


def test_bad_images_are_refused_by_name(served):
    elsewhere = f"http://localhost:{served.port}/icon.svg"
    for turns, code, cause in [
        (messages([PHOTO, saved(PHOTO)[:200]]), "invalid_image", "image 2 is cut short"),
        (messages([b"hello"]), "invalid_image", "image 1 is not a JPEG, PNG"),
        (at("data:image/png;base64,é!"), "invalid_image", "image 1 is not valid base64"),
        (at("photo.png"), "invalid_value", "messages[0].content[0].image_url.url: an image's URL"),
        (at(elsewhere), "image_url_not_allowed", "localhost is not in this server's allowed_media"),
        (at(f"{served.url}/none"), "invalid_image_url", "127.0.0.1 answered 404"),
        (messages([picture(1, 1)] * 65), "invalid_value", "there are 65 images; the limit is 64"),
        (messages([claiming(8000, 8000)] * 5), "image_too_large", "320000000 pixels in all"),
        (
            messages([claiming(8000, 8000)] * 30),
            "context_length_exceeded",
            "maximum context length is 2048",
        ),
        (messages(["My"], [PHOTO]), "invalid_value", "not the role assistant"),
    ]:
        status, reply = served.call("/v1/chat/completions", {"messages": turns, "stream": True})
        assert (status, reply["error"]["code"]) == (400, code)
        assert cause in reply["error"]["message"]
    assert served.settled()["workers"][0]["restarts"] == 0


def test_the_tap_prints_no_image_and_can_replay_one(served, tmp_path, capsys):
    shown, recording = tmp_path / "shown", tmp_path / "recording"
    command = [BIN / "minivllm", "tap", "--json", "--record", recording, f"--port={served.port}"]
    seeds = iter(range(10, 10_000))

    def seen():
        chat(served, messages(["My", picture(131, 70, next(seeds)), "dog"]))
        return shown.read_text().count('"Request"') > 2 and "EncodeImage" in shown.read_text()

    with shown.open("w") as file, subprocess.Popen(command, stdout=file) as tap:
        try:
            eventually(seen)
        finally:
            tap.terminate()
    assert max(map(len, shown.read_text().split())) < 500
    code, out, _ = run(capsys, "tap", "--read", recording, "--replay", "--url", served.url)
    assert code == 0 and " same " in out


def test_a_batch_job_takes_images(served, checkpoint, tmp_path):
    body = {"messages": CHAT, "max_tokens": 12} | FIXED
    row = json.dumps({"url": "/v1/chat/completions", "body": body})
    (source := tmp_path / "in").write_text(f"{row}\n" * 40)  # more than are open at once
    model = str(checkpoint("qwen").folder)
    out = tmp_path / "out"
    assert main(["batch", str(source), str(out), "--model", model]) == 0
    bodies = [json.loads(line)["response"]["body"] for line in out.read_text().splitlines()]
    texts = [each["choices"][0]["message"]["content"] for each in bodies]
    assert texts == [chat(served, CHAT)[0]] * 40


def test_a_stream_with_images_survives_a_killed_worker(served):
    turns = messages([PHOTO, QUESTION, picture(40, 90, seed=3)])
    body = {"messages": turns, "max_tokens": 1500, "ignore_eos": True, "seed": 1}
    worker = psutil.Process(served.stats()["workers"][0]["pid"])
    expected = served.call("/chat", body)[1]["choices"][0]["message"]["content"]
    stream = served.stream(None, "/chat", **body)
    events = [next(stream)]
    worker.kill()
    events += stream
    assert "".join(event["token"] for event in events) == expected
    assert served.log().count("vision tower loaded") == 2
