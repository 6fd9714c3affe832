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

from . import report

ROOT = Path(__file__).resolve().parent.parent
MEASURED_BY = {
    "benchmarks.md": "speed",
    "accuracy.md": "errors",
    "derivatives.md": "pinn",
    "finetuning.md": "finetuning",
    "mlps.md": "mlps",
    "models.md": "models",
    "production.md": "serving",
}
PARTS = [part for parts in report.PAGES.values() for part in parts]


def setting(part: str) -> str:
    if part == "cpu":
        return f"{torch.get_num_threads()} {platform.machine()} threads, torch {torch.__version__}"
    has_models = any(
        part in report.PAGES[page] for page in ("models.md", "mlps.md", "finetuning.md")
    )
    peers = ["liger-kernel"] + ["transformers"] * has_models
    peers += ["peft"] * (part in report.PAGES["finetuning.md"])
    peers += ["torchao"] * (part == "block_formats")
    versions = [f"torch {torch.__version__}", f"Triton {version('triton')}"]
    versions += [f"{peer} {version(peer)}" for peer in peers]
    return ", ".join([torch.cuda.get_device_name(), *versions])


def measure(part: str) -> dict[str, Any]:
    from tests.oracles import fa

    print(f"Measuring {part}", flush=True)
    torch.manual_seed(0)
    (page,) = (page for page, parts in report.PAGES.items() if part in parts)
    rows = getattr(importlib.import_module(f".{MEASURED_BY[page]}", __package__), part)
    # A fallback must fail rather than be measured.
    warnings.filterwarnings("error", "fused-activations")
    with fa.use_backend("torch" if part == "cpu" else "triton"):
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
    if set(parts) - {"cpu"} and not torch.cuda.is_available():
        parser.error("every part but cpu needs a GPU, and torch finds none")

    options.output.mkdir(parents=True, exist_ok=True)
    results = json.loads(raw.read_text()) if raw.is_file() else {}
    for part in parts:
        results[part] = measure(part)
        raw.write_text(json.dumps(results) + "\n")
        print(report.section(results, part), flush=True)
    report.write(results, options.output)


if __name__ == "__main__":
    main()
