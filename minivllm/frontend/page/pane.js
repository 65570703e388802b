// One conversation, with its own temperature and seed.

import { chat } from "./api.js";
import { element, fromTemplate } from "./dom.js";

export class Pane {
  node = fromTemplate("pane");
  removeButton = this.node.querySelector("button");
  #turns = this.node.querySelector(".turns");
  #history = [];
  #stopper = null;

  stop() {
    this.#stopper?.abort();
  }

  clear() {
    this.stop();
    this.#history = [];
    this.#turns.replaceChildren();
  }

  async send(text, opening, shared) {
    const history = this.#history, asked = { role: "user", content: text };
    const body = { ...shared, messages: [...opening, ...history, asked], truncation: "auto" };
    for (const input of this.node.querySelectorAll("input")) {
      if (input.value !== "") body[input.name] = input.valueAsNumber;
    }
    const reply = new Reply();
    this.#turns.append(element("div", text, "user"), reply.node);
    this.#turns.scrollTop = this.#turns.scrollHeight;
    this.#stopper = new AbortController();
    try {
      for await (const event of chat(body, this.#stopper.signal)) this.#follow(() => reply.add(event));
    } catch (error) {
      this.#follow(() => reply.fail(error));
    }
    if (reply.text) history.push(asked, { role: "assistant", content: reply.text });
  }

  // Keep the end in view, unless the reader has scrolled away from it.
  #follow(change) {
    const turns = this.#turns;
    const atEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
    change();
    if (atEnd) turns.scrollTop = turns.scrollHeight;
  }
}

class Reply {
  node = element("div", "", "reply");
  #thought = element("details");
  #content = element("div", "", "content");
  #note = element("small", "waiting");
  #sentAt = performance.now();
  #firstAt = null;

  constructor() {
    this.#thought.append(element("summary", "Reasoning"));
    this.#thought.hidden = true;
    this.node.append(this.#thought, this.#content, this.#note);
  }

  get text() {
    return this.#content.textContent;
  }

  add(event) {
    const now = performance.now();
    this.#firstAt ??= now;
    if (event.reasoning_content) {
      this.#thought.hidden = false;
      this.#thought.append(event.reasoning_content);
    }
    this.#content.append(event.token);
    const facts = [`${event.index + 1} tokens`, `first in ${Math.round(this.#firstAt - this.#sentAt)} ms`];
    if (now - this.#firstAt > 50) facts.push(`${Math.round((1000 * event.index) / (now - this.#firstAt))}/s`);
    if (event.finish_reason === "length") facts.push("cut at the limit");
    if (event.dropped_messages) facts.push(`${event.dropped_messages} old messages left out`);
    if (event.finish_reason) facts.push(`seed ${event.seed}`, event.id);
    this.#note.textContent = facts.join(" · ");
  }

  fail(error) {
    if (this.#firstAt === null) this.#note.remove();
    const stopped = error.name === "AbortError";
    this.node.append(stopped ? element("small", "stopped") : element("div", error.message, "error"));
  }
}
