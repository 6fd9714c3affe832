"""Which page of the docs shows each part of the benchmarks, and the writing of those pages."""

from __future__ import annotations

from collections import Counter
from functools import partial
from pathlib import Path
from typing import Callable

from . import headline, tables
from .tables import Results, Rows

MARKER = "<!-- `make bench` writes everything below this line. -->"

PAGES: dict[str, dict[str, Callable[[Rows], str]]] = {
    "finetuning.md": {
        "checkpointed": partial(tables.checkpointed_table, "A checkpointed step of Llama-3-8B"),
        "checkpointed_without_hopper": partial(
            tables.checkpointed_table, "The same with the Hopper-only kernels off"
        ),
        "whole_models": tables.whole_models_table,
        "capacity": partial(tables.contenders_table, "How much fits on the card"),
        "mlp_training": tables.mlp_training_table,
        "ungated": partial(tables.routes_table, "Without a gate"),
        "layer": tables.layer_table,
        "lora": partial(tables.finetuning_table, "An MLP with LoRA"),
        "experts": partial(tables.finetuning_table, "A block of experts"),
        "expert_jobs": partial(tables.routes_table, "A block of Qwen3-30B-A3B's experts"),
        "checkpointed_experts": partial(
            tables.routes_table, "A checkpointed step of eight of its layers"
        ),
        "experts_in_4_bits": tables.four_bits_table,
        "finetuned_layers": partial(tables.finetuning_table, "A layer with LoRA or experts"),
        "floor": partial(tables.sizes_table, "At every size"),
        "floor_with_new_lengths": partial(tables.sizes_table, "With a new length on every step"),
        "floor_without_hopper": partial(tables.sizes_table, "With the Hopper-only kernels off"),
    },
    "serving.md": {
        "mlp_decoding": tables.mlp_decoding_table,
        "experts_decoding": tables.experts_decoding_table,
        "generation": partial(tables.contenders_table, "Whole models"),
        "fp8": partial(tables.ranges_table, "`gated_fp8` of SiLU", "torch.compile"),
        "block_formats": partial(
            tables.ranges_table, "`gated_quantized` of SiLU", "torchao, compiled"
        ),
    },
    "pinns.md": {
        "equations": tables.equations_table,
        "deepxde": tables.deepxde_table,
        "training": tables.training_tables,
        "equations_on_cpu": tables.equations_on_cpu_table,
    },
    "mlps.md": {
        "mlp_prefill": tables.mlp_prefill_table,
    },
    "accuracy.md": {"accuracy": tables.accuracy_tables, "cache": tables.cache_table},
    "benchmarks.md": {
        "large": tables.large_table,
        "activations": tables.activations_table,
        "gates": partial(tables.ranges_table, "More gates, forward plus backward", ""),
        "other_cases": tables.other_cases_table,
        "derivatives": tables.derivatives_table,
        "one_token": tables.one_token_table,
        "graphs": tables.graphs_table,
        "cpu": tables.cpu_table,
    },
}


def section(results: Results, part: str) -> str:
    (render,) = (parts[part] for parts in PAGES.values() if part in parts)
    return f"{render(results[part]['rows'])}\n"


def machines(results: Results, parts: list[str]) -> str:
    """One sentence for each machine, with all the versions. The commonest machine comes first."""
    settings = {part: results[part]["setting"].split(", ") for part in parts}
    sentences: list[str] = []
    for machine, _ in Counter(setting[0] for setting in settings.values()).most_common():
        own = [part for part in parts if settings[part][0] == machine]
        versions = ", ".join(dict.fromkeys(item for part in own for item in settings[part][1:]))
        subject = " and ".join(f"`{part}`" for part in own) + " ran" if sentences else "Measured"
        sentences.append(f"{subject} on {machine}, with {versions}.")
    return " ".join(sentences) + "\n"


def write(results: Results, directory: Path) -> None:
    """Replace the generated part of each page, keeping all other text, and the chart."""
    for name, parts in PAGES.items():
        page = directory / name
        prose = page.read_text("utf-8").partition(MARKER)[0] if page.exists() else ""
        shown = [part for part in parts if part in results]
        sections = [machines(results, shown), *(section(results, part) for part in shown)]
        page.write_text("\n".join([f"{prose}{MARKER}\n", *sections]), "utf-8")
    if results.keys() >= headline.PARTS:
        headline.chart(results).savefig(directory / "benchmarks.png", dpi=110)
