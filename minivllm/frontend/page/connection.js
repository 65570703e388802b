// The status in the header, the API key, and the polling that feeds the charts and the model lists.

import { currentKey, models, setKey, stats } from "./api.js";
import { byId, focusComposer, setText } from "./dom.js";

const POLL_MS = 500;
const MODELS_MS = 3000; // adapters come and go while the server runs
let modelsDue = 0;
let pollNow = () => {};
let locked = false; // polling rests meanwhile, or the server would log a refusal twice a second

function showStatus(text) {
  setText(byId("status"), text);
  byId("status").className = { ok: "good", connecting: "" }[text] ?? "bad";
}

function showLock(isLocked) {
  const opened = isLocked && byId("login").hidden;
  locked = isLocked;
  byId("login").hidden = !locked;
  byId("key-row").hidden = locked || !currentKey();
  setText(byId("login-error"), locked && currentKey() ? "That key is wrong." : "");
  if (opened) byId("key").focus();
}

function useKey(key) {
  setKey(key);
  showLock(false);
  showStatus("connecting");
  modelsDue = 0;
  pollNow();
}

async function pollOnce(dashboard, offerModels) {
  const key = currentKey();
  try {
    const now = await stats();
    dashboard.add(now);
    if (performance.now() >= modelsDue) {
      modelsDue = performance.now() + MODELS_MS;
      await models().then(offerModels, () => {}); // a full server refuses this, but not its statistics
    }
    showLock(false);
    showStatus(now.overloaded ? "overloaded" : now.status);
  } catch (error) {
    if (key !== currentKey()) return; // the verdict is on a key that has been replaced
    dashboard.interrupt();
    modelsDue = 0;
    showLock(error.status === 401);
    showStatus(locked ? "locked" : "unreachable");
  }
}

export async function stayConnected(dashboard, offerModels) {
  byId("login").onsubmit = (event) => {
    event.preventDefault();
    useKey(byId("key").value.trim());
    byId("login").reset();
    focusComposer();
  };
  byId("forget-key").onclick = () => {
    byId("settings").close();
    useKey(null);
  };
  addEventListener("focus", () => (locked = false)); // the server may have been restarted with no key
  for (;;) {
    if (!document.hidden && !locked) await pollOnce(dashboard, offerModels);
    await new Promise((resolve) => setTimeout((pollNow = resolve), POLL_MS));
  }
}
