"""The usual fine-tuning step: Llama-3-8B, checkpointed, with LoRA on every linear layer."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any
from unittest import mock

import torch
from liger_kernel.transformers import apply_liger_kernel_to_llama, liger_rotary_pos_emb
from transformers.models.llama import modeling_llama

from tests.oracles import fa

from . import unsloth_kernels
from .finetuning import in_4_bits, with_lora
from .floor import without_hopper_kernels
from .models import Row, llama, on_the_same_weights
from .timing import free_memory, interleaved, wall_time, whole_peak

JOBS = {"LoRA": (1024, 2048, 8192), "QLoRA": (1024, 4096, 8192)}
CONTENDERS = ("eager", "ours", "Unsloth", "Liger", "compile", "ours, Liger")


def contender(model: Any, name: str) -> Any:
    own = on_the_same_weights(model)
    if "Liger" in name:
        with mock.patch.dict(vars(modeling_llama)):  # It replaces classes there too.
            apply_liger_kernel_to_llama(rope=False, swiglu=name == "Liger", model=own)
    if "ours" in name and (report := fa.fuse(own)).skipped:
        raise RuntimeError(f"fuse skipped something: {report}")
    for layer in own.model.layers:
        if name == "Unsloth":
            unsloth_kernels.patch(layer)
        if name == "compile":
            layer.compile(dynamic=False)
    own.gradient_checkpointing_enable({"use_reentrant": False})
    return own.train()


def optimizer_steps(job: str, names: Sequence[str]) -> Iterator[Row]:
    """Each contender's µs and peak bytes, from the tokens to the updated adapters."""
    model = llama(32)
    if job == "QLoRA":
        in_4_bits(model.model.layers)
        model.is_loaded_in_4bit = True
    trained = [each for each in with_lora(model).parameters() if each.requires_grad]
    # A learning rate of zero takes as long, and makes every contender's loss comparable.
    optimizer = torch.optim.AdamW(trained, lr=0.0, fused=True)
    models, losses = {name: contender(model, name) for name in names}, {}

    def step(name: str, tokens: torch.Tensor) -> None:
        rope = liger_rotary_pos_emb if "Liger" in name else modeling_llama.apply_rotary_pos_emb
        with mock.patch.object(modeling_llama, "apply_rotary_pos_emb", rope):
            with torch.autocast("cuda", torch.bfloat16):
                loss = models[name](tokens, labels=tokens, use_cache=False).loss
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses[name] = loss.item()

    for length in JOBS[job]:
        free_memory()
        tokens = torch.randint(model.config.vocab_size, (1, length), device="cuda")
        calls = {name: partial(step, name, tokens) for name in names}
        peaks = {name: whole_peak(call) for name, call in calls.items()}
        if max(losses.values()) > 1.001 * min(losses.values()):
            raise RuntimeError(f"the contenders' losses differ with {job}: {losses}")
        details = fa.explain(models["ours"]).details.values()
        if not all(" and its LoRA" in text or " and their LoRA" in text for text in details):
            raise RuntimeError(f"fuse did not take every projection whole: {set(details)}")
        times = interleaved({name: wall_time(call, 1) for name, call in calls.items()}, 5)
        yield {"case": job, "tokens": length} | {name: [times[name], peaks[name]] for name in names}


def checkpointed() -> Iterator[Row]:
    for job in JOBS:
        yield from optimizer_steps(job, CONTENDERS)


def checkpointed_without_hopper() -> Iterator[Row]:
    with without_hopper_kernels():
        for job in JOBS:
            yield from optimizer_steps(job, CONTENDERS[:3])
