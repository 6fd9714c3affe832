"""Turns the rows of each part of the benchmarks into Markdown."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Sequence
from typing import Any

Results = dict[str, Any]  # For each part, its "setting" and its "rows".
Rows = list[dict[str, Any]]

PASSES = ("forward", "backward")
CONTENDERS = {
    "ours": "fused-activations",
    "Liger": "Liger",
    "compile": "torch.compile",
    "eager": "eager",
}
NEAR_CEILING = 0.95  # Rows that reach this share throughout are summed up in one line.


def share(times: dict[str, float], name: str) -> float:
    return times["ceiling"] / times[name]


def shape_of(row: dict[str, Any]) -> str:
    return "×".join(map(str, row["shape"]))


def span(figures: Iterable[float]) -> str:
    ordered = sorted(figures)
    return " to ".join(dict.fromkeys(f"{figure:.2f}" for figure in ordered[:1] + ordered[-1:]))


def grid(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [heading, ["---"] * len(heading), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def table(title: str, heading: Sequence[str], rows: Iterable[Sequence[str]], lead: str = "") -> str:
    return "\n\n".join(filter(None, [f"### {title}", lead, grid(heading, rows)]))


def grouped(rows: Rows, key: str) -> dict[str, Rows]:
    return {row[key]: [r for r in rows if r[key] == row[key]] for row in rows}


def exceptions_table(title: str, columns: Sequence[str], shares: dict[str, list[float]]) -> str:
    """One line for the cases that are at the ceiling, and a table of the others."""
    near = {case: figures for case, figures in shares.items() if min(figures) >= NEAR_CEILING}
    figures = span(figure for row in near.values() for figure in row)
    lead = f"Of the {len(shares)} cases, {len(near)} reach {figures} throughout. The others:"
    cells = ([case, *(f"{x:.2f}" for x in row)] for case, row in shares.items() if case not in near)
    return table(title, ["", *columns], cells, lead if near else "")


def shares(row: dict[str, Any], names: Iterable[str]) -> list[str]:
    """Our time, then each contender's share of the ceiling, all as "forward / backward"."""
    cells = [" / ".join(f"{row[p]['ours']:.0f}" for p in PASSES)]
    return cells + [" / ".join(f"{share(row[p], name):.2f}" for p in PASSES) for name in names]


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


def forms_of(rows: Rows) -> list[str]:
    return [key for key, value in rows[0].items() if isinstance(value, dict)]


def large_table(rows: Rows) -> str:
    cells = (
        [
            f"`{function}`",
            *(span(share(r[p], n) for r in group for p in PASSES) for n in CONTENDERS),
        ]
        for function, group in grouped(rows, "function").items()
    )
    title = "Large tensors: share of the ceiling, over the shapes, the dtypes and both passes"
    return table(title, ["", *CONTENDERS.values()], cells)


def activations_table(rows: Rows) -> str:
    forms = forms_of(rows)
    lowest = {
        name: [min(share(row[form], "ours") for row in group) for form in forms]
        for name, group in grouped(rows, "activation").items()
    }
    title = "Every activation, bfloat16, forward plus backward: lowest share over the large shapes"
    return exceptions_table(title, forms, lowest)


def other_cases_table(rows: Rows) -> str:
    title = "Other cases (8192×14336, bfloat16): share of the ceiling, forward / backward"
    cells = ([row["case"], *shares(row, ["ours", "eager"])] for row in rows)
    return table(title, ["", "our µs", CONTENDERS["ours"], "eager"], cells)


def cpu_table(rows: Rows) -> str:
    def cell(group: Rows, form: str) -> str:
        ratios = [row[form]["ours"] / row[form]["eager"] for row in group]
        return f"{statistics.median(ratios):.2f} ({span(ratios)})"

    forms = forms_of(rows)
    cells = (
        [dtype, *(cell(group, form) for form in forms)]
        for dtype, group in grouped(rows, "dtype").items()
    )
    title = "CPU (2048×4096), forward plus backward: our time ÷ eager's, median and range"
    return table(title, ["", *forms], cells)


def error_cell(errors: dict[str, float]) -> str:
    counts = [(errors["over"], "over"), (errors["not finite"], "not finite")]
    notes = ", ".join(f"{count} {label}" for count, label in counts if count)
    worst = f"{errors['worst']:.2f}" if errors["worst"] < 10 else f"{errors['worst']:.3g}"
    return f"{worst} ({notes})" if notes else worst


