"""Times of what a server runs: FP8 output, and replays of CUDA graphs."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from tests.oracles import fa

from .speed import GATED, SHAPES, Row, randn, with_compiled
from .timing import Call, always, gpu_time, interleaved

CALLS_PER_GRAPH = 32  # As many as Llama-3-8B has layers.


def plain_fp8(
    gate: Tensor, up: Tensor, group_size: int | None = None, scale: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    product = (F.silu(gate.float()) * up.float()).unflatten(-1, (-1, group_size or gate.shape[-1]))
    if scale is None:
        scale = (product.abs().amax(-1, keepdim=True) / 448).clamp(min=2.0**-126)
    return (product / scale).clamp(-448, 448).to(torch.float8_e4m3fn).flatten(-2), scale


def fp8() -> Iterator[Row]:
    scalings: dict[str, dict] = {
        "groups of 128": {"group_size": 128},
        "per row": {},
        "static": {"scale": torch.full((), 0.01, device="cuda")},
    }
    for name, scaling in scalings.items():
        for shape in SHAPES:
            gate, up = randn(*shape), randn(*shape)
            contenders = with_compiled({"ours": fa.gated_fp8, "eager": plain_fp8})  # type: ignore[dict-item]
            calls: dict[str, Call] = {
                k: partial(f, gate, up, **scaling) for k, f in contenders.items()
            }
            calls["ceiling"] = partial(torch.add, gate, up)
            times = interleaved({k: gpu_time(always(call)) for k, call in calls.items()}, rounds=10)
            written = sum(x.nbytes for x in fa.gated_fp8(gate, up, **scaling))
            times["ceiling"] *= (2 * gate.nbytes + written) / (3 * gate.nbytes)
            yield {"scales": name, "shape": shape, **times}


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
