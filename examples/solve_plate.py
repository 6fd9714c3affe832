"""Solve a fourth-order equation, that of a clamped plate, with a physics-informed network.

    w_xxxx + 2·w_xxyy + w_yyyy = q on the unit square,    w and its slope are 0 on the edges

The load q is the one that bends the plate to w = sin²(πx)·sin²(πy), so the error is known.
"""

from __future__ import annotations

import argparse
import time
from math import pi
from pathlib import Path

import torch
from kernels import get_kernel
from matplotlib.figure import Figure
from torch import Tensor, nn

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
POINTS, WIDTH = (4096, 128) if DEVICE.type == "cuda" else (256, 32)
RATE, REPORTS, GRID = 0.4 / WIDTH, 10, 101
BIHARMONIC = {(0, 0, 0, 0): 1, (0, 0, 1, 1): 2, (1, 1, 1, 1): 1}


def solution(points: Tensor) -> Tensor:
    return torch.sin(pi * points).square().prod(1, keepdim=True)


def load(points: Tensor) -> Tensor:
    a, b = torch.cos(2 * pi * points).split(1, 1)
    return 4 * pi**4 * (4 * a * b - a - b)


class Plate(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden = nn.ModuleList(nn.Linear(size, WIDTH) for size in (2, WIDTH, WIDTH))
        self.last = nn.Linear(WIDTH, 1)

    def forward(self, points: Tensor) -> Tensor:
        h = 4 * points - 2
        for linear in self.hidden:
            h = torch.tanh(linear(h))
        x, y = (4 * points * (1 - points)).split(1, 1)
        return (x * y) ** 2 * self.last(h)  # This factor clamps the edges.


def plot(errors: dict[int, float], deflection: Tensor, difference: Tensor, path: Path) -> None:
    figure = Figure(figsize=(12, 3.4), layout="constrained")
    curve, *maps = figure.subplots(1, 3)
    curve.semilogy(list(errors), list(errors.values()), marker=".")
    curve.set(xlabel="step", ylabel="relative error")
    for axes, title, values in zip(
        maps, ["network", "network − solution"], [deflection, difference]
    ):
        picture, top = values.view(GRID, GRID).T.cpu(), values.abs().max().item()
        image = axes.imshow(picture, "RdBu", vmin=-top, vmax=top, origin="lower", extent=(0, 1) * 2)
        axes.set(title=title, xlabel="x", ylabel="y")
        figure.colorbar(image)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description="Solve the equation of a clamped plate.")
    parser.add_argument("--steps", type=int, default=1500, help="default: %(default)s")
    parser.add_argument(
        "--plot", type=Path, default=Path("build/plate.png"), help="default: %(default)s"
    )
    options = parser.parse_args()
    if options.steps < 1:
        parser.error(f"--steps must be 1 or more, got {options.steps}")

    fa = get_kernel("org/fused-activations", version=1, trust_remote_code=True)
    torch.manual_seed(0)
    model, line = Plate().to(DEVICE), torch.linspace(0, 1, GRID, device=DEVICE)
    grid = torch.cartesian_prod(line, line)
    optimizer = torch.optim.Adam(model.parameters(), RATE, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, options.steps)
    print(f"3 layers of {WIDTH}, {POINTS} points a step, {fa.backend(grid)} on {DEVICE}")

    errors, true, start = {}, solution(grid), time.perf_counter()
    for step in range(1, options.steps + 1):
        points = torch.rand(POINTS, 2, device=DEVICE)
        (bending,) = fa.partials(model, points, [BIHARMONIC])
        loss = (bending - load(points)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % max(options.steps // REPORTS, 1) == 0 or step == options.steps:
            deflection = model(grid).detach()
            errors[step] = ((deflection - true).norm() / true.norm()).item()
            print(
                f"  step {step:5}   loss {loss.item():11.3f}   error {errors[step]:7.3%}",
                flush=True,
            )

    seconds = time.perf_counter() - start
    plot(errors, deflection, deflection - true, options.plot)
    print(f"That took {seconds:.1f} s. The plot is in {options.plot}.")


if __name__ == "__main__":
    main()
