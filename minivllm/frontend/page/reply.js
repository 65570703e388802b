// Ask the server for the reply to a chat's last turn, and write it into that turn.

import { chat } from "./api.js";

export const CANNOT_SEE = "This model cannot see pictures.";
const MAX_PICTURES = 64; // the server's limit for a request
const MAX_PICTURE_BYTES = 7_000_000; // which leaves room for text in the server's 8 MiB

// `options` has system, maxTokens, model, temperature, seed, label and withPictures.
export async function streamReply(turns, options, signal, onProgress) {
  const turn = turns.at(-1);
  const meter = new Meter(options);
  Object.assign(turn, { state: "streaming", reply: "", reasoning: "", facts: "", error: "" });
  onProgress();
  try {
    for await (const event of ask(turns, options, signal, meter)) {
      turn.reasoning += event.reasoning_content ?? "";
      turn.reply += event.token;
      turn.facts = meter.describe(event);
      onProgress();
    }
    turn.state = "done";
  } catch (error) {
    turn.state = signal.aborted ? "stopped" : "failed";
    if (!signal.aborted) turn.error = cannotSee(error) ? CANNOT_SEE : error.message;
  }
}

const cannotSee = (error) => error.code === "unsupported_model" && error.param === "messages";

async function* ask(turns, options, signal, meter) {
  // A turn that failed with no reply is shown as not sent, so the model must not get it later.
  const sent = turns.filter((turn) => turn.state !== "failed" || turn.reply);
  const all = sent.flatMap((turn) => turn.pictures);
  const skipped = options.withPictures ? countOverLimits(all) : all.length;
  meter.picturesLeftOut = all.filter((url, index) => !url || index < skipped).length;
  try {
    yield* chat(body(messages(sent, skipped, options.system), options), signal);
  } catch (error) {
    // Pictures of earlier turns must not end a chat whose model cannot see.
    if (!cannotSee(error) || !options.withPictures || sent.at(-1).pictures.length) throw error;
    yield* ask(turns, { ...options, withPictures: false }, signal, meter);
  }
}

// The server drops old turns until all of a `max_tokens` fits. It lowers an `n_predict` instead.
function body(messages, { model, temperature, seed, maxTokens }) {
  return { model, messages, temperature, seed, n_predict: maxTokens, truncation: "auto" };
}

// How many of the oldest pictures a request has no room for.
function countOverLimits(urls) {
  let bytes = 0;
  const isOver = (url, index) => (bytes += url?.length ?? 0) > MAX_PICTURE_BYTES || urls.length - index > MAX_PICTURES;
  return urls.findLastIndex(isOver) + 1;
}

function messages(turns, skippedPictures, system) {
  const list = system ? [{ role: "system", content: system }] : [];
  let seen = 0;
  for (const turn of turns) {
    const pictures = turn.pictures.filter((url) => seen++ >= skippedPictures && url);
    list.push({ role: "user", content: content(turn.text, pictures) });
    if (turn.reply) list.push({ role: "assistant", content: turn.reply });
  }
  return list;
}

function content(text, pictures) {
  if (!pictures.length) return text || "(a picture)";
  const parts = pictures.map((url) => ({ type: "image_url", image_url: { url } }));
  return text ? [...parts, { type: "text", text }] : parts;
}

const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

// The line of figures under a reply.
class Meter {
  picturesLeftOut = 0;
  #options;
  #sentAt = performance.now();
  #firstAt = null;

  constructor(options) {
    this.#options = options;
  }

  describe(event) {
    this.#firstAt ??= performance.now();
    return [...this.#facts(event)].join(" · ");
  }

  *#facts(event) {
    const spent = performance.now() - this.#firstAt;
    if (this.#options.label) yield this.#options.label;
    yield counted(event.index + 1, "token");
    yield `first in ${Math.round(this.#firstAt - this.#sentAt)} ms`;
    if (spent > 50) yield `${Math.round((1000 * event.index) / spent)}/s`;
    if (event.finish_reason === "length") yield "cut at the limit";
    if (event.dropped_messages) yield `${counted(event.dropped_messages, "old message")} left out`;
    if (this.picturesLeftOut) yield `${counted(this.picturesLeftOut, "picture")} left out`;
    // JSON.parse has rounded the event's seed if it is a long one that the user gave.
    if (event.finish_reason) yield* [`seed ${this.#options.seed ?? event.seed}`, event.id];
  }
}
