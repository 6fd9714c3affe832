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
        kept, layers = private("_mlp.settings").read_keep(keep), ((both, bias), (down, down_bias))
        return private("_mlp.functional").call(spec, kept, (x,), layers)

    return {"gated": gated, "unary": unary, "packed": packed}[kind]


def adapters(kind, inputs, ranks=(8, 72, 16)):
    """For `adapted`: the first layers' lora_A, each one's lora_B, and the down layer's B and A."""
    x, count = inputs[0], 2 if kind == "gated" else 1
    ranks, (outputs, width) = ranks[2 - count :], inputs[count + 1].shape
    tensors = [
        randn(sum(ranks[:-1]), x.shape[1]) / x.shape[1] ** 0.5,
        *(randn(len(inputs[1]), n) / n**0.5 for n in ranks[:-1]),
    ]
    tensors += [randn(outputs, ranks[-1]) / ranks[-1] ** 0.5, randn(ranks[-1], width) / width**0.5]
    return [t.to(x.dtype) for t in tensors]


def adapted(kind, mask=None, formula=None, scaling=1):
    """SiLU with LoRA, of x, the weights and then `adapters`. Only `fuse` offers ours."""
    count, masks = 2 if kind == "gated" else 1, () if mask is None else (mask,)

    def compute(x, *tensors):
        weights, (down, A, *Bs, down_B, down_A) = tensors[:count], tensors[count:]
        if formula is None:
            settings, last = private("_mlp.settings"), len(tensors)
            layers = [settings.Linear(i, 0, i + count + 2, scaling) for i in range(1, 1 + count)]
            spec = private("_core.spec").Spec(
                "silu", layout="gate_last" if kind == "packed" else None
            )
            mlp = settings.lay_out(spec, settings.Keep.PROJECTIONS, 0, [1] * count, [1])._replace(
                first=settings.Group(tuple(layers), (count + 2,)),
                down=settings.Group(
                    (settings.Linear(count + 1, 0, last - 1),), (last,), (last + 1,) * len(masks)
                ),
            )
            operands = (x, *tensors, *masks)
            return private("_mlp.passes").WHOLE_MLP.bind(mlp, operands, False)(operands)[0]
        shares = (x @ A.T).split([B.shape[1] for B in Bs], 1)
        parts = [x @ w.T + share @ B.T * scaling for w, share, B in zip(weights, shares, Bs)]
        gate, *up = halves(*parts, "gate_last") if kind == "packed" else parts
        hidden = formula["silu"](gate) * (up[0] if up else 1)
        return hidden @ down.T + (hidden * mask if masks else hidden) @ down_A.T @ down_B.T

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
