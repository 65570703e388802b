// One chat, with its own model, temperature and seed.

import { focusComposer, fromTemplate, setChildren } from "./dom.js";
import { checkNumbers, readNumber } from "./numbers.js";
import { streamReply } from "./reply.js";
import { NEW_TURN } from "./saved.js";
import { checkSettings, requestSettings } from "./settings.js";
import { TurnView } from "./turn.js";

const NEAR_END = 40; // pixels

export class Pane {
  node = fromTemplate("pane");
  closeButton = this.node.querySelector(".close");
  #stopButton = this.node.querySelector(".stop");
  #log = this.node.querySelector(".turns");
  #select = this.node.querySelector("select");
  #temperature = this.node.querySelector("[name=temperature]");
  #seed = this.node.querySelector("[name=seed]");
  #model; // empty for the server's first model, so that the chat follows a swap
  #models = [];
  #turns = [];
  #lastView = null;
  #stopper = null;
  #onChange;

  constructor(chat, onChange) {
    this.#onChange = onChange;
    this.#model = chat.model;
    this.#temperature.value = chat.temperature;
    this.#seed.value = chat.seed;
    for (const turn of chat.turns) this.#append({ ...turn });
    this.#listen();
  }

  get busy() {
    return this.#stopper !== null;
  }

  get chat() {
    return { model: this.#model, temperature: this.#temperature.value, seed: this.#seed.value, turns: this.#turns };
  }

  offer(models) {
    this.#models = models;
    const label = ({ id, parent }) => (parent ? `${id} (adapter of ${parent})` : id);
    const options = models.map((model) => new Option(label(model), model.id));
    if (this.#model && !models.some((model) => model.id === this.#model)) {
      options.push(new Option(models.length ? `${this.#model} (not served)` : this.#model, this.#model));
    }
    setChildren(this.#select, options.length ? options : [new Option("the main model", "")]);
    const chosen = this.#model || this.#select.options[0].value;
    if (this.#select.value !== chosen) this.#select.value = chosen;
  }

  // Returns whether the fields can be sent. If not, the wrong one gets the focus.
  check() {
    const wrong = checkNumbers(this.node);
    wrong?.focus();
    return !wrong;
  }

  send(draft) {
    this.#append({ ...NEW_TURN, ...draft });
    this.#stream(true);
  }

  stop() {
    this.#stopper?.abort();
  }

  scrollToEnd() {
    this.#log.scrollTop = this.#log.scrollHeight;
  }

  #listen() {
    this.#stopButton.onclick = () => {
      this.stop();
      focusComposer();
    };
    this.node.oninput = ({ target }) => {
      if (target === this.#select) this.#model = target.selectedIndex ? target.value : "";
      if (this.node.querySelector("[aria-invalid=true]")) checkNumbers(this.node);
      this.#onChange();
    };
    this.node.onchange = () => checkNumbers(this.node);
  }

  #append(turn) {
    this.#turns.push(turn);
    this.#lastView = new TurnView(turn, (withPictures) => this.#retry(withPictures));
    this.#log.append(this.#lastView.node);
  }

  #retry(withPictures) {
    if (this.busy || !this.check() || !checkSettings()) return;
    this.#stream(withPictures);
    focusComposer();
  }

  #options() {
    return {
      ...requestSettings(),
      model: this.#model || null,
      label: this.#models.length > 1 ? this.#select.value : "",
      temperature: readNumber(this.#temperature),
      seed: readNumber(this.#seed),
    };
  }

  async #stream(withPictures) {
    let frame = null; // a layout for each token would freeze the page on a fast server
    const draw = () => {
      frame = null;
      this.#follow(() => this.#lastView.draw());
    };
    const stopper = new AbortController();
    const options = { ...this.#options(), withPictures };
    const done = streamReply(this.#turns, options, stopper.signal, () => (frame ??= requestAnimationFrame(draw)));
    this.#setStopper(stopper);
    this.scrollToEnd();
    await done;
    draw();
    this.#setStopper(null);
  }

  #setStopper(stopper) {
    this.#stopper = stopper;
    this.#stopButton.disabled = !this.busy;
    this.#log.setAttribute("aria-busy", this.busy);
    this.#onChange();
  }

  // Keep the end in view, unless the reader has scrolled away from it.
  #follow(change) {
    const atEnd = this.#log.scrollHeight - this.#log.scrollTop - this.#log.clientHeight < NEAR_END;
    change();
    if (atEnd) this.scrollToEnd();
  }
}
