"""Experts as functions of an index and a flat list: x, the routing weights, two stacks, biases."""

from functools import partial

import torch
import torch.nn.functional as F

from oracles import PLAIN, TRUE, gating_formula, halves
from support import DEVICE, fa, private, randn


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
            projection = F.linear(x[tokens], first, bias)
            operands = halves(projection, layout) if layout else (projection, 1)
            product = gating_formula(gating, *operands, table)
            rows = F.linear(product, second, last_bias) * weights[tokens, choices, None]
            total = total.index_add(0, tokens, rows.to(total.dtype))
        return total.to(x.dtype)

    return compute


plain, true = partial(_loop, PLAIN), partial(_loop, TRUE)


FORMS = {  # The layout of gate and up, the two adapters' ranks, and whether it is transposed.
    "gated": ("gate_first", (16, 8), False),
    "transposed": ("gate_last", (24, 72), True),
    "not gated": (None, (8, 0), False),
    "interleaved": ("interleaved", (0, 16), True),
}


def adapted_problem(sizes, dtype, form):
    (layout, ranks, is_transposed), (index, inputs) = FORMS[form], problem(*sizes, dtype, False)
    inputs[2] = inputs[2] if layout else inputs[2][:, : sizes[4]].contiguous()
    for (experts, rows, columns), rank in zip([x.shape for x in inputs[2:]], ranks):
        if rank:
            inputs.append(randn(experts, rank, columns, dtype=dtype) / columns**0.5)
            inputs.append(randn(experts, rows, rank, dtype=dtype) / rank**0.5)
    return index, [x.mT.contiguous() if is_transposed and x.dim() == 3 else x for x in inputs]


def adapted(index, layout, ranks, is_transposed):
    """Our operation, a loop on merged weights, and the same with the true activation.

    They take x, the routing weights, the two stacks, and lora_A and lora_B for each rank but 0.
    Only `fuse` reaches this form of the operation. Without a layout it has no gate.
    """
    settings, Spec = private("_experts.settings"), private("_core.spec").Spec
    spec, flags = Spec("silu", layout=layout), [rank > 0 for rank in ranks]
    keep = private("_mlp.settings").Keep.PROJECTIONS
    experts = settings.lay_out(spec, keep, (False, False), is_transposed, adapted=flags)

    def in_low_rank(x, *others):
        tensors = (x, index, *others)
        return private("_experts.passes").WHOLE_EXPERTS.bind(experts, tensors, True)(tensors)[0]

    def merged(table, x, weights, *stacks):
        up, down, *factors = [stack.mT if is_transposed else stack for stack in stacks]
        up, down = [
            weight + factors.pop(1) @ factors.pop(0) if flag else weight
            for weight, flag in zip((up, down), flags)
        ]
        return _loop(table, index, "silu", layout)(x, weights, up, down)

    return in_low_rank, partial(merged, PLAIN), partial(merged, TRUE)
