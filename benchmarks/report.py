"""Turns measurements into the tables and the chart of the docs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Callable

from matplotlib.figure import Figure

Results = dict[str, Any]  # For each part, its "setting" and its "rows".
Rows = list[dict[str, Any]]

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


def one_token_table(rows: Rows) -> str:
    names = ["function", "ours", "eager", "compile", "Liger"]
    heading = ["", "`silu_mul`", "`SiLUMul.apply`", "eager", "torch.compile", "Liger"]
    heading += ["eager ÷ `silu_mul`", "Liger ÷ `SiLUMul.apply`"]
    cells = [
        [row["mode"], *(f"{row[name]:.1f}" for name in names)]
        + [f"{row['eager'] / row['function']:.2f}", f"{row['Liger'] / row['ours']:.2f}"]
        for row in rows
    ]
    return table("One token (1×14336, bfloat16): µs of wall time per call", heading, cells)


def by_dtype(rows: Rows) -> dict[str, Rows]:
    return {row["dtype"]: [r for r in rows if r["dtype"] == row["dtype"]] for row in rows}


def forms_of(rows: Rows) -> list[str]:
    return [key for key, value in rows[0].items() if isinstance(value, dict)]


def large_tables(rows: Rows) -> str:
    heading = ["", "shape", "our µs", *(label for label, _ in CONTENDERS.values())]
    return "\n\n".join(
        table(
            f"Large, {dtype}: share of the ceiling, forward / backward",
            heading,
            ([f"`{row['function']}`", shape_of(row), *shares(row, CONTENDERS)] for row in group),
        )
        for dtype, group in by_dtype(rows).items()
    )


def activations_table(rows: Rows) -> str:
    def lowest(name: str, form: str) -> str:
        return f"{min(share(r[form], 'ours') for r in rows if r['activation'] == name):.3f}"

    names, forms = dict.fromkeys(row["activation"] for row in rows), forms_of(rows)
    title = "Every activation, bfloat16, forward plus backward: lowest share over the large shapes"
    return table(title, ["", *forms], ([n, *(lowest(n, form) for form in forms)] for n in names))


def other_cases_table(rows: Rows) -> str:
    title = "Other cases (8192×14336, bfloat16): share of the ceiling, forward / backward"
    cells = ([row["case"], *shares(row, ["ours", "eager"])] for row in rows)
    return table(title, ["", "our µs", CONTENDERS["ours"][0], "eager"], cells)


def cpu_table(rows: Rows) -> str:
    groups, forms = by_dtype(rows), forms_of(rows)
    cells = (
        [pair[0]["activation"]]
        + [" / ".join(f"{r[form]['ours'] / r[form]['eager']:.2f}" for r in pair) for form in forms]
        for pair in zip(*groups.values())
    )
    title = f"CPU (2048×4096), forward plus backward: our time ÷ eager's, {' / '.join(groups)}"
    return table(title, ["", *forms], cells)


def error_cell(errors: dict[str, float]) -> str:
    counts = [(errors["over"], "over"), (errors["not finite"], "not finite")]
    notes = ", ".join(f"{count} {label}" for count, label in counts if count)
    worst = f"{errors['worst']:.2f}" if errors["worst"] < 10 else f"{errors['worst']:.3g}"
    return f"{worst} ({notes})" if notes else worst


def accuracy_tables(rows: Rows) -> str:
    names = {"ours": "ours", "eager": "torch", "Liger": "Liger"}
    heading = [f"{result}, {name}" for result in ("value", "derivative") for name in names.values()]
    return "\n\n".join(
        table(
            f"{dtype}: worst error in ulps",
            ["", *heading],
            (
                [row["activation"]]
                + [error_cell(row[n][i]) if n in row else "" for i in (0, 1) for n in names]
                for row in group
            ),
        )
        for dtype, group in by_dtype(rows).items()
    )


def cache_table(rows: Rows) -> str:
    inputs = {"normal": "normal", "outliers": "with outliers", "wide": "five times as large"}
    cells = ([row["case"], *(f"{row[name]:.1%}" for name in inputs)] for row in rows)
    return table("The FP8 cache: error of the gradient", ["", *inputs.values()], cells)


def training_tables(rows: Rows) -> str:
    labels = {
        "nested": "nested autograd",
        "nested, ours": "with `Activation`",
        "laplacian": "`laplacian`",
        "laplacian, compiled": "`laplacian`, compiled",
        "by hand": "by hand, compiled",
    }

    def cell(row: dict[str, Any], name: str, column: int) -> str:
        if name not in row:
            return ""
        figure, baseline = row[name][column], row["nested"][column]
        if column == 0:
            return f"{figure / 1e3:.2f} ({baseline / figure:.2f}×)"
        return f"{figure / 1e9:.2f} ({figure / baseline:.0%})"

    titles = ["A training step: ms, and speed-up", "Peak memory: GB, and share"]
    return "\n\n".join(
        table(
            title,
            ["", *labels.values()],
            ([row["case"], *(cell(row, name, column) for name in labels)] for row in rows),
        )
        for column, title in enumerate(titles)
    )


def derivatives_table(rows: Rows) -> str:
    cells = (
        [row["call"], f"{row['ours']:.0f}"]
        + [f"{share(row, name):.3f}" if name in row else "" for name in ("ours", "eager")]
        for row in rows
    )
    heading = ["", "our µs", CONTENDERS["ours"][0], "eager"]
    return table("The kernels alone: share of the ceiling", heading, cells)


MLPS = {
    "eager": "eager",
    "ours": "`fuse`",
    "cache": "with the FP8 cache",
    "Liger": "Liger's MLP",
    "compile": "compiled MLP",
    "ours, compile": "`fuse`, compiled",
}


def layer_table(rows: Rows) -> str:
    def cells(row: dict[str, Any], label: str, column: int) -> list[str]:
        figures = [row[name][column] for name in MLPS]
        texts = [
            f"{x / 1e3:.2f} ({figures[0] / x:.3f}×)"
            if column == 0
            else f"{x / 1e6:.0f} ({x / figures[0]:.0%})"
            for x in figures
        ]
        return [f"{row['scope']}: {label}", *texts]

    measures = [(row, "ms", 0) for row in rows]
    measures += [(row, "MB kept", 1) for row in rows[:2]] + [(row, "peak MB", 2) for row in rows]
    title = "One layer, forward plus backward"
    return table(title, ["", *MLPS.values()], (cells(*measure) for measure in measures))


def whole_model_table(title: str, rows: Rows) -> str:
    def cell(figure: float) -> str:
        return f"{figure:,}" if isinstance(figure, int) else f"{figure:.2f}"

    names = [name for name in MLPS if name in rows[0]]
    cells = ([row["what"], *(cell(row[name]) for name in names)] for row in rows)
    return table(f"Whole models: {title}", ["", *(MLPS[name] for name in names)], cells)


PEERS = {"ours": "`fuse`", "Liger": "Liger", "compile": "torch.compile"}


def mlp_training_table(rows: Rows) -> str:
    def cells(row: dict[str, Any]) -> list[str]:
        time, peak = row["eager"]
        peers = [
            f"{time / row[n][0]:.3f}×, {row[n][1] / peak:.2f}" if n in row else "" for n in PEERS
        ]
        return [row["case"], shape_of(row), f"{time / 1e3:.2f} ms, {peak / 1e6:.0f} MB", *peers]

    title = "A training step: speed and peak memory, against eager's"
    return table(title, ["", "size", "eager", *PEERS.values()], map(cells, rows))


def mlp_decoding_table(rows: Rows) -> str:
    cells = (
        [shape_of(row), f"{row['eager']:.1f}", *(f"{row['eager'] / row[n]:.2f}×" for n in PEERS)]
        for row in rows
    )
    title = "Decoding from a CUDA graph: speed against eager's"
    return table(title, ["size", "eager, µs", *PEERS.values()], cells)


def mlp_prefill_table(rows: Rows) -> str:
    cells = ([shape_of(row), f"{row['bare']:.0f}", f"{row['ours']:.0f}"] for row in rows)
    heading = ["size", "cuBLAS's two products alone", "ours, with the gate"]
    return table("The two projections without gradients: µs", heading, cells)


def sizes_table(title: str, peer: str, rows: Rows) -> str:
    def cell(row: dict[str, Any]) -> str:
        return " / ".join(f"{row[m][peer] / row[m]['ours']:.2f}" for m in ("inference", "training"))

    counts, cases = (dict.fromkeys(row[key] for row in rows) for key in ("tokens", "case"))
    cells = ([f"{n:,}", *(cell(row) for row in rows if row["tokens"] == n)] for n in counts)
    return table(f"{title}, inference / training", ["tokens", *cases], cells)


def finetuning_table(title: str, rows: Rows) -> str:
    def cells(row: dict[str, Any]) -> list[str]:
        time, kept, peak = row["eager"]
        own = f"{time / 1e3:.2f} ms, {kept / 1e6:.0f} MB, {peak / 1e6:.0f} MB"
        figures = (row[name] for name in names)
        peers = [f"{time / t:.2f}×, {k / kept:.2f}, {p / peak:.2f}" for t, k, p in figures]
        return [row["case"], f"{row['tokens']:,}", own, *peers]

    names = [name for name in PEERS if name in rows[0]]
    heading = ["", "tokens", "eager", *(PEERS[name] for name in names)]
    return table(
        f"{title}: speed, memory kept and peak, against eager's", heading, map(cells, rows)
    )


def experts_decoding_table(rows: Rows) -> str:
    names = ("grouped_mm", "batched_mm", "ours")
    cells = (
        [row["case"], str(row["tokens"]), *(f"{row[name]:.1f}" for name in names)]
        + [f"{min(row[name] for name in names[:2]) / row['ours']:.2f}×"]
        for row in rows
    )
    heading = ["", "tokens", "`grouped_mm`", "`batched_mm`", "`fuse`", "against the faster"]
    return table("Experts in decoding, from a CUDA graph: µs", heading, cells)


def ranges_table(title: str, peer: str, rows: Rows) -> str:
    """For each case, the lowest and highest shares of the ceiling among its shapes."""

    def cell(group: Rows, name: str) -> str:
        found = [share(row, name) for row in group if name in row]
        return f"{min(found):.2f} to {max(found):.2f}" if found else ""

    groups = {row["case"]: [r for r in rows if r["case"] == row["case"]] for row in rows}
    columns = {"ours": CONTENDERS["ours"][0]} | ({"compile": peer} if peer else {})
    cells = ([case, *(cell(group, name) for name in columns)] for case, group in groups.items())
    title += ", bfloat16: share of the ceiling over the large shapes"
    return table(title, ["", *columns.values()], cells)


def graphs_table(rows: Rows) -> str:
    cells = (
        [f"`{row['function']}`", str(row["tokens"]), *(f"{row[name]:.2f}" for name in CONTENDERS)]
        + [f"{row['eager'] / row['ours']:.2f}"]
        for row in rows
    )
    heading = ["", "tokens", *(label for label, _ in CONTENDERS.values()), "eager ÷ ours"]
    return table("Replayed from a CUDA graph (width 14336, bfloat16): µs per call", heading, cells)


# Each page's parts. A function of the same name measures each.
PAGES: dict[str, dict[str, Callable[[Rows], str]]] = {
    "benchmarks.md": {
        "one_token": one_token_table,
        "large": large_tables,
        "activations": activations_table,
        "gates": partial(ranges_table, "More gates, forward plus backward", ""),
        "other_cases": other_cases_table,
        "cpu": cpu_table,
    },
    "accuracy.md": {"accuracy": accuracy_tables, "cache": cache_table},
    "derivatives.md": {"training": training_tables, "derivatives": derivatives_table},
    "mlps.md": {
        "mlp_training": mlp_training_table,
        "mlp_decoding": mlp_decoding_table,
        "mlp_prefill": mlp_prefill_table,
        "mlp_sizes": partial(sizes_table, "Fewer tokens: speed against separate calls", "separate"),
    },
    "finetuning.md": {
        "lora": partial(finetuning_table, "An MLP with LoRA"),
        "lora_sizes": partial(sizes_table, "LoRA on fewer tokens: speed against eager's", "eager"),
        "experts": partial(finetuning_table, "A block of experts"),
        "finetuned_layers": partial(finetuning_table, "A decoder layer"),
        "experts_decoding": experts_decoding_table,
    },
    "models.md": {
        "layer": layer_table,
        "generation": partial(whole_model_table, "serving"),
        "capacity": partial(whole_model_table, "training"),
    },
    "production.md": {
        "fp8": partial(ranges_table, "`gated_fp8` of SiLU", "torch.compile"),
        "block_formats": partial(ranges_table, "`gated_quantized` of SiLU", "torchao, compiled"),
        "graphs": graphs_table,
    },
}


def section(results: Results, part: str) -> str:
    (render,) = (parts[part] for parts in PAGES.values() if part in parts)
    return f"{render(results[part]['rows'])}\n\nMeasured on {results[part]['setting']}.\n"


def chart(results: Results) -> Figure:
    figure = Figure(figsize=(11, 6), layout="constrained")
    panels = ("forward", "token", "backward", "step")
    axes = dict(zip(panels, figure.subplots(2, 2, width_ratios=[3.5, 1]).flat))
    rows = by_dtype(results["large"]["rows"])["bfloat16"]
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
    token = results["one_token"]["rows"]
    for name, row in ("token", token[0]), ("step", token[2]):
        bars = axes[name].bar(labels, [row[contender] for contender in CONTENDERS], color=colours)
        axes[name].bar_label(bars, fmt="%.0f")
        axes[name].set(ylabel="µs per call (lower is better)", xticks=[], ymargin=0.12)
        axes[name].set_title(f"One token,\n{row['mode']}", fontsize=10)
    figure.legend(bars, labels, loc="outside lower center", ncols=len(labels), frameon=False)
    figure.suptitle(f"bfloat16 on {results['large']['setting']}", fontsize=10)
    return figure


def write(results: Results, directory: Path) -> None:
    """Replace the generated part of each page, keeping all other text, and the chart."""
    for name, parts in PAGES.items():
        page = directory / name
        prose = page.read_text("utf-8").partition(MARKER)[0] if page.exists() else ""
        sections = [section(results, part) for part in parts if part in results]
        page.write_text("\n".join([f"{prose}{MARKER}\n", *sections]), "utf-8")
    if "large" in results and "one_token" in results:
        chart(results).savefig(directory / "benchmarks.png", dpi=110)
