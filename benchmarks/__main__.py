"""Measure speed and accuracy beside eager, torch.compile and Liger; write the docs' figures."""

from __future__ import annotations

import argparse
import importlib
import json
import platform
import time
import warnings
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch

from . import MEASURES_SONIC_MOE, headline, report
from .timing import free_memory

ROOT = Path(__file__).resolve().parent.parent
# The module that has a function of each part's name.
MEASURED_BY = {
    part: module
    for module, parts in {
        "speed": ["one_token", "large", "activations", "gates", "other_cases", "cpu"],
        "errors": ["accuracy", "cache"],
        "pinn": ["training", "derivatives"],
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
        "ungated": ["ungated"],
        "whole_models": ["whole_models"],
        # These come last: JAX keeps some of the GPU's memory, and DeepXDE changes torch's defaults.
        "equations": ["equations_on_cpu", "equations", "deepxde"],
    }.items()
    for part in parts
}
PARTS = list(MEASURED_BY)
ON_CPU = ("cpu", "equations_on_cpu")

# The packages whose versions are stored with a part's figures, by its module, and then by its name.
LORA = ["liger-kernel", "transformers", "peft", "bitsandbytes"]
PEERS = {
    **dict.fromkeys(["speed", "errors"], ["liger-kernel"]),
    **dict.fromkeys(["mlps", "models"], ["liger-kernel", "transformers"]),
    **dict.fromkeys(["finetuning", "experts", "floor", "whole_models"], LORA),
    "serving": ["liger-kernel", "torchao"],
    "checkpointed": [*LORA, "unsloth"],
    "ungated": ["peft", "diffusers"],
}
FURTHER_PEERS = {
    "experts": ["sonic-moe", "quack-kernels"] if MEASURES_SONIC_MOE else [],
    "equations": ["jax"],
    "deepxde": ["deepxde"],
}


def setting(part: str) -> str:
    """The machine, and then the versions. It raises if a peer is not installed."""
    if part in ON_CPU:
        machine = f"a CPU ({platform.machine()}; threads: {torch.get_num_threads()})"
        return f"{machine}, torch {torch.__version__}"
    peers = PEERS.get(MEASURED_BY[part], []) + FURTHER_PEERS.get(part, [])
    versions = [f"torch {torch.__version__}", f"Triton {version('triton')}"]
    versions += [f"{peer} {version(peer)}" for peer in peers]
    return ", ".join([torch.cuda.get_device_name(), *versions])


def measure(part: str) -> list[Any]:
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
    return list(rows())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "docs", help="default: docs/")
    what = parser.add_mutually_exclusive_group()
    what.add_argument(
        "--only", nargs="+", choices=PARTS, default=PARTS, help="keep the other stored parts"
    )
    what.add_argument("--redraw", action="store_true", help="measure nothing; needs no GPU")
    options = parser.parse_args()
    parts = [] if options.redraw else sorted(options.only, key=PARTS.index)
    raw = options.output / "benchmarks.json"
    if options.redraw and not raw.is_file():
        parser.error(f"there is nothing to redraw: {raw} does not exist")
    if set(parts) - set(ON_CPU) and not torch.cuda.is_available():
        parser.error(f"every part but {' and '.join(ON_CPU)} needs a GPU, and torch finds none")
    try:
        settings = {part: setting(part) for part in parts}
    except PackageNotFoundError as missing:
        parser.error(f"{missing.name} is not installed. docs/benchmarks.md lists what is needed")

    options.output.mkdir(parents=True, exist_ok=True)
    results = json.loads(raw.read_text()) if raw.is_file() else {}
    for part in parts:
        start = time.perf_counter()
        results[part] = {"setting": settings[part], "rows": measure(part)}
        raw.write_text(json.dumps(results) + "\n")
        print(f"{report.section(results, part)}\nThat took {time.perf_counter() - start:.0f} s.")
    report.write(results, options.output)
    if options.output.resolve() == ROOT / "docs":
        for page in "README.md", "CARD.md":
            headline.write_tables(results, ROOT / page)


if __name__ == "__main__":
    main()