def accuracy_tables(rows: Rows) -> str:
    names = {"ours": "ours", "eager": "torch", "Liger": "Liger"}
    heading = [f"{result}, {name}" for result in ("value", "derivative") for name in names.values()]

    def of_dtype(dtype: str, group: Rows) -> str:
        inexact = [r for r in group if any(e["over"] for n in names for e in r.get(n, ()))]
        worst = max(errors["worst"] for row in group for errors in row["ours"])
        lead = f"Our worst error is {worst:.2f}. These have a contender that exceeds 1:"
        cells = (
            [row["activation"]]
            + [error_cell(row[n][i]) if n in row else "" for i in (0, 1) for n in names]
            for row in inexact
        )
        return table(f"{dtype}: worst error in ulps", ["", *heading], cells, lead)

    return "\n\n".join(of_dtype(*item) for item in grouped(rows, "dtype").items())


def cache_table(rows: Rows) -> str:
    inputs = {"normal": "normal", "outliers": "with outliers", "wide": "five times as large"}
    cells = ([row["case"], *(f"{row[name]:.1%}" for name in inputs)] for row in rows)
    return table("The FP8 cache: error of the gradient", ["", *inputs.values()], cells)


def against_nested(title: str, labels: dict[str, str], rows: Rows) -> str:
    def cell(row: dict[str, Any], name: str) -> str:
        if name not in row:
            return ""
        (time, peak), (their_time, their_peak) = row[name], row["nested"]
        if name == "nested":
            return f"{time / 1e3:.1f} ms, {peak / 1e9:.2f} GB"
        return f"{their_time / time:.2f}×" + (f", {peak / their_peak:.2f}" if peak else "")

    cells = ([row["case"], *(cell(row, name) for name in labels)] for row in rows)
    return table(f"{title}: speed and peak memory", ["", *labels.values()], cells)


def equations_table(rows: Rows) -> str:
    labels = {"nested": "nested autograd", "partials": "`partials`", "JAX": "JAX's `jet`, compiled"}
    return against_nested("Equations on a GPU", labels, rows)


def deepxde_table(rows: Rows) -> str:
    labels = {"nested": "DeepXDE", "accelerate": "with `accelerate`"}
    return against_nested("DeepXDE on a GPU", labels, rows)


def equations_on_cpu_table(rows: Rows) -> str:
    sizes = list(rows[0])[1:]
    cells = ([row["case"], *(f"{row[size]:.2f}×" for size in sizes)] for row in rows)
    return table("Equations on a CPU: speed against nested autograd", ["", *sizes], cells)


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

    titles = ["A Laplacian on a GPU: ms, and speed-up", "Its peak memory: GB, and share"]
    return "\n\n".join(
        table(
            title,
            ["", *labels.values()],
            ([row["case"], *(cell(row, name, column) for name in labels)] for row in rows),
        )
        for column, title in enumerate(titles)
    )


def derivatives_table(rows: Rows) -> str:
    shares = {row["call"]: [share(row, "ours")] for row in rows}
    return exceptions_table("Higher derivatives: share of the ceiling", ["share"], shares)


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
    measures += [(row, "MB kept", 1) for row in rows[:1]] + [(row, "peak MB", 2) for row in rows]
    title = "A layer of Llama-3-8B, forward plus backward"
    return table(title, ["", *MLPS.values()], (cells(*measure) for measure in measures))


def contenders_table(title: str, rows: Rows) -> str:
    def cell(figure: float) -> str:
        return f"{figure:,}" if isinstance(figure, int) else f"{figure:.2f}"

    names = [name for name in MLPS if name in rows[0]]
    cells = ([row["what"], *(cell(row[name]) for name in names)] for row in rows)
    return table(title, ["", *(MLPS[name] for name in names)], cells)


PEERS = {"ours": "`fuse`", "Liger": "Liger", "compile": "torch.compile"}


def against_eager(row: dict[str, Any], digits: int, peers: dict[str, str] = PEERS) -> list[str]:
    """Each peer's speed-up and its shares of eager's memory, from figures of [time, *memory]."""

    def cell(time: float, *memory: int) -> str:
        ratios = (f"{own / eagers:.2f}" for own, eagers in zip(memory, row["eager"][1:]))
        return ", ".join([f"{row['eager'][0] / time:.{digits}f}×", *ratios])

    return [cell(*row[name]) if name in row else "" for name in peers]


def mlp_training_table(rows: Rows) -> str:
    def cells(row: dict[str, Any]) -> list[str]:
        time, peak = row["eager"]
        own = f"{time / 1e3:.2f} ms, {peak / 1e6:.0f} MB"
        return [row["case"], shape_of(row), own, *against_eager(row, 3)]

    title = "An MLP's training step: speed and peak memory, against eager's"
    return table(title, ["", "size", "eager", *PEERS.values()], map(cells, rows))


def whole_models_table(rows: Rows) -> str:
    def cells(row: dict[str, Any]) -> list[str]:
        time, peak = row["eager"]
        return [row["case"], f"{time / 1e3:.0f} ms, {peak / 1e9:.1f} GB", *against_eager(row, 3)]

    title = "A whole model's training step: speed and peak memory, against eager's"
    return table(title, ["", "eager", *PEERS.values()], map(cells, rows))


