"""The README's tables and chart: what checkpointed fine-tuning gains, and what other jobs do."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from .tables import CONTENDERS, Results, grid

PARTS = {
    "checkpointed",
    "mlp_training",
    "lora",
    "experts",
    "expert_jobs",
    "checkpointed_experts",
    "whole_models",
    "mlp_decoding",
    "generation",
    "training",
    "equations",
}
LABELS = CONTENDERS | {"Unsloth": "Unsloth's kernels", "ours, Liger": "fused-activations and Liger"}
COLOURS = {
    "ours": "#0072b2",
    "Unsloth": "#cc79a7",
    "Liger": "#e69f00",
    "compile": "#009e73",
    "ours, Liger": "#56b4e9",
}


class Gain(NamedTuple):
    """By contender, against eager. A contender that was not measured has no entry."""

    scope: str
    speed: dict[str, float]
    peak: dict[str, float]


def gain(scope: str, row: dict[str, Any]) -> Gain:
    """A contender's figure is a time, or a list from its time to its peak."""
    eager, names = row["eager"], [name for name in COLOURS if name in row]
    if not isinstance(eager, list):
        return Gain(scope, {name: eager / row[name] for name in names}, {})
    speed = {name: eager[0] / row[name][0] for name in names}
    return Gain(scope, speed, {name: row[name][-1] / eager[-1] for name in names})


Jobs = dict[str, list[Gain]]


def fine_tuning(results: Results) -> Jobs:
    jobs: Jobs = {}
    for row in results["checkpointed"]["rows"]:
        jobs.setdefault(row["case"], []).append(gain(f"{row['tokens']:,} tokens", row))
    return jobs


def other_jobs(results: Results) -> Jobs:
    def first(part: str, start: str = "") -> dict[str, Any]:
        """The part's first row whose label starts so."""
        rows = results[part]["rows"]
        return next(row for row in rows if str(next(iter(row.values()))).startswith(start))

    def on_hopper(part: str) -> dict[str, Any]:
        return dict(zip(("eager", "ours"), first(part)["ours"]))

    def whole(case: str) -> Gain:
        return gain("whole model", first("whole_models", case))

    second, fourth = first("training", "tanh"), first("equations", "Kuramoto")
    laplacian = dict(eager=second["nested"], ours=second["laplacian"], compile=second["by hand"])
    times, peaks = first("generation", "`generate` on 8B"), first("generation", "peak")
    generating = {name: [times[name], peaks[name]] for name in CONTENDERS}
    return {
        "Full training": [gain("MLP", first("mlp_training")), whole("Llama")],
        "LoRA, not checkpointed": [gain("MLP", first("lora")), whole("Llama-3-8B with LoRA")],
        "Experts": [gain("MoE block", first("experts", "Qwen")), whole("Qwen")],
        "LoRA on experts": [
            gain("MoE block", on_hopper("expert_jobs")),
            gain("checkpointed", on_hopper("checkpointed_experts")),
        ],
        "Decoding": [gain("MLP, graphed", first("mlp_decoding")), gain("whole model", generating)],
        "Physics-informed": [
            gain("Laplacian", laplacian),
            gain("fourth order", {"eager": fourth["nested"], "ours": fourth["partials"]}),
        ],
    }


TABLES = {"checkpointed step": fine_tuning, "job": other_jobs}  # By their first headings.


def table(results: Results, heading: str) -> str:
    def cell(gain: Gain, name: str) -> str:
        speed = f"{gain.speed[name]:.2f}×" if name in gain.speed else "–"
        return f"{speed}, {gain.peak[name]:.0%}" if name in gain.peak else speed

    jobs = TABLES[heading](results)
    names = list(next(iter(jobs.values()))[0].speed)
    cells = (
        ["" if i else job, gain.scope, *(cell(gain, name) for name in names)]
        for job, gains in jobs.items()
        for i, gain in enumerate(gains)
    )
    return grid([heading, "measured", *(LABELS[name] for name in names)], cells)


def write_tables(results: Results, page: Path) -> None:
    text = page.read_text("utf-8")
    for heading in TABLES:
        old = rf"^\| {heading} \|.*\n(\|.*\n)+"
        text = re.sub(old, table(results, heading) + "\n", text, flags=re.MULTILINE)
    page.write_text(text, "utf-8")


def draw(axes: Axes, groups: dict[str, dict[str, float]], style: str) -> None:
    """A group of bars for each scope, and a line at eager's level."""
    step = 0.9 / max([3, *map(len, groups.values())])
    for place, figures in enumerate(groups.values()):
        if not figures:
            axes.text(place, 0.1, "not measured", ha="center", color="grey", fontsize=8)
        places = [place + step * (i - (len(figures) - 1) / 2) for i in range(len(figures))]
        colours = [COLOURS[name] for name in figures]
        bars = axes.bar(places, list(figures.values()), 0.93 * step, color=colours)
        backing = {"color": "white", "pad": 0}  # Eager's line would strike through a label.
        axes.bar_label(bars, fmt=style, fontsize=7, padding=2, bbox=backing)
    axes.axhline(1, color="black", linewidth=0.6, linestyle="--", zorder=0)
    axes.set_xticks(range(len(groups)), list(groups), fontsize=9)
    axes.set(yticks=[], ymargin=0.1, xlim=(-0.5, len(groups) - 0.5))
    axes.spines[["left", "top", "right"]].set_visible(False)


def chart(results: Results) -> Figure:
    figure = Figure(figsize=(13, 9), layout="constrained")
    parts: Any = figure.subfigures(len(TABLES))
    for part, jobs_of in zip(parts, TABLES.values()):
        jobs = jobs_of(results)
        speeds, peaks = part.subplots(2, len(jobs))
        for (job, gains), speed, peak in zip(jobs.items(), speeds, peaks):
            speed.set_title(f"{job}, checkpointed" if jobs_of is fine_tuning else job, fontsize=11)
            draw(speed, {gain.scope: gain.speed for gain in gains}, "{:.2f}")
            draw(peak, {gain.scope: gain.peak for gain in gains}, "{:.0%}")
            peak.set_ylim(0, 1.15)
        speeds[0].set_ylabel("speed ÷ eager's\n(higher is better)")
        peaks[0].set_ylabel("peak memory ÷ eager's\n(lower is better)")
    keys = [Patch(color=colour, label=LABELS[name]) for name, colour in COLOURS.items()]
    keys.append(Patch(fill=False, linestyle="--", linewidth=0.6, label="eager"))
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    return figure
