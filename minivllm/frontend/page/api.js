// Calls to the server. Paths are relative, so that the page also works under a proxy's prefix.

const KEY = "minivllm-key";

export const hasKey = () => sessionStorage.getItem(KEY) !== null;
export const setKey = (key) => sessionStorage.setItem(KEY, key);

export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

async function call(path, options) {
  const headers = hasKey() ? { Authorization: `Bearer ${sessionStorage.getItem(KEY)}` } : {};
  const response = await fetch(path, { headers, cache: "no-store", ...options });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new ApiError(body?.error?.message ?? `status ${response.status}`, response.status);
}

export async function stats() {
  return (await call("server/stats", { signal: AbortSignal.timeout(5000) })).json();
}

// Yields the events of a native chat stream.
export async function* chat(body, signal) {
  const options = { method: "POST", body: JSON.stringify({ ...body, stream: true }), signal };
  const reader = (await call("chat", options)).body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      const event = JSON.parse(line.slice(6));
      if (event.error) throw new ApiError(event.error.message);
      yield event;
      if (event.finish_reason) return;
    }
  }
  throw new ApiError("the reply was cut off");
}
