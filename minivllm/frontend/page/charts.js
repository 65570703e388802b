// The last minute of the server's statistics, over all of its models.

import { byId, element, fromTemplate, setChildren } from "./dom.js";

const WINDOW = 60; // seconds shown
const SPAN = 1.5; // seconds that a rate is taken over
const GAP = 4; // seconds with no snapshot, as in a hidden tab, after which a line is broken

// Each series gets a snapshot, and a function that gives a total's rise per second.
const CHARTS = {
  "Tokens/s": {
    generated: (_, rate) => rate("generated_tokens"),
    prompt: (_, rate) => rate("prefill_tokens"),
  },
  "Batch size": { mean: (_, rate) => ratio(rate("batched_choices"), rate("steps")) },
  Queue: {
    running: (now) => now.sum((model) => model.active_requests),
    waiting: (now) => now.sum((model) => model.queue_depth),
  },
  Cache: {
    "% hits": (now) => cacheShare(now, "hit_tokens", "queried_tokens"),
    "% full": (now) => cacheShare(now, "used_bytes", "total_bytes"),
  },
  Workers: { "% busy": (now, rate) => Math.min(100, 100 * ratio(rate("busy_seconds"), now.workers.length)) },
};

const clock = () => performance.now() / 1000;
const ratio = (part, whole) => (whole ? part / whole : 0);
const format = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });

function cacheShare(now, part, whole) {
  return 100 * ratio(now.sum((model) => model.cache[part]), now.sum((model) => model.cache[whole]));
}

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
      const line = svg.appendChild(document.createElementNS(svg.namespaceURI, "path"));
      line.classList.add(`series-${index}`);
      const label = element("span", name, `series-${index}`);
      this.node.querySelector(".legend").append(label);
      return { name, read, line, label, points: [] };
    });
  }

  add(now, rate, joined) {
    for (const each of this.series) {
      const value = each.read(now, rate);
      each.points.push({ time: now.time, value, joined });
      each.label.textContent = `${format(value)}${each.name.startsWith("%") ? "" : " "}${each.name}`;
    }
  }

  draw(time) {
    for (const each of this.series) each.points = each.points.filter((point) => point.time > time - WINDOW);
    const top = ceiling(Math.max(0, ...this.series.flatMap((each) => each.points.map((point) => point.value))));
    this.node.querySelector("small").textContent = format(top);
    const step = (point, index) => {
      const x = 100 - (100 * (time - point.time)) / WINDOW;
      return `${index && point.joined ? "L" : "M"}${x},${100 - (100 * point.value) / top}`;
    };
    for (const each of this.series) each.line.setAttribute("d", each.points.map(step).join(" "));
  }
}

function snapshot(stats) {
  const models = [["", stats], ...Object.entries(stats.models ?? {})].filter(([, model]) => model.totals);
  const named = (name, worker) => ({ ...worker, id: `${name} ${worker.id}`.trim() });
  return {
    time: clock() - stats.age_s,
    workers: models.flatMap(([name, model]) => model.workers.map((worker) => named(name, worker))),
    sum: (read) => models.reduce((total, [, model]) => total + read(model), 0),
  };
}

function workerRow(worker) {
  const row = element("tr");
  const cells = [worker.id, worker.status, worker.active_requests, worker.steps, worker.restarts];
  row.append(...cells.map((cell) => element("td", cell)));
  row.children[1].className = worker.status === "ready" ? "good" : "bad";
  row.title = worker.last_error ?? worker.model;
  return row;
}

export class Dashboard {
  #charts = Object.entries(CHARTS).map((entry) => new Chart(...entry));
  #recent = []; // the snapshots of the last SPAN, with no gap among them

  constructor() {
    byId("charts").append(...this.#charts.map((chart) => chart.node));
  }

  add(stats) {
    if (!stats.totals || stats.age_s > GAP) return this.interrupt(); // loading, or a silent scheduler
    const now = snapshot(stats);
    const rise = (before, name) => now.sum((model) => model.totals[name]) - before.sum((model) => model.totals[name]);
    if (now.time - this.#recent.at(-1)?.time > GAP) this.#recent = [];
    this.#recent.push(now);
    while (now.time - this.#recent[1]?.time >= SPAN) this.#recent.shift();
    const [before] = this.#recent;
    const seconds = now.time - before.time;
    // Totals fall when a new scheduler starts counting.
    const rate = (name) => (seconds > 0.1 ? Math.max(0, rise(before, name)) / seconds : 0);
    for (const chart of this.#charts) chart.add(now, rate, before !== now);
    setChildren(byId("workers"), now.workers.map(workerRow));
    this.#draw(false);
  }

  // Nothing is known about this moment, so the lines move on and leave a gap.
  interrupt() {
    this.#recent = [];
    this.#draw(true);
  }

  #draw(stale) {
    document.querySelector("aside").classList.toggle("stale", stale);
    for (const chart of this.#charts) chart.draw(clock());
  }
}
