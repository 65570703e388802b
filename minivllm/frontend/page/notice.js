// One line above the composer, for a warning or an offer to undo.

import { byId, focusComposer, setText } from "./dom.js";

export function notify(text, undo = null) {
  byId("notice").hidden = !text;
  setText(byId("notice-text"), text);
  byId("undo").hidden = !undo;
  byId("undo").onclick = () => {
    dismiss();
    undo();
  };
}

// An undo would discard whatever has happened since it was offered.
export function withdrawUndo() {
  if (!byId("undo").hidden) notify("");
}

function dismiss() {
  notify("");
  focusComposer();
}

byId("dismiss").onclick = dismiss;
