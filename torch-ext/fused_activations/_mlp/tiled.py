"""An MLP with keep="input", which works through its tokens a tile at a time in both directions."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import Function

from .._core.portable import portable
from .._core.tensors import Run, Tensors, as_dtype, autocast_dtype
from .._host.autograd import direct_apply
from .._host.torch_state import may_be_watched
from .._pointwise.autograd import Gradients, spread
from .._pointwise.forms import Flags
from .._runtime.modes import EAGER
from .._runtime.operation import Operation, Plan
from .backprojection import BACKPROJECT, BackprojectSettings
from .deferral import apply_deferring
from .linear import as_rows, bias_gradient, can_have_float32_product, input_gradient, is_transposed
from .projections import PROJECT, ProjectSettings, project
from .settings import MLP, Keep

# Each tile reads and writes the weights' float32 gradients once, so shorter ones cost speed.
TILE_TOKENS = 4096


def forward(plan: Plan[MLP], tensors: Tensors) -> Tensors:
    x, count = tensors[0], plan.settings.down_index()
    weight, *bias = tensors[count:]
    out = x.new_empty(*x.shape[:-1], weight.shape[0])
    multiply: Any = partial(torch.addmm, *bias) if bias else torch.mm
    for rows, target in zip(as_rows(x).split(TILE_TOKENS), as_rows(out).split(TILE_TOKENS)):
        tile = (rows, *tensors[1:count])
        projecting = PROJECT.derive(plan, tile, ProjectSettings, False)
        multiply(projecting.run(tile)[0], weight.t(), out=target)
    return (out,)


def record(plan: Plan[MLP], tensors: Tensors) -> Tensor:
    """Run the whole MLP's plan under autograd."""

    def compute() -> Tensor:
        return plan.run(tensors)[0].detach()  # It may be a view, like the result of F.linear.

    down_weight = tensors[plan.settings.down_index()]
    return apply_deferring(
        _apply_save_input, (*tensors, plan), compute, tensors[0].size, down_weight
    )


class SaveInput(Function):
    """Saves only the tensors of the call. Its last argument computes its result."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        ctx.plan, compute = args[-2:]
        ctx.save_for_backward(*args[:-2])
        return compute()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        tensors, needed, create_graph = ctx.saved_tensors, ctx.needs_input_grad, is_grad_enabled()
        if not create_graph:
            operands = (*tensors, grad)
            tiles = TILED_BACKWARD.derive(ctx.plan, operands, TiledSettings, needed[:-2])
            if tiles.mode is EAGER:
                return spread(tiles.run(operands), needed)
        # The gradients must be differentiable, or batched. Views tell a tensor's uses apart.
        with torch.enable_grad():
            views = tuple([x.view_as(x) for x in tensors])
            (out,) = ctx.plan.operation.derive(ctx.plan, views, _keeping_projections).call(views)
        sources = [x for x, flag in zip(views, needed) if flag]
        return spread(torch.autograd.grad(out, sources, grad, create_graph=create_graph), needed)


_apply_save_input = direct_apply(SaveInput)


def _keeping_projections(mlp: MLP) -> MLP:
    return MLP(mlp.activation, mlp.biased, Keep.PROJECTIONS)


@portable
class TiledSettings(NamedTuple):
    mlp: MLP
    needed: Flags  # Which of the MLP's tensors need a gradient.


class TiledBackward(Operation[TiledSettings]):
    """From an MLP's tensors and its output's gradient to the needed gradients, without a graph."""

    def prepare(self, plan: Plan[TiledSettings], tensors: Tensors) -> Run:
        return super().prepare(plan, tensors) if plan.in_graph else partial(_backward, plan)

    def for_compiler(self, settings: TiledSettings) -> None:
        """The compiler would unroll the loop, for one length of input only."""

    def empty_results(self, settings: TiledSettings, tensors: Tensors) -> list[Tensor]:
        pairs = enumerate(zip(tensors, settings.needed))
        return [
            torch.empty_like(x) if i else x.new_empty(x.shape) for i, (x, flag) in pairs if flag
        ]


TILED_BACKWARD = TiledBackward("tiled_backward")


def _backward(plan: Plan[TiledSettings], tensors: Tensors) -> Tensors:
    (x, *parameters, grad), needed = tensors, plan.settings.needed
    if autocast_dtype(x.device):  # The projections must come out as they did in forward.
        with torch.autocast(x.device.type, enabled=False):
            return _backward(plan, tensors)
    rows, grad_rows = as_rows(x), as_rows(grad)
    # A parameter's gradient is added up in float32 and rounded once, as within one matrix product.
    wide = torch.promote_types(x.dtype, torch.float32) if len(rows) > TILE_TOKENS else x.dtype
    totals = {i: torch.zeros_like(p, dtype=wide) for i, p in enumerate(parameters, 1) if needed[i]}
    x_grad = x.new_empty(x.shape) if needed[0] else None
    for start in range(0, len(rows), TILE_TOKENS):
        tile = slice(start, start + TILE_TOKENS)
        target = None if x_grad is None else as_rows(x_grad)[tile]
        _add_tile(plan, (rows[tile], *parameters), grad_rows[tile].contiguous(), totals, target)
    results = tuple([as_dtype(totals.pop(i), x.dtype) for i in list(totals)])
    return results if x_grad is None else (x_grad, *results)


def _add_tile(
    plan: Plan[TiledSettings],
    tensors: Tensors,
    grad: Tensor,
    totals: dict[int, Tensor],
    x_grad: Tensor | None,
) -> None:
    """Add to the parameters' `totals`, which are keyed by their indices, and fill `x_grad`."""
    mlp, down = plan.settings.mlp, plan.settings.mlp.down_index()
    operands = (*project(mlp, tensors), grad, tensors[down])
    backprojecting = BACKPROJECT.derive(plan, operands, _backprojection, not may_be_watched())
    results = backprojecting.run(operands)
    places = [*mlp.linears(range(down)), (down, down + 1)]
    grads = [*results[: len(mlp.biased)], grad]
    inputs = [tensors[0]] * len(mlp.biased) + [results[-1]]
    for (weight, *bias), output_grad, layer_input in zip(places, grads, inputs):
        if weight in totals:
            _add_product(totals[weight], output_grad.t(), layer_input)
        if bias and bias[0] in totals:
            totals[bias[0]] += bias_gradient(output_grad, totals[bias[0]].dtype)
    if x_grad is not None:
        input_gradient(list(zip(grads[:-1], tensors[1:])), out=x_grad)


def _backprojection(settings: TiledSettings, overwrites: bool) -> BackprojectSettings:
    mlp, down_needed = settings.mlp, settings.needed[settings.mlp.down_index()]
    return BackprojectSettings(mlp.activation, (True,) * len(mlp.biased), down_needed, overwrites)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if is_transposed(total):
        total, left, right = total.t(), right.t(), left.t()
    if total.dtype is not left.dtype and can_have_float32_product(left):
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        torch.addmm(total, as_dtype(left, total.dtype), as_dtype(right, total.dtype), out=total)
