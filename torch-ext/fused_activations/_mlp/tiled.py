"""What an MLP with keep="input" does with each tile of its tokens, forward and backward."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._core.tensors import Tensors, as_dtype, as_rows
from .._host.torch_state import may_be_watched
from .._pointwise.autograd import ACTIVATE
from .._pointwise.forms import Form
from .._runtime.operation import Plan
from . import low_rank
from .adapted_linear import adapted_linear, backproject_adapted
from .backprojection import backproject
from .linear import bias_gradient, can_have_float32_product, input_gradient, is_transposed
from .projections import PROJECT, ProjectSettings
from .recomputation import TiledBackward, TiledSettings, tiles
from .settings import MLP
from .vendor import project


def forward(plan: Plan[MLP], tensors: Tensors) -> Tensors:
    x, mlp, count = tensors[0], plan.settings, plan.settings.down_index()
    out = x.new_empty(*x.shape[:-1], tensors[count].shape[0])
    for rows, tile in tiles(mlp, tensors):
        down, target = mlp.down(tile), as_rows(out)[rows]
        projecting = PROJECT.derive(plan, tile[:count], ProjectSettings, False)
        if down.reducers:
            target.copy_(adapted_linear(plan, projecting.run(tile[:count])[0], down))
        else:
            multiply: Any = partial(torch.addmm, *down.bias) if down.bias else torch.mm
            multiply(projecting.run(tile[:count])[0], down.weight.t(), out=target)
    return (out,)


class TiledMLPBackward(TiledBackward):
    def add_tile(
        self, plan: Plan[TiledSettings], tensors: Tensors, grad: Tensor, grads: dict[int, Tensor]
    ) -> None:
        mlp: MLP = plan.settings.forward
        projection_grads = _through_down(plan, tensors, grad, grads)
        for places, projection_grad in zip(mlp.linears(range(len(tensors))), projection_grads):
            _add_linear(grads, places, projection_grad, tensors[0])
        if 0 in grads:
            input_gradient(list(zip(projection_grads, tensors[1:])), out=grads[0])
        if mlp.adapted:
            start = mlp.reduced_index()
            reduced, *expanders = tensors[start : mlp.down_index()]
            terms = zip(projection_grads, low_rank.shares(reduced, expanders, 1), mlp.scalings)
            for place, term in enumerate(terms, start + 1):
                _add_linear(grads, (place,), *term)
            if start in grads:
                grads[start].copy_(
                    low_rank.reduced_gradient(projection_grads, expanders, mlp.scalings)
                )


TILED_BACKWARD = TiledMLPBackward("tiled_backward")


def _through_down(
    plan: Plan[TiledSettings], tensors: Tensors, grad: Tensor, grads: dict[int, Tensor]
) -> Any:
    """Add the gradients of the down projection's parameters, and return the projections' own."""
    mlp: MLP = plan.settings.forward
    down, places, inputs = mlp.down(tensors), mlp.down(range(len(tensors))), project(mlp, tensors)
    activation = ACTIVATE.derive(plan, inputs, _activation_of)
    needed, overwrites = (True,) * len(inputs), not may_be_watched()
    if down.reducers:
        reduced_grad = low_rank.scaled_product(grad, down.expander[0], down.scaling)
        adapter = down.reducers, down.masks
        input_grads, product = backproject_adapted(
            activation, inputs, (grad, reduced_grad), (down.weight,), *adapter, needed, overwrites
        )
        _add_linear(
            grads, places.expander, grad, low_rank.reduce(plan, product, *adapter), down.scaling
        )
        parts = low_rank.reducer_gradients(plan, product, reduced_grad, *adapter)
        for place, part in zip(places.reducers, parts):
            if place in grads:
                grads[place] += part
    else:
        input_grads, product = backproject(
            activation, inputs, (grad, down.weight), needed, places.weight in grads, overwrites
        )
    _add_linear(grads, (places.weight, *places.bias), grad, product)
    return input_grads


def _activation_of(settings: TiledSettings) -> Form:
    return settings.forward.activation


def _add_linear(
    grads: dict[int, Tensor], places: tuple[int, ...], grad: Tensor, x: Tensor, scaling: float = 1.0
) -> None:
    """Add the gradients of a linear layer whose weight and any bias have those places."""
    weight, *bias = places
    if weight in grads:
        _add_product(grads[weight], grad.t(), x, scaling)
    if bias and bias[0] in grads:
        grads[bias[0]] += bias_gradient(grad, grads[bias[0]].dtype)


def _add_product(total: Tensor, left: Tensor, right: Tensor, scaling: float) -> None:
    if is_transposed(total):
        total, left, right = total.t(), right.t(), left.t()
    if total.dtype is not left.dtype and can_have_float32_product(left):
        torch.addmm(total, left, right, alpha=scaling, out_dtype=total.dtype, out=total)
    else:
        left, right = as_dtype(left, total.dtype), as_dtype(right, total.dtype)
        torch.addmm(total, left, right, alpha=scaling, out=total)
