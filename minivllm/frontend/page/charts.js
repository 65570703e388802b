// The last minute of the server's statistics.

import { byId, element, fromTemplate } from "./dom.js";

const WINDOW = 60; // seconds shown
const SPAN = 1.5; // seconds that a rate is taken over

// Each series gets a snapshot, and a function that gives a total's rise per second.
const CHARTS = {
  "Tokens/s": {
    generated: (_, rate) => rate("generated_tokens"),
    prompt: (_, rate) => rate("prefill_tokens"),
  },
  "Batch size": { mean: (_, rate) => rate("batched_choices") / rate("steps") || 0 },
  Queue: { running: (now) => now.active_requests, waiting: (now) => now.queue_depth },
  Cache: {
    "% hits": (now) => 100 * now.cache.hit_rate,
    "% full": (now) => (100 * now.cache.used_bytes) / now.cache.total_bytes || 0,
  },
  Workers: { "% busy": (now, rate) => Math.min(100, (100 * rate("busy_seconds")) / now.workers.length || 0) },
};

const format = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });

// The next round number, so that the scale seldom jumps.
function ceiling(value) {
  const unit = 10 ** Math.floor(Math.log10(Math.max(1, value)));
  return unit * [1, 1.5, 2, 3, 4, 6, 8, 10].find((lead) => lead * unit >= value);
}

class Chart {
  node = fromTemplate("chart");

  constructor(title, readers) {
    this.node.querySelector("h2").textContent = title;
    const svg = this.node.querySelector("svg");
    this.series = Object.entries(readers).map(([name, read], index) => {
      const line = svg.appendChild(document.createElementNS(svg.namespaceURI, "polyline"));
      line.classList.add(`series-${index}`);
      const label = element("span", name, `series-${index}`);
      this.node.querySelector(".legend").append(label);
      return { name, read, line, label, points: [] };
    });
  }

  add(now, rate) {
    for (const each of this.series) {
      const value = each.read(now, rate);
      each.points = [...each.points.filter(([time]) => time > now.time - WINDOW), [now.time, value]];
      each.label.textContent = `${format(value)}${each.name.startsWith("%") ? "" : " "}${each.name}`;
    }
    const top = ceiling(Math.max(...this.series.flatMap((each) => each.points.map(([, value]) => value))));
    this.node.querySelector("small").textContent = format(top);
    const place = ([time, value]) => `${100 - (100 * (now.time - time)) / WINDOW},${100 - (100 * value) / top}`;
    for (const each of this.series) each.line.setAttribute("points", each.points.map(place).join(" "));
  }
}

function workerRow(worker) {
  const row = element("tr");
  const cells = [worker.id, worker.status, worker.active_requests, worker.steps, worker.restarts];
  row.append(...cells.map((cell) => element("td", cell)));
  row.children[1].className = worker.status === "ready" ? "good" : "bad";
  row.title = worker.last_error ?? "";
  return row;
}

export class Dashboard {
  #charts = Object.entries(CHARTS).map((entry) => new Chart(...entry));
  #recent = [];

  constructor() {
    byId("charts").append(...this.#charts.map((chart) => chart.node));
  }

  add(stats) {
    const now = { ...stats, time: performance.now() / 1000 - stats.age_s };
    if (now.totals.steps < this.#recent[0]?.totals.steps) this.#recent = []; // a new server
    this.#recent.push(now);
    while (now.time - this.#recent[1]?.time >= SPAN) this.#recent.shift();
    const [before] = this.#recent, seconds = now.time - before.time;
    const rate = (name) => (seconds > 0.1 ? (now.totals[name] - before.totals[name]) / seconds : 0);
    for (const chart of this.#charts) chart.add(now, rate);
    byId("workers").replaceChildren(...stats.workers.map(workerRow));
  }
}
