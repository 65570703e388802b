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

// The second click of a double click would hit whatever the first had moved under it.
// "Add chat" stays where it is, and people press it quickly on purpose.
function ignoreSecondClicks() {
  let beganOnButton = false;
  const filter = (event) => {
    if (event.detail < 2) {
      beganOnButton = event.target.closest("button:not(#add)") !== null;
    } else if (beganOnButton) {
      event.preventDefault();
      event.stopPropagation();
    }
  };
  for (const type of ["mousedown", "click"]) addEventListener(type, filter, { capture: true });
}

ignoreSecondClicks();
startTheme();
startPlayground();
stayConnected(new Dashboard(), offerModels);
