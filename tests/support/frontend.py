"""The frontend in this process, before a ring that gives each choice the tokens "a", "b", "c"."""

import asyncio
import json

from minivllm.frontend.gateway import Gateway
from minivllm.frontend.http.app import create_app
from minivllm.settings import Settings
from minivllm.wire import messages as m


class ScriptedFrontend:
    def __init__(self, **settings):
        self.settings = Settings(**settings)
        self.gateway = Gateway(self.settings, self._on_message)
        self.gateway.handle(m.Stats(True, {}))
        self.requests = {}  # by prompt
        self.aborts = []
        self._app = create_app(self.gateway, self.settings, True, "admin")
        self._tasks = []

    async def post(self, path, **fields):
        """Return the status, the content type and the body."""
        incoming, sent = asyncio.Queue(), asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": json.dumps(fields).encode()})
        scope = {"type": "http", "method": "POST", "path": path, "headers": []}
        await self._app(scope, incoming.get, sent.put)
        start, *parts = (sent.get_nowait() for _ in range(sent.qsize()))
        assert not parts[-1].get("more_body")
        body = b"".join(part["body"] for part in parts)
        return start["status"], dict(start["headers"])[b"content-type"], body

    def _on_message(self, _, message):
        if isinstance(message, m.Abort):
            self.aborts.append(message)
        else:
            self.requests[message.prompts[0]] = message
            self._tasks.append(asyncio.create_task(self._generate(f"{message.id}/0")))

    async def _generate(self, sequence_id):
        self.gateway.handle(m.Deltas({sequence_id: 1}, []))
        for text in "abc":
            await asyncio.sleep(0.01)
            finish = m.FinishInfo("length", 1, 3, 0) if text == "c" else None
            self.gateway.handle(m.Deltas({}, [m.OutputDelta(sequence_id, 5, text, finish)]))
