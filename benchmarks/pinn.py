"""Times a physics-informed network's training step, and the derivative kernels beneath it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from examples.solve_wave import captured
from tests import pinns
from tests.oracles import PLAIN, Function, fa

from .recurrence import by_hand
from .timing import Call, always, gpu_time, interleaved, peak_bytes, wall_time

Row = dict[str, Any]
Model = Callable[[Tensor], Tensor]
Operator = Callable[[Any, Tensor], Tensor]

LAYERS, COORDINATES = 6, 3


class Case(NamedTuple):
    network: type[nn.Module] = pinns.Plain
    activation: str | None = "tanh"  # None if the network has its own.
    dtype: torch.dtype = torch.float32
    points: int = 65536
    width: int = 256
    operator: str = "laplacian"
    from_graph: bool = False


CASES = {
    "tanh": Case(),
    "modified MLP": Case(pinns.Modified, None),
    "SIREN": Case(pinns.Siren, None),
    "PirateNet": Case(pinns.PirateNet, None),
    "SiLU": Case(activation="silu"),
    "tanh, `hessian`": Case(operator="hessian"),
    "tanh, float64": Case(dtype=torch.float64),
    "tanh, 4,096 points, width 128": Case(points=4096, width=128),
    "the same from a CUDA graph": Case(points=4096, width=128, from_graph=True),
}


def nested(model: Model, x: Tensor, whole: bool = False) -> Tensor:
    """The usual way: one backward pass for the gradient, and another for each coordinate."""
    x = x if x.requires_grad else x.detach().requires_grad_()
    (slopes,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    rows = [torch.autograd.grad(slope.sum(), x, create_graph=True)[0] for slope in slopes.unbind(1)]
    if whole:
        return torch.stack(rows, 1).flatten(1)
    return torch.stack([row[:, d] for d, row in enumerate(rows)], 1).sum(1, keepdim=True)


def carried(model: Model, x: Tensor, whole: bool = False) -> Tensor:
    return fa.hessian(model, x)[2].flatten(1) if whole else fa.laplacian(model, x)[2]


def training_step(case: Case, operator: Operator, ours: bool = False) -> Callable[[], Tensor]:
    """With `ours`, the network has our activation in place of torch's."""
    torch.manual_seed(0)
    model: Any = case.network(COORDINATES, case.width, LAYERS, 1).to("cuda", case.dtype)
    if case.activation:
        model.activation = fa.Activation(case.activation) if ours else PLAIN[case.activation]
    optimizer = torch.optim.Adam(model.parameters(), 1e-5, fused=True, capturable=True)
    x = 2 * torch.rand(case.points, COORDINATES, dtype=case.dtype, device="cuda") - 1
    source = x.sin().prod(-1, keepdim=True)

    def step() -> Tensor:
        optimizer.zero_grad()
        left = operator(model, x)
        (left - source).square().mean().backward()
        optimizer.step()
        return left.detach()

    return step


def steps(case: Case) -> dict[str, Callable[[], Tensor]]:
    theirs, ours = (partial(f, whole=case.operator == "hessian") for f in (nested, carried))
    calls = {"nested": training_step(case, theirs), "laplacian": training_step(case, ours)}
    if case.activation:
        calls["nested, ours"] = training_step(case, theirs, ours=True)
    torch.compiler.reset()
    compiled = partial(torch.compile, fullgraph=True, dynamic=False)
    calls["laplacian, compiled"] = training_step(case, compiled(ours))
    if case.operator == "laplacian" and case.network in (pinns.Plain, pinns.Modified):
        by_hand_with = partial(by_hand, activation=case.activation or "tanh")
        calls["by hand"] = training_step(case, compiled(by_hand_with))
    return calls


def check_agreement(name: str, results: list[Tensor]) -> None:
    expected, *others = results
    if any((other - expected).norm() > 0.02 * expected.norm() for other in others):
        raise RuntimeError(f"the contenders compute different things in the case {name}")


def training_row(name: str, case: Case) -> Row:
    calls = steps(case)
    check_agreement(name, [call() for call in calls.values()])
    peaks = {k: peak_bytes(call) for k, call in calls.items()}
    if case.from_graph:
        calls = {k: captured(call) for k, call in calls.items()}
    rounds, count = (7, 3) if case.width > 128 else (21, 10)
    times = interleaved({k: wall_time(call, count) for k, call in calls.items()}, rounds)
    return {"case": name, **{k: [times[k], peaks[k]] for k in calls}}


@contextmanager
def tf32() -> Iterator[None]:
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision(precision)


def training() -> Iterator[Row]:
    with tf32():
        for name, case in CASES.items():
            yield training_row(name, case)
            torch.cuda.empty_cache()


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
