// Start the page's parts.

import { Dashboard } from "./charts.js";
import { stayConnected } from "./connection.js";
import { byId } from "./dom.js";
import { offerModels, startPlayground } from "./playground.js";
import { browserStore } from "./storage.js";

function startTheme() {
  const { dataset } = document.documentElement;
  dataset.theme = browserStore.get("theme") ?? "";
  byId("theme").onclick = () => {
    const dark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
    dataset.theme = dark ? "light" : "dark";
    browserStore.set("theme", dataset.theme);
  };
}

// The second click of a double click would hit whichever button the first had moved under it.
function ignoreSecondClick(event) {
  if (event.detail < 2 || !event.target.closest("button")) return;
  event.preventDefault();
  event.stopPropagation();
}

addEventListener("click", ignoreSecondClick, { capture: true });
addEventListener("mousedown", ignoreSecondClick, { capture: true });
startTheme();
startPlayground();
stayConnected(new Dashboard(), offerModels);
