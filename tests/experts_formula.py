"""Experts as functions of an index and a flat list: x, the routing weights, two stacks, biases."""

from functools import partial

import torch
import torch.nn.functional as F

from oracles import PLAIN, TRUE, gating_formula, halves
from support import DEVICE, fa, randn


def problem(tokens, choices=2, experts=3, hidden=8, width=12, dtype=torch.float64, biases=True):
    """The index, and then the tensors. The projections come out about 2 in size."""
    index = randn(tokens, experts).topk(choices).indices
    tensors = [randn(tokens, hidden), torch.rand(tokens, choices, device=DEVICE)]
    tensors += [2 * randn(experts, 2 * width, hidden) / max(hidden, 1) ** 0.5]
    tensors += [randn(experts, hidden, width) / max(width, 1) ** 0.5]
    tensors += [randn(experts, 2 * width), randn(experts, hidden)] * biases
    return index, [x.to(dtype) for x in tensors]


def transposed(tensors):
    return [x.mT.contiguous().mT if x.dim() == 3 else x for x in tensors]


def ours(index, activation="silu", **options):
    def compute(x, weights, gate_up, down, gate_up_bias=None, down_bias=None):
        biases = {"gate_up_bias": gate_up_bias, "down_bias": down_bias}
        return fa.gated_experts(x, index, weights, gate_up, down, activation, **biases, **options)

    return compute


def _loop(table, index, activation="silu", layout="gate_first"):
    """One expert at a time, as transformers' eager experts do."""
    gating = fa.Gating(activation) if isinstance(activation, str) else activation

    def compute(x, weights, gate_up, down, gate_up_bias=None, down_bias=None):
        total = x.new_zeros(len(x), down.shape[1], dtype=torch.promote_types(x.dtype, torch.float))
        for e, (first, second) in enumerate(zip(gate_up.unbind(), down.unbind())):
            tokens, choices = torch.where(index == e)
            bias, last_bias = (None if b is None else b[e] for b in (gate_up_bias, down_bias))
            product = gating_formula(
                gating, *halves(F.linear(x[tokens], first, bias), layout), table
            )
            rows = F.linear(product, second, last_bias) * weights[tokens, choices, None]
            total = total.index_add(0, tokens, rows.to(total.dtype))
        return total.to(x.dtype)

    return compute


plain, true = partial(_loop, PLAIN), partial(_loop, TRUE)
