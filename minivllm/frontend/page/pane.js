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
    let frame = null; // a layout for each token would freeze the page on a fast server
    const draw = () => {
      frame = null;
      this.#follow(() => reply.draw());
    };
    try {
      for await (const event of chat(body, this.#stopper.signal)) {
        reply.add(event);
        frame ??= requestAnimationFrame(draw);
      }
    } catch (error) {
      reply.error = error;
    }
    draw();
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
  text = "";
  error = null;
  #reasoning = "";
  #last = null;
  #sentAt = performance.now();
  #firstAt = null;
  #lastAt = null;
  #thought = element("details");
  #content = element("div", "", "content");
  #note = element("small", "waiting");
  #fault = element("div", "", "error");

  constructor() {
    this.#thought.append(element("summary", "Reasoning"), element("div"));
    this.#thought.hidden = true;
    this.node.append(this.#thought, this.#content, this.#note, this.#fault);
  }

  add(event) {
    this.#last = event;
    this.#lastAt = performance.now();
    this.#firstAt ??= this.#lastAt;
    this.#reasoning += event.reasoning_content ?? "";
    this.text += event.token;
  }

  draw() {
    const stopped = this.error?.name === "AbortError";
    this.#thought.hidden = !this.#reasoning;
    this.#thought.lastChild.textContent = this.#reasoning;
    this.#content.textContent = this.text;
    this.#note.textContent = [...this.#facts(), ...(stopped ? ["stopped"] : [])].join(" · ");
    this.#fault.textContent = stopped ? "" : this.error?.message ?? "";
  }

  *#facts() {
    const last = this.#last, spent = this.#lastAt - this.#firstAt;
    if (!last) return;
    yield `${last.index + 1} tokens`;
    yield `first in ${Math.round(this.#firstAt - this.#sentAt)} ms`;
    if (spent > 50) yield `${Math.round((1000 * last.index) / spent)}/s`;
    if (last.finish_reason === "length") yield "cut at the limit";
    if (last.dropped_messages) yield `${last.dropped_messages} old messages left out`;
    if (last.finish_reason) yield* [`seed ${last.seed}`, last.id];
  }
}
