"""Whole MLPs as functions of a flat list of tensors: x, the weights, and then any biases."""

from functools import partial

import torch
import torch.nn.functional as F

from oracles import PLAIN, TRUE, gating_formula, halves
from support import fa, private, randn

KINDS = ["gated", "unary", "packed"]


def operands(kind, *tokens, hidden=4, width=8, outputs=5, dtype=torch.float64):
    """The projections come out about 2 in size."""
    rows = {"gated": [width, width], "unary": [width], "packed": [2 * width]}[kind]
    weights = [2 * randn(n, hidden) / hidden**0.5 for n in rows]
    weights += [randn(outputs, width) / width**0.5]
    tensors = randn(*tokens, hidden), *weights, *(randn(len(weight)) for weight in weights)
    return [x.to(dtype) for x in tensors]


def ours(kind, activation="silu", keep="projections", layout="gate_last"):
    def gated(x, gate, up, down, gate_bias=None, up_bias=None, down_bias=None):
        biases = {"gate_bias": gate_bias, "up_bias": up_bias, "down_bias": down_bias}
        return fa.gated_mlp(x, gate, up, down, activation, **biases, keep=keep)

    def unary(x, up, down, up_bias=None, down_bias=None):
        return fa.mlp(x, up, down, activation, up_bias=up_bias, down_bias=down_bias, keep=keep)

    def packed(x, both, down, bias=None, down_bias=None):
        """Only `fuse` offers this."""
        spec = private("_core.gating").gating_spec(activation)._replace(layout=layout)
        tensors = tuple(t for t in (x, both, bias, down, down_bias) if t is not None)
        kept = private("_mlp.settings").read_keep(keep)
        plan = private("_mlp.whole").plan_mlp(spec, (bias is not None,), kept, tensors)
        return plan.call(tensors)[0]

    return {"gated": gated, "unary": unary, "packed": packed}[kind]


def adapters(kind, inputs, ranks=(8, 72, 16)):
    """For `adapted`: the reduced input, each projection's expander, and down's two factors."""
    x, count = inputs[0], 2 if kind == "gated" else 1
    ranks, (outputs, width) = ranks[2 - count :], inputs[count + 1].shape
    tensors = [
        randn(len(x), sum(ranks[:-1])),
        *(randn(len(inputs[1]), n) / n**0.5 for n in ranks[:-1]),
    ]
    tensors += [randn(outputs, ranks[-1]) / ranks[-1] ** 0.5, randn(ranks[-1], width) / width**0.5]
    return [t.to(x.dtype) for t in tensors]


def adapted(kind, mask=None, formula=None, scaling=1):
    """SiLU with LoRA, of x, the weights and then `adapters`. Only `fuse` offers ours."""
    count, masks = 2 if kind == "gated" else 1, () if mask is None else (mask,)

    def compute(x, *tensors):
        weights, (down, reduced, *expanders, expander, reducer) = tensors[:count], tensors[count:]
        if formula is None:
            spec = private("_core.spec").Spec(
                "silu", layout="gate_last" if kind == "packed" else None
            )
            tensors = (x, *weights, reduced, *expanders, down, expander, reducer, *masks)
            keep = private("_mlp.settings").Keep.PROJECTIONS
            settings = (True, 1, bool(masks), (*[scaling] * count, 1))
            plan = private("_mlp.whole").plan_mlp(spec, (False,) * count, keep, tensors, settings)
            return plan.call(tensors)[0]
        shares = reduced.split([each.shape[1] for each in expanders], 1)
        parts = [x @ w.T + s @ e.T * scaling for w, s, e in zip(weights, shares, expanders)]
        gate, *up = halves(*parts, "gate_last") if kind == "packed" else parts
        product = formula["silu"](gate) * (up[0] if up else 1)
        return product @ down.T + (product * mask if masks else product) @ reducer.T @ expander.T

    return compute


def _expression(table, kind, activation="silu", layout="gate_last"):
    gating = fa.Gating(activation) if isinstance(activation, str) else activation

    def compute(x, *parameters):
        count = 3 if kind == "gated" else 2
        *layers, down = zip(parameters[:count], [*parameters[count:], *[None] * count])
        projections = [F.linear(x, *layer) for layer in layers]
        if kind == "unary":
            return F.linear(table[activation](*projections), *down)
        gate, up = halves(*projections, layout) if kind == "packed" else projections
        return F.linear(gating_formula(gating, gate, up, table), *down)

    return compute


plain, true = partial(_expression, PLAIN), partial(_expression, TRUE)
