// Calls to the server. Paths are relative, so that the page also works under a proxy's prefix.

import { tabStore } from "./storage.js";

const TIMEOUT_MS = 5000;
const UNREACHABLE = "The server cannot be reached. It may have stopped, or the network may be down.";
const CUT_OFF = "The connection was lost before the reply ended.";
let key = tabStore.get("key");

export const currentKey = () => key;

export function setKey(value) {
  key = value;
  tabStore.set("key", value);
}

export class ApiError extends Error {
  constructor(message, { status, code, param } = {}) {
    super(message);
    Object.assign(this, { status, code, param });
  }
}

const failWith = (message) => () => Promise.reject(new ApiError(message));

async function call(path, options) {
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const response = await fetch(path, { headers, cache: "no-store", ...options }).catch(failWith(UNREACHABLE));
  if (response.ok) return response;
  const { status } = response;
  if (status === 401) throw new ApiError("The server needs a valid API key.", { status });
  const error = (await response.json().catch(() => null))?.error;
  throw new ApiError(error?.message ?? `The server, or a proxy, answered with status ${status}.`, { ...error, status });
}

const get = async (path) => (await call(path, { signal: AbortSignal.timeout(TIMEOUT_MS) })).json();
export const stats = () => get("server/stats");
export const models = async () => (await get("v1/models")).data;

// The seed is a BigInt, which JSON.stringify refuses and a Number would round.
function encode({ seed, ...fields }) {
  const json = JSON.stringify({ ...fields, stream: true });
  return seed === null ? json : `{"seed":${seed},${json.slice(1)}`;
}

// Yields the events of a native chat stream.
export async function* chat(body, signal) {
  const response = await call("chat", { method: "POST", body: encode(body), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read; !(read = await reader.read().catch(failWith(CUT_OFF))).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      const event = JSON.parse(line.slice(6));
      if (event.error) throw new ApiError(event.error.message, event.error);
      yield event;
      if (event.finish_reason) return;
    }
  }
  throw new ApiError(CUT_OFF);
}
