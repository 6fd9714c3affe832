"""Solve the wave equation with a physics-informed network, with and without fused-activations.

    u_tt = c²·u_xx for t and x from 0 to 1,    u = 0 at both ends,    u_t = 0 at t = 0

The string starts in a sum of two of its modes, so the solution is known. The network has Fourier
features, and meets the initial and boundary conditions exactly. Each method starts from the same
weights. On a GPU, the last one replays its whole training step from a CUDA graph.
"""

from __future__ import annotations

import argparse
import time
from functools import partial
from math import pi
from pathlib import Path
from typing import Callable, NamedTuple

import torch
from kernels import get_kernel
from matplotlib.figure import Figure
from torch import Tensor, nn

Operator = Callable[[nn.Module, Tensor], Tensor]

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
POINTS, WIDTH = (4096, 128) if ON_GPU else (512, 48)
SPEED, LAYERS, REPORTS, GRID = 1.5, 3, 10, 101
RATE = 0.8 / WIDTH
WEIGHTS = [1.0, -(SPEED**2)]  # Those of u_tt and of u_xx.


def modes(x: Tensor) -> tuple[Tensor, Tensor]:
    return torch.sin(pi * x), 0.5 * torch.sin(2 * pi * x)


def solution(t: Tensor, x: Tensor) -> Tensor:
    slow, fast = modes(x)
    return slow * torch.cos(SPEED * pi * t) + fast * torch.cos(2 * SPEED * pi * t)


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.frequencies = nn.Buffer(torch.randn(2, WIDTH // 2) * torch.tensor([[5.0], [2.0]]))
        self.hidden = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))
        self.last = nn.Linear(WIDTH, 1)

    def forward(self, points: Tensor) -> Tensor:
        t, x = points[:, :1], points[:, 1:]
        phases = points @ self.frequencies
        h = torch.cat([phases.sin(), phases.cos()], -1)
        for linear in self.hidden:
            h = torch.tanh(linear(h))
        slow, fast = modes(x)
        # The last term vanishes at both ends, and at t = 0 together with its slope.
        return slow + fast + torch.tanh(5 * t) ** 2 * slow * self.last(h)


def nested_operator(model: nn.Module, points: Tensor) -> Tensor:
    """The usual way: one backward pass for the gradient, and another for each coordinate."""
    points = points.detach().requires_grad_()
    (slopes,) = torch.autograd.grad(model(points).sum(), points, create_graph=True)
    u_tt, u_xx = (
        torch.autograd.grad(slopes[:, d].sum(), points, create_graph=True)[0][:, d] for d in (0, 1)
    )
    return WEIGHTS[0] * u_tt + WEIGHTS[1] * u_xx


def training_step(model: nn.Module, operator: Operator, optimizer: torch.optim.Adam) -> Tensor:
    optimizer.zero_grad()
    loss = operator(model, torch.rand(POINTS, 2, device=DEVICE)).square().mean()
    loss.backward()
    optimizer.step()
    return loss.detach()


def captured(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """A step that has already run once, as one launch. It still draws new points each time."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss = step()

    def replay() -> Tensor:
        graph.replay()
        return loss

    return replay


class Run(NamedTuple):
    seconds: list[float]
    errors: list[float]  # Relative, in the 2-norm over the grid.
    error_map: Tensor


def train(operator: Operator, use_graph: bool, steps: int, grid: Tensor) -> Run:
    torch.manual_seed(0)
    model, true = Network().to(DEVICE), solution(grid[:, :1], grid[:, 1:])
    rate = torch.tensor(RATE, device=DEVICE)  # As a tensor, it can change under a graph.
    optimizer = torch.optim.Adam(model.parameters(), rate, fused=True, capturable=ON_GPU)
    step: Callable[[], Tensor] = partial(training_step, model, operator, optimizer)
    step()  # Compiles the kernels, outside the timing.
    step = captured(step) if use_graph else step
    seconds, errors, start = [], [], time.perf_counter()
    for count in range(1, steps + 1):
        loss = step()
        rate.fill_(RATE * (1 - count / steps))
        if count % max(steps // REPORTS, 1) == 0 or count == steps:
            difference = model(grid).detach() - true
            errors.append((difference.norm() / true.norm()).item())
            seconds.append(time.perf_counter() - start)
            print(
                f"  step {count:5}   loss {loss.item():9.4f}   error {errors[-1]:7.2%}", flush=True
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
        axes.set(title=name, xlabel="t", ylabel="x")
    figure.colorbar(image, ax=maps, label="network − solution")
    curves.set(xlabel="seconds", ylabel="relative error")
    curves.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description="Solve the wave equation in several ways.")
    parser.add_argument("--steps", type=int, default=1500, help="default: %(default)s")
    parser.add_argument(
        "--plot", type=Path, default=Path("build/wave.png"), help="default: %(default)s"
    )
    options = parser.parse_args()
    if options.steps < 1:
        parser.error(f"--steps must be 1 or more, got {options.steps}")

    fa = get_kernel("org/fused-activations", version=1, trust_remote_code=True)

    def carried_operator(model: nn.Module, points: Tensor) -> Tensor:
        return fa.laplacian(model, points, weights=WEIGHTS)[2]

    methods = {
        "nested autograd": (nested_operator, False),
        "fa.laplacian": (carried_operator, False),
    }
    if ON_GPU:
        methods["in a CUDA graph"] = carried_operator, True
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
