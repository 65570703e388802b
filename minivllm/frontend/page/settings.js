// The dialog with the settings that all chats share.

import { byId } from "./dom.js";
import { checkNumbers, readNumber } from "./numbers.js";

const dialog = byId("settings");

export const savedSettings = () => ({ system: byId("system").value, maxTokens: byId("max-tokens").value });
export const requestSettings = () => ({
  system: byId("system").value.trim(),
  maxTokens: readNumber(byId("max-tokens")),
});

export function restoreSettings({ system, maxTokens }) {
  byId("system").value = system;
  byId("max-tokens").value = maxTokens;
}

// Returns whether the settings can be sent. If not, the dialog opens at the wrong field.
export function checkSettings() {
  const wrong = checkNumbers(dialog);
  if (wrong && !dialog.open) dialog.showModal();
  wrong?.focus();
  return !wrong;
}

export function startSettings(onChange) {
  const done = () => checkSettings() && dialog.close();
  byId("open-settings").onclick = () => dialog.showModal();
  byId("close-settings").onclick = done;
  byId("max-tokens").onkeydown = (event) => {
    if (event.key !== "Enter") return;
    event.preventDefault(); // or the key would press the button that gets the focus back
    done();
  };
  dialog.oninput = () => {
    checkNumbers(dialog);
    onChange();
  };
}
