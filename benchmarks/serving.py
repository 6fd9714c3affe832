"""Times of what a server runs: FP8 and FP4 output, and replays of CUDA graphs."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize
from torchao.prototype.mx_formats.utils import to_blocked

from tests.oracles import fa

from .speed import GATED, SHAPES, Row, randn, with_compiled
from .timing import Call, always, gpu_time, interleaved

CALLS_PER_GRAPH = 32  # As many as Llama-3-8B has layers.
BLOCK_FORMATS = [(f, swizzle) for f in ("mxfp8", "mxfp4", "nvfp4") for swizzle in (False, True)]
BLOCK_FORMATS += [("fp8_ue8m0", False), ("fp8_fnuz", False)]


def plain_fp8(
    gate: Tensor, up: Tensor, group_size: int | None = None, scale: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    product = (F.silu(gate.float()) * up.float()).unflatten(-1, (-1, group_size or gate.shape[-1]))
    if scale is None:
        scale = (product.abs().amax(-1, keepdim=True) / 448).clamp(min=2.0**-126)
    return (product / scale).clamp(-448, 448).to(torch.float8_e4m3fn).flatten(-2), scale


def torchaos(gate: Tensor, up: Tensor, format: str, swizzle: bool) -> tuple[Tensor, Tensor]:
    product = F.silu(gate.float()) * up.float()
    if format == "nvfp4":
        scales, q = nvfp4_quantize(product, 16)
    else:
        element = torch.float8_e4m3fn if format == "mxfp8" else torch.float4_e2m1fn_x2
        scales, q = to_mx(product, element, 32, ScaleCalculationMode.RCEIL)
    scales = scales.view(torch.uint8).view(len(product), -1)
    return q, to_blocked(scales) if swizzle else scales


def quantizing(ours: Any, plain: Any, **options: Any) -> Iterator[Row]:
    """A row for each shape. `plain` is None where no peer has the format."""
    for shape in SHAPES:
        gate, up = randn(*shape), randn(*shape)
        contenders = with_compiled({"ours": ours, "eager": plain}) if plain else {"ours": ours}
        contenders.pop("eager", None)
        calls: dict[str, Call] = {k: partial(f, gate, up, **options) for k, f in contenders.items()}
        calls["ceiling"] = partial(torch.add, gate, up)
        times = interleaved({k: gpu_time(always(call)) for k, call in calls.items()}, rounds=10)
        written = sum(x.nbytes for x in ours(gate, up, **options))
        times["ceiling"] *= (2 * gate.nbytes + written) / (3 * gate.nbytes)
        yield {"shape": shape, **times}


def fp8() -> Iterator[Row]:
    scalings: dict[str, dict] = {
        "groups of 128": {"group_size": 128},
        "per row": {},
        "static": {"scale": torch.full((), 0.01, device="cuda")},
    }
    for name, scaling in scalings.items():
        yield from ({"case": name, **row} for row in quantizing(fa.gated_fp8, plain_fp8, **scaling))


def block_formats() -> Iterator[Row]:
    for format, swizzle in BLOCK_FORMATS:
        plain = None if format.startswith("fp8") else torchaos
        for row in quantizing(fa.gated_quantized, plain, format=format, swizzle=swizzle):
            yield {"case": f"`{format}`" + ", swizzled" * swizzle, **row}


def captured(calls: list[Call]) -> Call:
    for call in calls[:1] * 2:
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    return graph.replay


def graphs() -> Iterator[Row]:
    for name, functions in GATED.items():
        for tokens in 1, 8, 64:
            inputs = [(randn(tokens, 14336), randn(tokens, 14336)) for _ in range(CALLS_PER_GRAPH)]
            samplers = {
                contender: gpu_time(always(captured([partial(f, *pair) for pair in inputs])))
                for contender, f in with_compiled(functions).items()
            }
            times = interleaved(samplers, rounds=30)
            per_call = {contender: time / CALLS_PER_GRAPH for contender, time in times.items()}
            yield {"function": name, "tokens": tokens, **per_call}
