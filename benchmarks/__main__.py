"""Measure speed and accuracy beside eager, torch.compile and Liger; write the docs' figures."""

from __future__ import annotations

import argparse
import importlib
import json
import platform
import warnings
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from . import headline, report
from .timing import free_memory

ROOT = Path(__file__).resolve().parent.parent
# The module that has a function of each part's name.
MEASURED_BY = {
    part: module
    for module, parts in {
        "speed": ["one_token", "large", "activations", "gates", "other_cases", "cpu"],
        "errors": ["accuracy", "cache"],
        "pinn": ["training", "derivatives"],
        "equations": ["equations", "equations_on_cpu", "deepxde"],
        "mlps": ["mlp_training", "mlp_decoding", "mlp_prefill"],
        "serving": ["fp8", "block_formats", "graphs"],
        "models": ["layer", "generation", "capacity"],
        "finetuning": ["lora", "finetuned_layers"],
        "experts": [
            "experts",
            "expert_jobs",
            "checkpointed_experts",
            "experts_in_4_bits",
            "experts_decoding",
        ],
        "floor": ["floor", "floor_with_new_lengths", "floor_without_hopper"],
        "checkpointed": ["checkpointed", "checkpointed_without_hopper"],
        "whole_models": ["whole_models"],  # Last, because it needs the most memory.
    }.items()
    for part in parts
}
PARTS = list(MEASURED_BY)
ON_CPU = ("cpu", "equations_on_cpu")


def setting(part: str) -> str:
    if part in ON_CPU:
        return f"{torch.get_num_threads()} {platform.machine()} threads, torch {torch.__version__}"
    has_lora = MEASURED_BY[part] in (
        "finetuning",
        "experts",
        "floor",
        "checkpointed",
        "whole_models",
    )
    has_models = has_lora or MEASURED_BY[part] in ("models", "mlps")
    without_liger = {"equations": ["jax"], "deepxde": ["deepxde"], "training": []}
    peers = without_liger.get(part, ["liger-kernel"])
    peers += ["transformers"] * has_models + ["peft"] * has_lora
    peers += ["bitsandbytes"] * (MEASURED_BY[part] in ("floor", "checkpointed") or "4_bits" in part)
    peers += ["sonic-moe", "quack-kernels"] * (part == "experts")
    peers += ["unsloth"] * (MEASURED_BY[part] == "checkpointed")
    peers += ["torchao"] * (part == "block_formats")
    versions = [f"torch {torch.__version__}", f"Triton {version('triton')}"]
    versions += [f"{peer} {version(peer)}" for peer in peers]
    return ", ".join([torch.cuda.get_device_name(), *versions])


def measure(part: str) -> dict[str, Any]:
    from tests.oracles import fa

    print(f"Measuring {part}", flush=True)
    free_memory()
    torch.manual_seed(0)
    rows = getattr(importlib.import_module(f".{MEASURED_BY[part]}", __package__), part)
    # A fallback must fail rather than be measured. No backend is forced: a checkpoint recomputes in
    # another thread, where it would not be, and each call would then look its route up again.
    warnings.filterwarnings("error", "fused-activations")
    device, backend = ("cpu", "torch") if part in ON_CPU else ("cuda", "triton")
    if fa.backend(torch.empty(1, device=device)) != backend:
        raise RuntimeError(f"{part} must run on the {backend} backend, but another is forced")
    return {"setting": setting(part), "rows": list(rows())}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "docs", help="default: docs/")
    what = parser.add_mutually_exclusive_group()
    what.add_argument(
        "--only", nargs="+", choices=PARTS, default=PARTS, help="keep the other stored parts"
    )
    what.add_argument("--redraw", action="store_true", help="measure nothing; needs no GPU")
    options = parser.parse_args()
    parts = [] if options.redraw else options.only
    raw = options.output / "benchmarks.json"
    if options.redraw and not raw.is_file():
        parser.error(f"there is nothing to redraw: {raw} does not exist")
    if set(parts) - set(ON_CPU) and not torch.cuda.is_available():
        parser.error(f"every part but {' and '.join(ON_CPU)} needs a GPU, and torch finds none")

    options.output.mkdir(parents=True, exist_ok=True)
    results = json.loads(raw.read_text()) if raw.is_file() else {}
    for part in parts:
        results[part] = measure(part)
        raw.write_text(json.dumps(results) + "\n")
        print(report.section(results, part), flush=True)
    report.write(results, options.output)
    if options.output.resolve() == ROOT / "docs":
        for page in "README.md", "CARD.md":
            headline.write_tables(results, ROOT / page)


if __name__ == "__main__":
    main()
