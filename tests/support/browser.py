"""The built-in page in Playwright, used as a person would use it."""

import json
import re

from playwright.sync_api import expect

expect.set_options(timeout=30_000)  # it only keeps a broken run from hanging


class Visitor:
    """`bodies` has the chat requests as the page wrote them. The server also gets `extra`."""

    def __init__(self, page, server):
        self.page = page
        self.server = server
        self.bodies = []
        self.extra = {"logit_bias": server.greeting}
        self.faults = []
        self.status = page.locator("#status")
        self.notice = page.locator("#notice")
        self.message = page.get_by_label("Message", exact=True)
        self.panes = page.locator(".pane")
        self.turns = page.locator(".turn")
        page.on("pageerror", lambda error: self.faults.append(error))
        page.on("dialog", lambda dialog: self.faults.append(dialog))
        page.on("console", self._on_console)
        page.on("request", self._on_request)
        page.route("**/chat", self._amend)

    def _on_console(self, line):
        if re.search("Security Policy|Trusted", line.text):
            self.faults.append(line.text)

    def _on_request(self, request):
        if not request.url.startswith((f"{self.server.url}/", "data:")):
            self.faults.append(request.url)

    def _amend(self, route):
        self.bodies.append(json.loads(route.request.post_data))
        route.continue_(post_data=json.dumps(self.bodies[-1] | self.extra))

    def arrive(self):
        self.page.goto(self.server.url)
        self.log_in(self.server.key)
        expect(self.status).to_have_text("ok")
        return self

    def log_in(self, key):
        self.page.get_by_label("API key").fill(key)
        self.button("Use key").click()

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def field(self, label, pane=0):
        return self.panes.nth(pane).get_by_label(label)

    def set(self, label, value):
        self.button("Settings").click()
        self.page.get_by_label(label).fill(value)
        self.button("Done").click()

    def send(self, text):
        self.message.fill(text)
        self.message.press("Enter")

    def ask(self, text):
        """Send a message, and wait until each chat's reply has ended in some way."""
        count = self.turns.count() + self.panes.count()
        self.send(text)
        expect(self.turns).to_have_count(count)
        expect(self.button("Send")).to_be_enabled()

    def make_replies_endless(self):
        """Have each chat go on for a minute or more. Call this before adding chats."""
        self.field("Model").select_option("eyes")
        self.extra = {"ignore_eos": True, "n_predict": -1, "allowed_token_ids": self.server.words}

    def answer_with(self, text, finish_reason="stop"):
        """Answer the next request in the server's place, with text that no tiny model writes."""
        event = {"id": "req-0", "token": text, "index": 0, "finish_reason": finish_reason}
        body = f"data: {json.dumps(event | {'seed': 1})}\n\n"
        self.page.route("**/chat", lambda route: route.fulfill(body=body), times=1)

    def history(self):
        return [message["content"] for message in self.bodies[-1]["messages"]]

    def chart(self, title):
        return self.page.locator("figure", has=self.page.get_by_role("heading", name=title))
