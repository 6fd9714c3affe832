"""Times a physics-informed network's training step, and the derivative kernels beneath it."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from examples.solve_poisson import nested_laplacian
from tests.oracles import PLAIN, Function, fa

from .timing import Call, always, gpu_time, interleaved, peak_bytes, wall_time

Row = dict[str, Any]
Operator = Callable[[nn.Sequential, Tensor], Tensor]

LAYERS, COORDINATES = 6, 3
MODULES = {"silu": nn.SiLU, "tanh": nn.Tanh}


class Case(NamedTuple):
    activation: str = "silu"
    dtype: torch.dtype = torch.float32
    points: int = 65536
    width: int = 256
    biharmonic: bool = False


CASES = {
    "SiLU": Case(),
    "tanh": Case("tanh"),
    "SiLU, float64": Case(dtype=torch.float64),
    "SiLU, fourth order, 8,192 points": Case(points=8192, biharmonic=True),
    "SiLU, 4,096 points, width 128": Case(points=4096, width=128),
    "tanh, 4,096 points, width 128": Case("tanh", points=4096, width=128),
}


def network(case: Case, activation: nn.Module) -> nn.Sequential:
    torch.manual_seed(0)
    layers: list[nn.Module] = []
    for features in COORDINATES, *[case.width] * (LAYERS - 1):
        layers += [nn.Linear(features, case.width), activation]
    return nn.Sequential(*layers, nn.Linear(case.width, 1)).to("cuda", case.dtype)


def through_func(model: nn.Sequential, x: Tensor) -> Tensor:
    hessians = torch.vmap(torch.func.hessian(model))(x)
    return hessians.diagonal(dim1=-2, dim2=-1).sum(-1)


def plain_recurrence(model: nn.Sequential, x: Tensor) -> Tensor:
    """What `laplacian` does, as a PyTorch user would write it."""
    slopes = torch.eye(COORDINATES, dtype=x.dtype, device=x.device)[:, None].expand(-1, len(x), -1)
    jet = torch.cat([x[None], slopes, torch.zeros_like(x)[None]])
    *hidden, last = (module for module in model if isinstance(module, nn.Linear))
    for linear in hidden:
        jet = jet @ linear.weight.T
        z, slopes = jet[0] + linear.bias, jet[1:-1]
        if isinstance(model[1], nn.Tanh):
            value = z.tanh()
            first = 1 - value * value
            second = -2 * value * first
        else:
            s = z.sigmoid()
            value, first = z * s, s + z * s * (1 - s)
            second = s * (1 - s) * (2 + z * (1 - 2 * s))
        total = first * jet[-1] + second * slopes.square().sum(0)
        jet = torch.cat([value[None], first * slopes, total[None]])
    return jet[-1] @ last.weight.T


def training_step(case: Case, activation: nn.Module, operator: Operator) -> Callable[[], Tensor]:
    model = network(case, activation)
    optimizer = torch.optim.Adam(model.parameters(), 1e-5)
    x = 2 * torch.rand(case.points, COORDINATES, dtype=case.dtype, device="cuda") - 1
    source = x.sin().prod(-1, keepdim=True)

    def step() -> Tensor:
        optimizer.zero_grad()
        left = partial(operator, model)
        residual = (nested_laplacian(left, x) if case.biharmonic else left(x)) - source
        residual.square().mean().backward()
        optimizer.step()
        return (residual + source).detach()

    return step


def steps(case: Case) -> dict[str, Callable[[], Tensor]]:
    theirs, ours = MODULES[case.activation](), fa.Activation(case.activation)
    contenders: dict[str, tuple[nn.Module, Operator]] = {
        "nested": (theirs, nested_laplacian),
        "nested, ours": (ours, nested_laplacian),
        "laplacian": (theirs, lambda model, x: fa.laplacian(model, x)[2]),
    }
    if not case.biharmonic:  # torch.compile has no second backward.
        torch.compiler.reset()
        contenders["compiled"] = theirs, torch.compile(plain_recurrence, dynamic=False)
        contenders |= {"func": (theirs, through_func), "func, ours": (ours, through_func)}
    return {name: training_step(case, *pair) for name, pair in contenders.items()}


def training() -> Iterator[Row]:
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")  # TF32
    for name, case in CASES.items():
        calls = steps(case)
        expected, *others = (call() for call in calls.values())
        if any((other - expected).norm() > 0.02 * expected.norm() for other in others):
            raise RuntimeError(f"the contenders compute different things in the case {name}")
        rounds = 7 if case.width > 128 else 21
        times = interleaved({k: wall_time(call, calls=2) for k, call in calls.items()}, rounds)
        yield {"case": name, **{k: [times[k], peak_bytes(call)] for k, call in calls.items()}}
        torch.cuda.empty_cache()
    torch.set_float32_matmul_precision(precision)


def with_tangent(function: Function, operands: list[Tensor]) -> Tensor:
    with forward_ad.dual_level():
        return function(*map(forward_ad.make_dual, operands[:2], operands[2:]))


def derivatives() -> Iterator[Row]:
    def shares(label: str, x: Tensor | list[Tensor], moved: int, calls: dict[str, Call]) -> Row:
        calls["ceiling"] = partial(torch.add, x[0], x[1])
        times = interleaved({k: gpu_time(always(call)) for k, call in calls.items()}, rounds=5)
        return {"call": label, **times, "ceiling": times["ceiling"] * moved / 3}

    for dtype in torch.float32, torch.float64:
        x = torch.randn(2, 2**26, dtype=dtype, device="cuda")
        leaf = x[0].detach().requires_grad_()
        for name in "silu", "tanh", "gelu", "gelu_tanh":
            for order in 2, 5:
                out = fa.derivative(leaf, name, order - 1)
                ours: Call = partial(torch.autograd.grad, out, leaf, x[1], retain_graph=True)
                yield shares(f"{name}, order {order}, {str(dtype)[6:]}", x, 3, {"ours": ours})

    # Not views of one tensor, whose tangents torch would copy into one.
    operands = [torch.randn(8192, 14336, dtype=torch.bfloat16, device="cuda") for _ in range(4)]
    functions = {"ours": fa.silu_mul, "eager": lambda a, b: PLAIN["silu"](a) * b}
    calls: dict[str, Call] = {k: partial(with_tangent, f, operands) for k, f in functions.items()}
    yield shares("`silu_mul` and its tangent, bfloat16", operands, 8, calls)
