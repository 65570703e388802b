// The chats side by side. Each message goes to all of them at once.

import { startComposer } from "./composer.js";
import { byId, focusComposer } from "./dom.js";
import { notify, withdrawUndo } from "./notice.js";
import { Pane } from "./pane.js";
import { load, NEW_CHAT, NEW_SETTINGS, onSavedElsewhere, save } from "./saved.js";
import { checkSettings, restoreSettings, savedSettings, startSettings } from "./settings.js";

const MAX_PANES = 4; // a browser opens six connections to a server, and the charts need one
const SAVE_DELAY_MS = 300;
let panes = [];
let models = [];
let saveTimer = null;
let lastWarning = "";

const busy = () => panes.some((pane) => pane.busy);
const stopAll = () => panes.forEach((pane) => pane.stop());
const emptied = (chat) => ({ ...chat, turns: [] });
const newPane = (chat) => new Pane(chat, changed);

export function offerModels(served) {
  models = served;
  for (const pane of panes) pane.offer(models);
}

function updateButtons() {
  byId("add").disabled = panes.length >= MAX_PANES;
  byId("clear").disabled = panes.every((pane) => !pane.chat.turns.length);
  byId("send").disabled = busy();
  byId("stop").disabled = !busy();
  for (const pane of panes) pane.closeButton.disabled = panes.length === 1;
}

function changed() {
  updateButtons();
  saveTimer ??= setTimeout(saveNow, SAVE_DELAY_MS);
}

function saveNow() {
  clearTimeout(saveTimer);
  saveTimer = null;
  const warning = save(savedSettings(), panes.map((pane) => pane.chat));
  if (warning && warning !== lastWarning) notify(warning);
  lastWarning = warning;
}

// Panes that stay are not moved, since that would reset their scrolling.
function show(next) {
  for (const gone of panes.filter((pane) => !next.includes(pane))) {
    gone.stop();
    gone.node.remove();
  }
  panes = next;
  offerModels(models);
  for (const pane of panes.filter((each) => !each.node.isConnected)) {
    pane.closeButton.onclick = () => replace(panes.filter((each) => each !== pane), "The chat was closed.");
    byId("panes").insertBefore(pane.node, byId("panes").children[panes.indexOf(pane)] ?? null);
  }
  updateButtons();
}

function replace(next, whatHappened) {
  const before = panes;
  show(next);
  changed();
  focusComposer();
  notify(whatHappened, () => {
    show(before);
    changed();
  });
}

function addPane() {
  const pane = newPane({ ...emptied(panes.at(-1).chat), seed: "" });
  withdrawUndo();
  show([...panes, pane]);
  changed();
  pane.node.scrollIntoView({ block: "nearest", inline: "nearest" });
  focusComposer();
}

function send(draft) {
  if (busy() || !panes.every((pane) => pane.check()) || !checkSettings()) return false;
  withdrawUndo();
  for (const pane of panes) pane.send(draft);
  return true;
}

function restore() {
  const { settings = NEW_SETTINGS, chats = [], problem = "" } = load();
  restoreSettings(settings);
  show((chats.length ? chats.slice(0, MAX_PANES) : [emptied(NEW_CHAT)]).map(newPane));
  notify(problem);
}

function keepSaved() {
  const flush = () => (saveTimer !== null || busy()) && saveNow();
  addEventListener("beforeunload", stopAll); // or the browser would end the streams as failures
  addEventListener("pagehide", flush);
  document.addEventListener("visibilitychange", flush);
  // An idle tab follows the others, so that its next save does not undo their work.
  onSavedElsewhere(() => saveTimer === null && !busy() && restore());
}

export function startPlayground() {
  restore();
  keepSaved();
  startSettings(changed);
  startComposer(send);
  byId("add").onclick = addPane;
  byId("clear").onclick = () => replace(panes.map((pane) => newPane(emptied(pane.chat))), "The chats were cleared.");
  byId("stop").onclick = () => {
    stopAll();
    focusComposer();
  };
  document.onkeydown = (event) => {
    if (event.key !== "Escape" || event.isComposing || byId("settings").open) return;
    if (busy()) stopAll();
    else notify("");
  };
  focusComposer();
}
