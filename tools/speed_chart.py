"""Draw the README's chart from docs/performance.md's table: `python -m tools.speed_chart`."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parents[1] / "docs"
LABELS = {
    "solo": "one stream",
    "chat": "chat",
    "edit": "rewriting code",
    "team": "8 clients",
    "long": "4,096-token prompt",
    "prefill": "896-token prompt",
}
SERVERS = {"minivllm": "#1f6feb", "llama.cpp": "#a8b0b9"}
BAR = 0.38


def rates() -> dict[str, list[float]]:
    section = (DOCS / "performance.md").read_text().partition("## The same GGUF file")[2]
    rows = re.findall(r"(?m)^\| (\w+) \| ([\d.]+) \| ([\d.]+) \|", section.partition("\n## ")[0])
    return {name: [float(ours), float(theirs)] for name, ours, theirs in rows}


def draw() -> Figure:
    figure, measured = Figure(figsize=(8, 3.6), dpi=110, layout="constrained"), rates()
    axes = figure.subplots()
    for side, (server, colour) in enumerate(SERVERS.items()):
        places = [row + (side - 0.5) * BAR for row in range(len(LABELS))]
        values = [measured[name][side] for name in LABELS]
        axes.bar_label(axes.barh(places, values, BAR, color=colour, label=server), padding=3)
    axes.set_yticks(range(len(LABELS)), LABELS.values())
    axes.invert_yaxis()
    axes.set_xlabel("tokens/s")
    axes.set_title("The same Q4_K_M file of SmolLM2-1.7B, on 2 cores of an AMD Zen 4")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    return figure


if __name__ == "__main__":
    draw().savefig(DOCS / "speed.png")
