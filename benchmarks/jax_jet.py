"""The same training step in JAX: Taylor mode by its `jet`, with all of the step compiled by XLA."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.experimental.jet import jet
from torch import Tensor

from .timing import Call

jax.config.update("jax_default_matmul_precision", "tensorfloat32")


def residual(requests: list[Any], layers: Any, x: Any) -> Any:
    def network(h: Any) -> Any:
        for weight, bias in layers[:-1]:
            h = jnp.tanh(h @ weight.T + bias)
        return h @ layers[-1][0].T + layers[-1][1]

    def along(direction: tuple[float, float], order: int) -> Any:
        step = jnp.broadcast_to(jnp.asarray(direction, x.dtype), x.shape)
        value, series = jet(network, (x,), ([step] + [jnp.zeros_like(x)] * (order - 1),))
        return value, *series

    if isinstance(requests[0], dict):
        # In 2-D, three fourth derivatives 60° apart sum to 9/8 of Δ².
        angles = 0, math.pi / 3, 2 * math.pi / 3
        return 8 / 9 * sum(along((math.cos(a), math.sin(a)), 4)[4] for a in angles)
    by_x, u_t = along((0, 1), len(requests[-1])), along((1, 0), 1)[1]
    return u_t + by_x[0] * by_x[1] + sum(by_x[len(index)] for index in requests[3:])


def jax_step(requests: list[Any], model: Any, points: Tensor) -> tuple[Call, Tensor]:
    """The step, and its first residual. It updates by plain gradient descent, which is cheapest."""
    linears = [*model.hidden, model.last]
    layers = [[jnp.asarray(p.numpy(force=True)) for p in each.parameters()] for each in linears]
    x = jnp.asarray(points.numpy(force=True))

    def loss(layers: Any, x: Any) -> Any:
        left = residual(requests, layers, x)
        return jnp.mean((left - 1) ** 2), left

    @jax.jit
    def step(layers: Any, x: Any) -> Any:
        grads, left = jax.grad(loss, has_aux=True)(layers, x)
        return jax.tree.map(lambda p, grad: p - 1e-5 * grad, layers, grads), left

    first = torch.tensor(np.asarray(step(layers, x)[1]), device=points.device)
    return lambda: jax.block_until_ready(step(layers, x)), first
