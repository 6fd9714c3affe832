"""Solve Poisson's equation with a physics-informed network, with and without fused-activations.

    Δu = -5π²·sin(πx)·sin(2πy) in the unit square,    u = 0 on its edge

The solution is u = sin(πx)·sin(2πy). Each method starts from the same weights and points.
"""

from __future__ import annotations

import argparse
import time
from math import pi
from pathlib import Path
from typing import Callable, NamedTuple

import torch
from kernels import get_kernel
from matplotlib.figure import Figure
from torch import Tensor, nn

Operator = Callable[[nn.Sequential, Tensor], Tensor]

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
POINTS, WIDTH = (32768, 128) if DEVICE.type == "cuda" else (1024, 32)
LAYERS, EDGE_POINTS, EDGE_WEIGHT, REPORTS, GRID = 3, 256, 1000, 10, 101


def solution(x: Tensor) -> Tensor:
    return torch.sin(pi * x[:, :1]) * torch.sin(2 * pi * x[:, 1:])


def nested_laplacian(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """The usual way: one backward pass for the gradient, and another for each coordinate."""
    x = x if x.requires_grad else x.detach().requires_grad_()
    (slopes,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
    seconds = [
        torch.autograd.grad(slopes[:, d].sum(), x, create_graph=True)[0][:, d]
        for d in range(x.shape[1])
    ]
    return torch.stack(seconds, -1).sum(-1, keepdim=True)


def network(activation: nn.Module) -> nn.Sequential:
    linears = [nn.Linear(2, WIDTH), *(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS - 1))]
    with torch.no_grad():  # Steep first features, centred in the square, learn a wave sooner.
        linears[0].weight.normal_(0, 4)
        linears[0].bias.copy_(-(linears[0].weight * torch.rand(WIDTH, 2)).sum(-1))
    hidden = [module for linear in linears for module in (linear, activation)]
    return nn.Sequential(*hidden, nn.Linear(WIDTH, 1)).to(DEVICE)


def loss_on_new_points(model: nn.Sequential, laplacian: Operator) -> Tensor:
    inside, edge = torch.rand(POINTS, 2, device=DEVICE), torch.rand(EDGE_POINTS, 2, device=DEVICE)
    edge[::2, 0].round_()
    edge[1::2, 1].round_()
    residual = laplacian(model, inside) + 5 * pi**2 * solution(inside)
    return residual.square().mean() + EDGE_WEIGHT * model(edge).square().mean()


class Run(NamedTuple):
    seconds: list[float]
    errors: list[float]  # Relative, in the 2-norm over the grid.
    error_map: Tensor


def train(activation: nn.Module, laplacian: Operator, steps: int, grid: Tensor) -> Run:
    torch.manual_seed(0)
    model, true = network(activation), solution(grid)
    optimizer = torch.optim.Adam(model.parameters(), 0.5 / WIDTH)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    loss_on_new_points(model, laplacian).backward()  # Compiles the kernels, outside the timing.
    seconds, errors, start = [], [], time.perf_counter()
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        loss = loss_on_new_points(model, laplacian)
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % max(steps // REPORTS, 1) == 0 or step == steps:
            difference = model(grid).detach() - true
            errors.append((difference.norm() / true.norm()).item())
            seconds.append(time.perf_counter() - start)
            print(
                f"  step {step:5}   loss {loss.item():9.4f}   error {errors[-1]:7.2%}", flush=True
            )
    return Run(seconds, errors, difference)


def plot(runs: dict[str, Run], path: Path) -> None:
    figure = Figure(figsize=(14, 3.4), layout="constrained")
    curves, *maps = figure.subplots(1, 1 + len(runs))
    top = max(run.error_map.abs().max().item() for run in runs.values())
    for axes, (name, run) in zip(maps, runs.items()):
        curves.semilogy(run.seconds, run.errors, marker=".", label=name)
        picture = run.error_map.view(GRID, GRID).T.cpu()
        image = axes.imshow(picture, "RdBu", vmin=-top, vmax=top, origin="lower", extent=(0, 1) * 2)
        axes.set(title=name, xlabel="x", ylabel="y")
    figure.colorbar(image, ax=maps, label="network − solution")
    curves.set(xlabel="seconds", ylabel="relative error")
    curves.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description="Solve Poisson's equation in three ways.")
    parser.add_argument("--steps", type=int, default=1500, help="default: %(default)s")
    parser.add_argument(
        "--plot", type=Path, default=Path("build/poisson.png"), help="default: %(default)s"
    )
    options = parser.parse_args()
    if options.steps < 1:
        parser.error(f"--steps must be 1 or more, got {options.steps}")

    fa = get_kernel("org/fused-activations", version=1, trust_remote_code=True)
    methods: dict[str, tuple[nn.Module, Operator]] = {
        "plain PyTorch": (nn.SiLU(), nested_laplacian),
        "fa.Activation": (fa.Activation("silu"), nested_laplacian),
        "fa.laplacian": (nn.SiLU(), lambda model, x: fa.laplacian(model, x)[2]),
    }
    line = torch.linspace(0, 1, GRID, device=DEVICE)
    grid = torch.cartesian_prod(line, line)
    print(f"{LAYERS} layers of {WIDTH}, {POINTS} points a step, {fa.backend(grid)} on {DEVICE}")
    runs = {}
    for name, method in methods.items():
        print(name)
        runs[name] = train(*method, options.steps, grid)

    plot(runs, options.plot)
    print(f"\nThe plot is in {options.plot}.\n\n{'':16}{'error':>8}{'seconds':>10}")
    for name, run in runs.items():
        print(f"{name:16}{run.errors[-1]:8.2%}{run.seconds[-1]:10.1f}")


if __name__ == "__main__":
    main()
