// One message and its reply, as they are shown.

import { fromTemplate, setChildren, setText } from "./dom.js";
import { markdown } from "./markdown.js";
import { thumbnail } from "./pictures.js";
import { CANNOT_SEE } from "./reply.js";

export class TurnView {
  node = fromTemplate("turn");
  #turn;

  // `retry` is told whether to send the chat's pictures.
  constructor(turn, retry) {
    this.#turn = turn;
    this.#part(".said").textContent = turn.text;
    this.#part(".pictures").append(...turn.pictures.map(thumbnail));
    this.#part(".retry").onclick = () => retry(true);
    this.#part(".retry-blind").onclick = () => retry(false);
    this.draw();
  }

  draw() {
    const { state, reply, reasoning, facts, error } = this.#turn;
    this.node.dataset.state = state;
    this.#part(".unsent").hidden = state !== "failed" || Boolean(reply);
    this.#part("details").hidden = !reasoning;
    setText(this.#part("summary"), state === "streaming" && !reply ? "Reasoning…" : "Reasoning");
    setText(this.#part(".reasoning"), reasoning.trim());
    setChildren(this.#part(".content"), markdown(reply));
    const notes = [facts, state === "stopped" && "stopped", state === "streaming" && !facts && "waiting"];
    setText(this.#part(".facts"), notes.filter(Boolean).join(" · "));
    setText(this.#part(".error"), error);
    setText(this.#part(".retry"), state === "failed" ? "Retry" : "Regenerate");
    this.#part(".retry-blind").hidden = error !== CANNOT_SEE;
  }

  #part(selector) {
    return this.node.querySelector(selector);
  }
}
