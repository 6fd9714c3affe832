"""Times and peak memory of one whole MLP of transformers', with each contender."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any, Callable

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import LlamaConfig, SiglipVisionConfig
from transformers.models.llama.modeling_llama import LlamaMLP
from transformers.models.siglip.modeling_siglip import SiglipMLP

from tests.oracles import fa

from .models import PEERS, Row, variant
from .serving import captured
from .speed import randn
from .timing import Call, always, gpu_time, interleaved, peak_bytes

SIZES = [(8192, 4096, 14336), (16384, 2048, 8192), (32768, 1024, 3072)]  # Tokens, hidden, width.
LONG, SIGLIP = (32768, 4096, 14336), (65536, 768, 3072)
CYCLED_BYTES = 400e6  # Decoding goes through this many bytes of weights, so none stays in L2.

Forward = Callable[[Tensor], Tensor]


def llama_mlp(hidden: int, width: int) -> nn.Module:
    with torch.device("cuda"):
        return LlamaMLP(LlamaConfig(hidden_size=hidden, intermediate_size=width)).bfloat16()


def listed_mlp(hidden: int, width: int, approximate: str) -> nn.Module:
    with torch.device("cuda"):
        layers = nn.Linear(hidden, width), nn.GELU(approximate), nn.Linear(width, hidden)
    return nn.Sequential(*layers).bfloat16()


def steps(case: str, size: tuple[int, ...], mlp: nn.Module, forwards: dict[str, Forward]) -> Row:
    """Each contender's µs and peak bytes, for the gradients of x and of every parameter."""
    x, grad = randn(1, *size[:2]).requires_grad_(), randn(1, *size[:2])

    def step(forward: Forward) -> None:
        forward(x).backward(grad)  # Liger's tiled MLP does not support `autograd.grad`.
        for leaf in x, *mlp.parameters():
            leaf.grad = None

    calls = {name: partial(step, forward) for name, forward in forwards.items()}
    rounds = 15 if size == LONG else 50
    times = interleaved({name: gpu_time(always(call), 2) for name, call in calls.items()}, rounds)
    return {"case": case, "shape": size} | {n: [times[n], peak_bytes(c)] for n, c in calls.items()}


def mlp_training() -> Iterator[Row]:
    for size in SIZES:
        torch.compiler.reset()
        mlp = llama_mlp(*size[1:])
        yield steps("Llama", size, mlp, {name: variant(mlp, name) for name in PEERS})

    torch.compiler.reset()
    mlp = llama_mlp(*LONG[1:])
    again = partial(checkpoint, use_reentrant=False)
    yield steps("checkpointed", LONG, mlp, {n: partial(again, variant(mlp, n)) for n in PEERS})
    tiled = {"eager": mlp, "ours": variant(mlp, "input"), "Liger": variant(mlp, "Liger, tiled")}
    yield steps('`keep="input"`', LONG, mlp, dict(tiled))

    with torch.device("cuda"):
        config = SiglipVisionConfig(hidden_size=SIGLIP[1], intermediate_size=SIGLIP[2])
        mlp = SiglipMLP(config).bfloat16()
    yield steps("SigLIP", SIGLIP, mlp, {n: variant(mlp, n) for n in ("eager", "ours", "compile")})


@torch.no_grad()
def mlp_decoding() -> Iterator[Row]:
    for _, hidden, width in SIZES:
        first = llama_mlp(hidden, width)
        layers = [
            copy.deepcopy(first) for _ in range(max(3, int(CYCLED_BYTES / (6 * hidden * width))))
        ]
        for tokens in 1, 16, 64:
            torch.compiler.reset()
            x = randn(tokens, 1, hidden)
            graphs = {n: captured([partial(variant(m, n), x) for m in layers]) for n in PEERS}
            times = interleaved({n: gpu_time(always(graph)) for n, graph in graphs.items()}, 20)
            yield {"shape": (tokens, hidden, width)} | {
                n: t / len(layers) for n, t in times.items()
            }


def first_half_of(mlp: Any) -> nn.Module:
    """The module's two projections and their gate, fused."""

    class FirstHalf(nn.Module):
        def forward(self: Any, x: Tensor) -> Tensor:
            return self.act_fn(self.gate_proj(x)) * self.up_proj(x)

    half = FirstHalf()
    half.gate_proj, half.up_proj, half.act_fn = mlp.gate_proj, mlp.up_proj, mlp.act_fn
    fa.fuse(half)
    return half


@torch.no_grad()
def mlp_prefill() -> Iterator[Row]:
    for size in SIZES:
        mlp: Any = llama_mlp(*size[1:])
        x = randn(*size[:2])
        calls: dict[str, Call] = {
            "bare": lambda: (mlp.gate_proj(x), mlp.up_proj(x)),  # noqa: B023
            "ours": partial(first_half_of(mlp), x),
        }
        yield {"shape": size} | interleaved({n: gpu_time(always(c)) for n, c in calls.items()}, 20)
