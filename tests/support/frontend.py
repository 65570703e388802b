"""The frontend in this process, before a ring that gives each choice the tokens "a", "b", "c"."""

import asyncio
import json

from minivllm.frontend.gateway import Gateway
from minivllm.frontend.http.app import create_app
from minivllm.settings import Settings
from minivllm.wire import messages as m


class ScriptedFrontend:
    def __init__(self, **settings):
        self.open = asyncio.Event()  # while it is clear, requests wait in the queue
        self.open.set()
        self.settings = Settings(**settings)
        self.gateway = Gateway(self.settings, self._on_message)
        self.gateway.handle(m.Stats(True, {}))
        self.requests = {}  # by prompt
        self.aborts, self.changes = [], []
        self._app = create_app(self.gateway, self.settings, True, "admin")
        self._tasks = []

    async def post(self, path, key="", **fields):
        """Return the status, the content type and the body."""
        return await self.call("POST", path, json.dumps(fields).encode(), key=key)

    async def call(self, method, target, body=b"", sent=None, key=""):
        """`sent` is a queue in which to watch the reply as it is written."""
        incoming, messages = asyncio.Queue(), []

        async def send(message):
            messages.append(message)
            if sent:
                sent.put_nowait(message)

        incoming.put_nowait({"type": "http.request", "body": body})
        path, _, query = target.partition("?")
        scope = {"type": "http", "method": method, "path": path, "query_string": query.encode()}
        headers = [(b"x-api-key", key.encode())] if key else []
        await self._app(scope | {"headers": headers}, incoming.get, send)
        start, *parts = messages
        self.headers = dict(start["headers"])  # of the latest reply
        assert not parts[-1].get("more_body")
        body = b"".join(part["body"] for part in parts)
        return start["status"], dict(start["headers"])[b"content-type"], body

    def _on_message(self, _, message):
        if isinstance(message, m.Abort):
            self.aborts.append(message)
        elif isinstance(message, m.Admin | m.Switch):
            self.changes.append(message)
        else:
            prompt = message.prompts[0]
            self.requests[prompt.text() if isinstance(prompt, m.Chat) else prompt] = message
            self._tasks.append(asyncio.create_task(self._generate(f"{message.id}/0")))

    async def _generate(self, sequence_id):
        await self.open.wait()
        self.gateway.handle(m.Deltas({sequence_id: 1}, []))
        for text in "abc":
            await asyncio.sleep(0.01)
            finish = m.FinishInfo("length", 1, 3, 0) if text == "c" else None
            self.gateway.handle(m.Deltas({}, [m.OutputDelta(sequence_id, 5, text, finish)]))