def checkpointed_table(title: str, rows: Rows) -> str:
    labels = {"ours": "`fuse`", "Unsloth": "Unsloth's kernels", "Liger": "Liger"}
    labels |= {"compile": "torch.compile", "ours, Liger": "`fuse` with Liger's other kernels"}
    names = [name for name in labels if name in rows[0]]

    def cells(row: dict[str, Any]) -> list[str]:
        time, peak = row["eager"]
        own = [row["case"], f"{row['tokens']:,}", f"{time / 1e3:.0f} ms, {peak / 1e9:.1f} GB"]
        return own + [f"{time / row[n][0]:.2f}×, {row[n][1] / peak:.2f}" for n in names]

    heading = ["", "tokens", "eager", *[labels[name] for name in names]]
    return table(f"{title}: speed and peak memory, against eager's", heading, map(cells, rows))


def mlp_decoding_table(rows: Rows) -> str:
    cells = (
        [shape_of(row), f"{row['eager']:.1f}", *(f"{row['eager'] / row[n]:.2f}×" for n in PEERS)]
        for row in rows
    )
    title = "An MLP in decoding, from a CUDA graph: speed against eager's"
    return table(title, ["size", "eager, µs", *PEERS.values()], cells)


def mlp_prefill_table(rows: Rows) -> str:
    cells = ([shape_of(row), f"{row['bare']:.0f}", f"{row['ours']:.0f}"] for row in rows)
    heading = ["size", "cuBLAS's two GEMMs alone", "ours, with the gate"]
    return table("The two projections without gradients: µs", heading, cells)


def sizes_table(title: str, rows: Rows) -> str:
    def cell(row: dict[str, Any]) -> str:
        modes = row["inference"], row["training"]
        return " / ".join(f"{times['eager'] / times['ours']:.2f}" for times in modes)

    counts, cases = (dict.fromkeys(row[key] for row in rows) for key in ("tokens", "case"))
    cells = ([f"{n:,}", *(cell(row) for row in rows if row["tokens"] == n)] for n in counts)
    return table(f"{title}: speed against eager's, inference / training", ["tokens", *cases], cells)


def finetuning_table(title: str, rows: Rows) -> str:
    def cells(row: dict[str, Any]) -> list[str]:
        time, kept, peak = row["eager"]
        own = f"{time / 1e3:.2f} ms, {kept / 1e6:.0f} MB, {peak / 1e6:.0f} MB"
        return [row["case"], f"{row['tokens']:,}", own, *against_eager(row, 2, peers)]

    peers = PEERS | {"SonicMoE": "SonicMoE"} if "SonicMoE" in rows[0] else PEERS
    title += ": speed, memory kept and peak, against eager's"
    return table(title, ["", "tokens", "eager", *peers.values()], map(cells, rows))


def routes_table(title: str, rows: Rows) -> str:
    """Each route's figures are eager's and its own, from the time to the peak."""

    def cells(row: dict[str, Any]) -> list[str]:
        time, *_, peak = row["ours"][0]
        own = [row["case"], f"{row['tokens']:,}", f"{time / 1e3:.1f} ms, {peak / 1e9:.1f} GB"]
        pairs = row["ours"], row["plain"]
        return own + [f"{a[0] / b[0]:.2f}×, {b[-1] / a[-1]:.2f}" for a, b in pairs]

    heading = ["", "tokens", "eager", "`fuse`", "with the Hopper-only kernels off"]
    return table(f"{title}: speed and peak memory, against eager's", heading, map(cells, rows))


def four_bits_table(rows: Rows) -> str:
    cells = (
        [
            str(row["rank"]),
            row["optimiser"],
            f"{row['peak'] / 2**30:.1f} GiB",
            f"{row['time'] / 1e3:.0f} ms",
        ]
        for row in rows
    )
    title = "All of Qwen3-30B-A3B in 4 bits, fused: a checkpointed LoRA step on 2,048 tokens"
    return table(title, ["rank", "optimiser", "peak", "time"], cells)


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

    columns = {"ours": CONTENDERS["ours"]} | ({"compile": peer} if peer else {})
    cells = (
        [case, *(span(share(row, name) for row in group if name in row) for name in columns)]
        for case, group in grouped(rows, "case").items()
    )
    title += ", bfloat16: share of the ceiling over the large shapes"
    return table(title, ["", *columns.values()], cells)


def graphs_table(rows: Rows) -> str:
    cells = (
        [f"`{row['function']}`", str(row["tokens"]), *(f"{row[name]:.2f}" for name in CONTENDERS)]
        + [f"{row['eager'] / row['ours']:.2f}"]
        for row in rows
    )
    heading = ["", "tokens", *CONTENDERS.values(), "eager ÷ ours"]
    return table("Replayed from a CUDA graph (width 14336, bfloat16): µs per call", heading, cells)
