"""Measures errors: ours beside torch's and Liger's, and that of the FP8 cache."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from liger_kernel.ops.geglu import LigerGELUMulFunction
from liger_kernel.ops.relu_squared import LigerReLUSquaredFunction
from liger_kernel.ops.swiglu import LigerSiLUMulFunction
from torch import Tensor

from tests.oracles import GPT_OSS, PLAIN, TRUE, Function, every_finite, fa, ulp, value_and_grads

Row = dict[str, Any]

LIGER: dict[str, Function] = {
    "silu": lambda x: LigerSiLUMulFunction.apply(x, torch.ones_like(x)),
    "gelu_tanh": lambda x: LigerGELUMulFunction.apply(x, torch.ones_like(x)),
    "squared_relu": LigerReLUSquaredFunction.apply,
}


def summary(actual: Tensor, true: Tensor) -> dict[str, float]:
    """The worst finite error in ulps, and how many results are over 1 ulp off or not finite."""
    error = (actual.double() - true).abs()
    excused = (actual == true.to(actual.dtype)) & actual.isinf()
    excused |= (true.abs() < 1e-30) & (error <= 1e-30)
    ulps = (error / ulp(true, actual.dtype)).masked_fill(excused, 0)
    finite = ulps.isfinite()
    return {
        "worst": ulps[finite].max().item(),
        "over": int((ulps[finite] > 1).sum()),
        "not finite": int((~finite).sum()),
    }


def accuracy() -> Iterator[Row]:
    for dtype in torch.bfloat16, torch.float16:
        x = every_finite(dtype, "cuda").view(-1, 256)
        for name, plain in PLAIN.items():
            true = value_and_grads(TRUE[name], [x.double()])
            row: Row = {"dtype": str(dtype)[6:], "activation": name}
            ours = partial(fa.activate, activation=name)
            for label, function in ("ours", ours), ("eager", plain), ("Liger", LIGER.get(name)):
                if function:  # Liger's backward overwrites its input.
                    row[label] = list(map(summary, value_and_grads(function, [x.clone()]), true))
            yield row


def gpt_oss_gate(x: Tensor, cache_quantized_input: bool) -> Tensor:
    identity = torch.eye(x.shape[-1] // 2, dtype=x.dtype, device=x.device)
    return fa.gated_linear(
        *x.chunk(2, -1), identity, None, GPT_OSS, cache_quantized_input=cache_quantized_input
    )


def cache() -> Iterator[Row]:
    normal = torch.randn(1024, 8192, dtype=torch.bfloat16, device="cuda")
    outliers = normal.clone()
    outliers[:, ::1000] *= 100
    inputs = {"normal": normal, "outliers": outliers, "wide": 5 * normal}
    pairs = {
        f"`te.{name}`": [getattr(fa.te, name)(cache_quantized_input=on) for on in (False, True)]
        for name in fa.te.__all__
        if name != "ScaledSwiGLU"  # It caches as SwiGLU does.
    }
    pairs["gpt-oss's gate"] = [
        partial(gpt_oss_gate, cache_quantized_input=on) for on in (False, True)
    ]
    for name, (exact, cached) in pairs.items():
        grad = torch.randn_like(exact(normal))
        row: Row = {"case": name}
        for label, x in inputs.items():
            true, actual = (value_and_grads(f, [x], grad)[1].float() for f in (exact, cached))
            row[label] = ((actual - true).norm() / true.norm()).item()
        yield row
