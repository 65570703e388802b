// One chat, with its own model, temperature and seed.

import { focusComposer, fromTemplate, setChildren } from "./dom.js";
import { checkNumbers, readNumber } from "./numbers.js";
import { streamReply } from "./reply.js";
import { NEW_TURN } from "./saved.js";
import { Scroller } from "./scroller.js";
import { checkSettings, requestSettings } from "./settings.js";
import { TurnView } from "./turn.js";

// Names of one owner differ only at their ends, which a narrow list would cut off.
function shortName(id, models) {
  const tail = (name) => name.split("/").at(-1);
  return models.some((other) => other.id !== id && tail(other.id) === tail(id)) ? id : tail(id) || id;
}

function modelOption({ id, parent }, models) {
  const base = parent ? ` (adapter of ${shortName(parent, models)})` : "";
  return new Option(shortName(id, models) + base, id);
}

export class Pane {
  node = fromTemplate("pane");
  closeButton = this.node.querySelector(".close");
  #stopButton = this.node.querySelector(".stop");
  #log = this.node.querySelector(".turns");
  #scroller = new Scroller(this.#log);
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
    const options = models.map((model) => modelOption(model, models));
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
      label: this.#models.length > 1 ? shortName(this.#select.value, this.#models) : "",
      temperature: readNumber(this.#temperature),
      seed: readNumber(this.#seed),
    };
  }

  async #stream(withPictures) {
    let frame = null; // a layout for each token would freeze the page on a fast server
    const draw = () => {
      frame = null;
      this.#lastView.draw();
      this.#scroller.follow();
    };
    const stopper = new AbortController();
    const options = { ...this.#options(), withPictures };
    const done = streamReply(this.#turns, options, stopper.signal, () => (frame ??= requestAnimationFrame(draw)));
    this.#setStopper(stopper);
    this.#scroller.toEnd();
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
}
