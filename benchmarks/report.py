"""Turns measurements into the tables and the chart of the docs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

Results = dict[str, Any]

PASSES = ("forward", "backward")
CONTENDERS = {  # label and colour
    "ours": ("fused-activations", "#0072b2"),
    "Liger": ("Liger", "#e69f00"),
    "compile": ("torch.compile", "#009e73"),
    "eager": ("eager", "#999999"),
}
MARKER = "<!-- `make bench` writes everything below this line. -->"


def share(times: dict[str, float], name: str) -> float:
    return times["ceiling"] / times[name]


def shape_of(row: dict[str, Any]) -> str:
    return "×".join(map(str, row["shape"]))


def table(title: str, heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [heading, ["---"] * len(heading), *rows]
    return f"### {title}\n\n" + "\n".join(f"| {' | '.join(line)} |" for line in lines)


def shares(row: dict[str, Any], names: Iterable[str]) -> list[str]:
    """Our time, then each contender's share of the ceiling, all as "forward / backward"."""
    cells = [" / ".join(f"{row[p]['ours']:.0f}" for p in PASSES)]
    return cells + [" / ".join(f"{share(row[p], name):.3f}" for p in PASSES) for name in names]


def one_token_table(rows: list[dict[str, Any]]) -> str:
    names = ["function", "ours", "eager", "compile", "Liger"]
    heading = ["", "`silu_mul`", "`SiLUMul.apply`", "eager", "torch.compile", "Liger"]
    heading += ["eager ÷ `silu_mul`", "Liger ÷ `SiLUMul.apply`"]
    cells = [
        [row["mode"], *(f"{row[name]:.1f}" for name in names)]
        + [f"{row['eager'] / row['function']:.2f}", f"{row['Liger'] / row['ours']:.2f}"]
        for row in rows
    ]
    return table("One token (1×14336, bfloat16): µs of wall time per call", heading, cells)


def tables(results: Results) -> str:
    parts = [f"Measured on {results['setting']}.", "![Benchmark chart](benchmarks.png)"]
    parts.append(one_token_table(results["one_token"]))
    labels = [label for label, _ in CONTENDERS.values()]
    for dtype in dict.fromkeys(row["dtype"] for row in results["large"]):
        rows = [
            [f"`{row['function']}`", shape_of(row), *shares(row, CONTENDERS)]
            for row in results["large"]
            if row["dtype"] == dtype
        ]
        title = f"Large, {dtype}: share of the ceiling, forward / backward"
        parts.append(table(title, ["", "shape", "our µs", *labels], rows))
    rows = [[row["case"], *shares(row, ["ours", "eager"])] for row in results["other_cases"]]
    title = f"Other cases ({shape_of(results['large'][0])}, bfloat16), in the same terms"
    parts.append(table(title, ["", "our µs", labels[0], "eager"], rows))
    return "\n\n".join(parts) + "\n"


def chart(results: Results) -> Figure:
    figure = Figure(figsize=(11, 6), layout="constrained")
    panels = ("forward", "token", "backward", "step")
    axes = dict(zip(panels, figure.subplots(2, 2, width_ratios=[3.5, 1]).flat))
    rows = [row for row in results["large"] if row["dtype"] == "bfloat16"]
    for name in PASSES:
        for slot, (contender, (_, colour)) in enumerate(CONTENDERS.items()):
            places = [i + 0.2 * (slot - 1.5) for i in range(len(rows))]
            axes[name].bar(places, [share(row[name], contender) for row in rows], 0.2, color=colour)
        ticks = [f"{row['function']}\n{shape_of(row)}" for row in rows]
        axes[name].set_xticks(range(len(rows)), ticks, fontsize=7.5)
        axes[name].axhline(1, color="black", linewidth=0.6)
        axes[name].set(title=f"Large, {name} (higher is better)", ylabel="share of the ceiling")
        axes[name].margins(x=0.01)

    labels, colours = zip(*CONTENDERS.values())
    for name, row in ("token", results["one_token"][0]), ("step", results["one_token"][-1]):
        bars = axes[name].bar(labels, [row[contender] for contender in CONTENDERS], color=colours)
        axes[name].bar_label(bars, fmt="%.0f")
        axes[name].set(ylabel="µs per call (lower is better)", xticks=[], ymargin=0.12)
        axes[name].set_title(f"One token,\n{row['mode']}", fontsize=10)
    figure.legend(bars, labels, loc="outside lower center", ncols=len(labels), frameon=False)
    figure.suptitle(f"bfloat16 on {results['setting']}", fontsize=10)
    return figure


def write(results: Results, directory: Path) -> None:
    """Replace the generated part of benchmarks.md, keeping all other text, and the chart."""
    page = directory / "benchmarks.md"
    prose = page.read_text("utf-8").partition(MARKER)[0] if page.exists() else ""
    page.write_text(f"{prose}{MARKER}\n\n{tables(results)}", "utf-8")
    chart(results).savefig(directory / "benchmarks.png", dpi=110)
