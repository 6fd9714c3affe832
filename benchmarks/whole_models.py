"""Times and peak memory of a whole model's training step, with each contender's MLPs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, Callable

import torch
from torch import Tensor

from .finetuning import block_variant, qwen, with_lora
from .models import PEERS, TOKENS, Row, Variant, llama, switch, variant
from .timing import free_memory, interleaved, wall_time, whole_peak


def optimizer_steps(
    model: Any, length: int, backwards: Mapping[str, Callable[[Tensor], Tensor]], rounds: int
) -> Row:
    """Each contender's µs and peak bytes, from the tokens to the updated weights.

    A contender's function takes tokens, fills in the model's gradients, and returns the loss.
    """
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    # A learning rate of zero takes as long, and makes every contender's loss comparable.
    optimizer = torch.optim.AdamW(trained, lr=0.0, fused=True)
    tokens = torch.randint(model.config.vocab_size, (1, length), device="cuda")
    losses = {}

    def step(name: str) -> None:
        loss = backwards[name](tokens)
        optimizer.step()
        optimizer.zero_grad()
        losses[name] = loss.item()

    calls = {name: partial(step, name) for name in backwards}
    peaks = {name: whole_peak(call) for name, call in calls.items()}
    if max(losses.values()) > 1.001 * min(losses.values()):
        raise RuntimeError(f"the contenders' losses differ on {length} tokens: {losses}")
    times = interleaved({name: wall_time(call, 1) for name, call in calls.items()}, rounds)
    return {name: [times[name], peaks[name]] for name in calls}


def forward_and_backward(model: Any, tokens: Tensor, autocasts: bool) -> Tensor:
    with torch.autocast("cuda", torch.bfloat16, enabled=autocasts):
        loss = model(tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    return loss


def with_each_mlp(case: str, model: Any, make: Variant) -> Row:
    use = switch(model.train(), PEERS, make)
    trained = next(parameter for parameter in model.parameters() if parameter.requires_grad)
    is_mixed = trained.dtype is torch.float32

    def backward(name: str, tokens: Tensor) -> Tensor:
        use(name)
        return forward_and_backward(model, tokens, is_mixed)

    backwards = {name: partial(backward, name) for name in PEERS}
    return {"case": case} | optimizer_steps(model, TOKENS, backwards, 7)


def whole_models() -> Iterator[Row]:
    yield with_each_mlp("Llama-3-8B", llama(32), variant)
    free_memory()
    yield with_each_mlp("Llama-3-8B with LoRA", with_lora(llama(32)), variant)
    free_memory()
    yield with_each_mlp("Qwen3-30B-A3B, 12 of its 48 layers", qwen(12), block_variant)
