// The composer, which sends each message to every pane at once.

import { byId } from "./dom.js";
import { Pane } from "./pane.js";

const MAX_PANES = 4; // a browser opens six connections to a server, and the charts need one
const panes = new Set();
let busy = false;

function refresh() {
  byId("add").disabled = panes.size >= MAX_PANES;
  byId("send").hidden = busy;
  byId("stop").hidden = !busy;
  for (const pane of panes) pane.removeButton.hidden = panes.size === 1;
}

function addPane() {
  const pane = new Pane();
  pane.removeButton.onclick = () => {
    pane.stop();
    pane.node.remove();
    panes.delete(pane);
    refresh();
  };
  panes.add(pane);
  byId("panes").append(pane.node);
  refresh();
}

async function send(event) {
  event.preventDefault();
  const text = byId("message").value.trim(), system = byId("system").value.trim();
  if (busy || !text) return;
  const opening = system ? [{ role: "system", content: system }] : [];
  const shared = { max_tokens: byId("max-tokens").valueAsNumber || null };
  byId("message").value = "";
  busy = true;
  refresh();
  await Promise.all([...panes].map((pane) => pane.send(text, opening, shared)));
  busy = false;
  refresh();
}

export function startPlayground() {
  byId("composer").onsubmit = send;
  byId("add").onclick = addPane;
  byId("stop").onclick = () => panes.forEach((pane) => pane.stop());
  byId("clear").onclick = () => panes.forEach((pane) => pane.clear());
  byId("message").onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    byId("composer").requestSubmit();
  };
  addPane();
}
