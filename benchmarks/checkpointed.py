"""The usual fine-tuning step: Llama-3-8B, checkpointed, with LoRA on every linear layer."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any
from unittest import mock

from liger_kernel.transformers import apply_liger_kernel_to_llama, liger_rotary_pos_emb
from torch import Tensor
from transformers.models.llama import modeling_llama

from tests.oracles import fa

from . import unsloth_kernels
from .finetuning import in_4_bits, with_lora
from .floor import without_hopper_kernels
from .models import Row, llama, on_the_same_weights
from .timing import free_memory
from .whole_models import forward_and_backward, optimizer_steps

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


def backward(name: str, model: Any, tokens: Tensor) -> Tensor:
    """Liger's rotation is a global of transformers', and must last through the recomputation."""
    rope = liger_rotary_pos_emb if "Liger" in name else modeling_llama.apply_rotary_pos_emb
    with mock.patch.object(modeling_llama, "apply_rotary_pos_emb", rope):
        return forward_and_backward(model, tokens, autocasts=True)


def rows_of(job: str, names: Sequence[str]) -> Iterator[Row]:
    model = llama(32)
    if job == "QLoRA":
        in_4_bits(model.model.layers)
        model.is_loaded_in_4bit = True
    with_lora(model)
    models = {name: contender(model, name) for name in names}
    backwards = {name: partial(backward, name, own) for name, own in models.items()}
    for length in JOBS[job]:
        free_memory()
        rounds = 3 if length > 4096 else 11  # The host's pace varies far more than the GPU's.
        figures = optimizer_steps(model, length, backwards, rounds)
        details = fa.explain(models["ours"]).details.values()
        if not all(" and its LoRA" in text or " and their LoRA" in text for text in details):
            raise RuntimeError(f"fuse did not take every projection whole: {set(details)}")
        yield {"case": job, "tokens": length} | figures


def checkpointed() -> Iterator[Row]:
    for job in JOBS:
        yield from rows_of(job, CONTENDERS)


def checkpointed_without_hopper() -> Iterator[Row]:
    with without_hopper_kernels():
        for job in JOBS:
            yield from rows_of(job, CONTENDERS[:3])
