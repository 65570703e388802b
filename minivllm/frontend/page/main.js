// The header, the key, and the polling that feeds the charts.

import { hasKey, setKey, stats } from "./api.js";
import { Dashboard } from "./charts.js";
import { byId } from "./dom.js";
import { startPlayground } from "./playground.js";

const POLL_MS = 500;
const THEME = "minivllm-theme";
const dashboard = new Dashboard(), root = document.documentElement;

function showStatus(text, fresh) {
  if (byId("status").textContent !== text) byId("status").textContent = text;
  byId("status").className = text === "ok" ? "good" : "bad";
  document.querySelector("aside").classList.toggle("stale", !fresh);
}

function askForKey() {
  showStatus("locked", false);
  byId("login").hidden = false;
  byId("login-error").textContent = hasKey() ? "That key is wrong." : "";
  byId("key").focus();
}

async function poll() {
  try {
    if (!document.hidden) {
      const now = await stats();
      showStatus(now.overloaded ? "overloaded" : now.status, true);
      if (now.workers) {
        byId("model").textContent = [...new Set(now.workers.map((each) => each.model))].join(" → ");
        dashboard.add(now);
      }
    }
  } catch (error) {
    if (error.status === 401) return askForKey();
    showStatus("unreachable", false);
  }
  setTimeout(poll, POLL_MS);
}

byId("login").onsubmit = (event) => {
  event.preventDefault();
  setKey(byId("key").value.trim());
  byId("login").reset();
  byId("login").hidden = true;
  poll();
};

if (localStorage.getItem(THEME)) root.dataset.theme = localStorage.getItem(THEME);
byId("theme").onclick = () => {
  const dark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.setItem(THEME, (root.dataset.theme = dark ? "light" : "dark"));
};

startPlayground();
poll();
