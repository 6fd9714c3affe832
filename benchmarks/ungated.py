"""Times and memory of MLPs without a gate, and of the blocks of Flux that hold them."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from diffusers.models.transformers.transformer_flux import (
    FluxPosEmbed,
    FluxSingleTransformerBlock,
    FluxTransformerBlock,
)
from torch import Tensor, nn

from .finetuning import steps, with_lora
from .floor import ROUTES
from .mlps import SIGLIP, listed_mlp
from .models import Row, variant
from .speed import randn

# Flux.1 on an image of 1024 by 1024 pixels.
TEXT, IMAGE, HIDDEN, HEADS, AXES = 512, 4096, 3072, 24, [16, 56, 56]
FLUX_LORA = ["to_q", "to_k", "to_v", "to_out.0", "net.0.proj", "net.2"]


def call_block(block: nn.Module, conditioning: Any, x: Tensor) -> Tensor:
    """x and the result have the text's tokens, and then the image's."""
    return torch.cat(block(x[:, TEXT:], x[:, :TEXT], *conditioning), 1)


def cases() -> Iterator[tuple[str, tuple[int, int], nn.Module]]:
    double = partial(FluxTransformerBlock, HIDDEN, HEADS, HIDDEN // HEADS)
    single = FluxSingleTransformerBlock(HIDDEN, HEADS, HIDDEN // HEADS)
    yield "SigLIP's MLP", SIGLIP[:2], listed_mlp(*SIGLIP[1:], "tanh")
    yield "ViT-L's MLP", (32768, 1024), listed_mlp(1024, 4096, "none")
    yield "Flux's `FeedForward`", (IMAGE, HIDDEN), double().ff
    yield "a double block of Flux", (TEXT + IMAGE, HIDDEN), double()
    yield "the same with LoRA", (TEXT + IMAGE, HIDDEN), double()
    yield "a single block of Flux", (TEXT + IMAGE, HIDDEN), single


def ungated() -> Iterator[Row]:
    with torch.device("cuda"):
        modules = [(case, shape, module.bfloat16()) for case, shape, module in cases()]
        conditioning = randn(1, HIDDEN), FluxPosEmbed(10000, AXES)(torch.rand(TEXT + IMAGE, 3))
    for case, shape, module in modules:
        row: Row = {"case": case, "tokens": shape[0]}
        if "LoRA" in case:
            with_lora(module, names=FLUX_LORA)
        for route, context in ROUTES.items():
            with context():
                forwards: Any = {name: variant(module, name) for name in ("eager", "ours")}
                if hasattr(module, "attn"):
                    forwards = {
                        n: partial(call_block, m, conditioning) for n, m in forwards.items()
                    }
                found = steps(case, shape, module, forwards)
            row[route] = [found["eager"], found["ours"]]
        yield row
