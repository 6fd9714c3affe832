"""Times a training step on equations of up to the fourth order, with `partials` and in DeepXDE."""

from __future__ import annotations

import os
from collections.abc import Iterator
from functools import cache, partial
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor

from examples.solve_plate import BIHARMONIC
from tests import pinns
from tests.oracles import fa

from .pinn import LAYERS, Model, Operator, Row, check_agreement, nested, tf32
from .timing import Call, free_memory, interleaved, peak_bytes, wall_time

POINTS, WIDTH = 32768, 256


class Equation(NamedTuple):
    coordinates: int
    requests: list[Any]
    residual: Callable[..., Any]


def transport(u: Any, u_t: Any, u_x: Any, *higher: Any) -> Any:
    return u_t + u * u_x + sum(higher)


def evolving(*orders: int) -> Equation:
    """u_t + u·u_x and these derivatives by x, for points (t, x)."""
    return Equation(2, [(), (0,), (1,), *[(1,) * order for order in orders]], transport)


CUBE = {(i, i, j, j): 1 + (i < j) for i in range(3) for j in range(i, 3)}
EQUATIONS = {
    "Burgers": evolving(2),
    "Korteweg-de Vries": evolving(3),
    "Kuramoto-Sivashinsky": evolving(2, 4),
    "biharmonic, 2-D": Equation(2, [BIHARMONIC], lambda bending: bending),
    "biharmonic, 3-D": Equation(3, [CUBE], lambda bending: bending),
}


def by_autograd(equation: Equation, model: Model, x: Tensor) -> Tensor:
    """With as few backward passes as it can: the biharmonic is the Laplacian of the Laplacian."""
    x = x.detach().requires_grad_()
    if equation.residual is not transport:
        return nested(partial(nested, model), x)

    @cache
    def gradient(index: tuple[int, ...]) -> Tensor:
        return torch.autograd.grad(derivative(index).sum(), x, create_graph=True)[0]

    def derivative(index: tuple[int, ...]) -> Tensor:
        return gradient(index[:-1])[:, index[-1], None] if index else u

    u = model(x)
    residual = transport(*map(derivative, equation.requests))
    gradient.cache_clear()
    return residual


def by_partials(equation: Equation, model: Model, x: Tensor) -> Tensor:
    return equation.residual(*fa.partials(model, x, equation.requests))


def problem(equation: Equation, points: int, width: int, depth: int, device: str) -> Any:
    torch.manual_seed(0)
    model = pinns.Plain(equation.coordinates, width, depth, 1).to(device)
    return model, 2 * torch.rand(points, equation.coordinates, device=device) - 1


def training_step(operator: Operator, model: Any, x: Tensor) -> Callable[[], Tensor]:
    optimizer = torch.optim.Adam(model.parameters(), 1e-5, fused=True)

    def step() -> Tensor:
        optimizer.zero_grad()
        residual = operator(model, x)
        (residual - 1).square().mean().backward()
        optimizer.step()
        return residual.detach()

    return step


def steps(equation: Equation, *size: Any) -> dict[str, Callable[[], Tensor]]:
    ways = {"nested": by_autograd, "partials": by_partials}
    return {
        name: training_step(partial(way, equation), *problem(equation, *size))
        for name, way in ways.items()
    }


def equations() -> Iterator[Row]:
    os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "cuda_async"  # JAX would take most of the GPU.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    from .jax_jet import jax_step

    size = POINTS, WIDTH, LAYERS, "cuda"
    with tf32():
        for name, equation in EQUATIONS.items():
            calls = steps(equation, *size)
            first = [call() for call in calls.values()]
            peaks = {k: peak_bytes(call) for k, call in calls.items()}
            timed: dict[str, Call] = dict(calls)
            if equation.coordinates == 2:
                timed["JAX"], residual = jax_step(equation.requests, *problem(equation, *size))
                first.append(residual)
            check_agreement(name, first)
            times = interleaved({k: wall_time(call, 3) for k, call in timed.items()}, 7)
            yield {"case": name, **{k: [times[k], peaks.get(k)] for k in times}}
            free_memory()


def equations_on_cpu() -> Iterator[Row]:
    for name, equation in list(EQUATIONS.items())[:4]:
        row: Row = {"case": name}
        for points, width, depth in (256, 32, 3), (2560, 20, 3), (2048, 64, 4), (4096, 128, 5):
            calls = steps(equation, points, width, depth, "cpu")
            check_agreement(name, [call() for call in calls.values()])
            count = max(2**17 // (points * width), 1)
            times = interleaved({k: wall_time(call, count) for k, call in calls.items()}, 21)
            size = f"{points:,} points, {depth} layers of {width}"
            row[size] = times["nested"] / times["partials"]
        yield row


def deepxde() -> Iterator[Row]:
    """A step is `Model.train_step`, with its boundary conditions and its copy of the points."""
    os.environ["DDE_BACKEND"] = "pytorch"
    from tests import equations as problems

    cases = {
        "Burgers": problems.burgers,
        "Kovasznay flow": problems.kovasznay,
        "Euler beam": problems.euler_beam,
        "Kuramoto-Sivashinsky": problems.kuramoto_sivashinsky,
    }

    def step(case: Any, accelerates: bool, *size: int) -> Call:
        model, _ = problems.model_of(case, *size)
        if accelerates:
            fa.compat.deepxde.accelerate(model)
        model.compile("adam", lr=1e-5, verbose=0)
        call = partial(model.train_step, model.data.train_x, None, None)
        call(), call()
        return call

    with tf32():
        for size in (POINTS, WIDTH, LAYERS), (2560, 32, 3):
            for name, case in cases.items():
                calls = {"nested": step(case, False, *size), "accelerate": step(case, True, *size)}
                peaks = {k: peak_bytes(call) for k, call in calls.items()}
                times = interleaved({k: wall_time(call, 5) for k, call in calls.items()}, 9)
                name += f", {size[0]:,} points, {size[2]} layers of {size[1]}"
                yield {"case": name, **{k: [times[k], peaks[k]] for k in calls}}
