"""Time fused-activations beside eager, torch.compile and Liger; write the tables and the chart."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

import torch

from . import report

ROOT = Path(__file__).resolve().parent.parent


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "docs", help="default: docs/")
    parser.add_argument(
        "--redraw", action="store_true", help="reuse the output's benchmarks.json; needs no GPU"
    )
    options = parser.parse_args()
    raw = options.output / "benchmarks.json"

    if options.redraw:
        if not raw.is_file():
            parser.error(f"there is nothing to redraw: {raw} does not exist")
    else:
        if not torch.cuda.is_available():
            parser.error("the benchmark needs a GPU, and torch finds none")
        from .measure import measure

        options.output.mkdir(parents=True, exist_ok=True)
        raw.write_text(json.dumps(measure()) + "\n")
    results = json.loads(raw.read_text())
    report.write(results, options.output)
    print(report.tables(results))


if __name__ == "__main__":
    main()
