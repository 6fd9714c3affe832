"""Times and memory of peft's LoRA, and the modules that the other fine-tuning parts share."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from bitsandbytes.nn import Linear4bit, Params4bit
from liger_kernel.transformers.swiglu import LigerExperts
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import GptOssConfig, Qwen3MoeConfig, Qwen3MoeForCausalLM
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssMLP
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

from tests.oracles import fa

from .mlps import SIZES, Forward, llama_mlp
from .models import PEERS, TOKENS, Row, Variant, llama, on_the_same_weights, variant
from .speed import randn
from .timing import always, gpu_time, interleaved, peak_bytes, wall_time

PROJECTIONS = [f"{name}_proj" for name in ("gate", "up", "down", "q", "k", "v", "o")]
QWEN = partial(Qwen3MoeConfig, norm_topk_prob=True, head_dim=128)
BLOCKS = {  # The defaults of these configs are the sizes of the models.
    "Qwen3-30B-A3B": (Qwen3MoeSparseMoeBlock, QWEN, 16384),
    "gpt-oss-20b": (GptOssMLP, partial(GptOssConfig, num_local_experts=32), 8192),
}


def with_lora(module: Any, dropout: float = 0.0, names: list[str] = PROJECTIONS) -> Any:
    """peft's default: float32 adapters, here of rank 16."""
    config = LoraConfig(r=16, lora_alpha=32, lora_dropout=dropout, target_modules=names)
    for parameter in inject_adapter_in_model(config, module).parameters():
        if parameter.requires_grad:
            parameter.data = 0.02 * torch.randn_like(parameter, dtype=torch.float32)
    return module.train()


def in_4_bits(module: Any) -> Any:
    """QLoRA's usual format for each linear layer: nf4, with double quantisation."""
    for path, old in [*module.named_modules()]:
        if isinstance(old, nn.Linear):
            sizes = old.in_features, old.out_features
            new = Linear4bit(*sizes, False, torch.bfloat16, quant_type="nf4", device="meta")
            new.weight = Params4bit(old.weight.data, quant_type="nf4").to("cuda")
            module.set_submodule(path, new)
    module.is_loaded_in_4bit = True
    return module


def qwen(layers: int) -> Any:
    """With random weights."""
    config = QWEN(num_hidden_layers=layers, experts_implementation="grouped_mm")
    with torch.device("cuda"):
        return Qwen3MoeForCausalLM._from_config(config, dtype=torch.bfloat16)


def block(name: str) -> Any:
    kind, make_config, _ = BLOCKS[name]
    with torch.device("cuda"):
        module = kind(make_config(experts_implementation="grouped_mm")).bfloat16()
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.02)
    return module


def block_variant(module: Any, name: str) -> Any:
    """A contender's block, on the same weights."""
    own = on_the_same_weights(module)
    if name == "ours":
        report = fa.fuse(own)
        if report.skipped or "all the experts'" not in "".join(report.details.values()):
            raise RuntimeError(f"fuse did not take the experts whole: {report}")
    if name == "Liger":
        own.experts.forward = partial(LigerExperts.forward, own.experts)
    if name == "compile":
        own.compile(fullgraph=True)
    return own


def steps(
    case: str,
    shape: tuple[int, int],
    module: nn.Module,
    forwards: dict[str, Forward],
    wall: bool = False,
) -> Row:
    """Each contender's µs, the bytes that its forward leaves allocated, and its peak bytes."""
    x, grad = randn(1, *shape).requires_grad_(), randn(1, *shape)
    sources = [x, *(parameter for parameter in module.parameters() if parameter.requires_grad)]
    is_mixed = any(source.dtype is torch.float32 for source in sources)

    def output(forward: Forward) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16, enabled=is_mixed):
            out = forward(x)
        return out[0] if isinstance(out, tuple) else out

    def step(forward: Forward) -> None:
        torch.autograd.grad(output(forward), sources, grad)

    def kept(forward: Forward) -> int:
        before, _held = torch.cuda.memory_allocated(), output(forward)
        return torch.cuda.memory_allocated() - before

    calls = {name: partial(step, forward) for name, forward in forwards.items()}
    timers = {n: wall_time(c, 4) if wall else gpu_time(always(c), 2) for n, c in calls.items()}
    times = interleaved(timers, 10 if wall else 20)
    figures = {n: [times[n], kept(forwards[n]), peak_bytes(call)] for n, call in calls.items()}
    return {"case": case, "tokens": shape[0]} | figures


def lora() -> Iterator[Row]:
    for (tokens, hidden, width), dropout in (SIZES[0], 0.0), (SIZES[0], 0.05), (SIZES[1], 0.0):
        torch.compiler.reset()
        mlp = with_lora(llama_mlp(hidden, width), dropout)
        case = f"{hidden}×{width}" + f", dropout {dropout}" * (dropout > 0)
        yield steps(case, (tokens, hidden), mlp, {n: variant(mlp, n) for n in PEERS})


def finetuned_layers() -> Iterator[Row]:
    models: list[tuple[str, Any, Variant]] = [
        ("Llama-3-8B with LoRA", with_lora(llama(1).model), variant),
        ("Qwen3-30B-A3B", qwen(1).model.train(), block_variant),
    ]
    for name, model, make in models:
        torch.compiler.reset()
        layer, shape = model.layers[0], (TOKENS, model.config.hidden_size)
        rotations = model.rotary_emb(randn(1), torch.arange(TOKENS, device="cuda")[None])
        forwards: dict[str, Forward] = {}
        for contender in PEERS:
            own = copy.copy(layer)
            own._modules = {**layer._modules, "mlp": make(layer.mlp, contender)}
            forwards[contender] = partial(own, position_embeddings=rotations)
        yield steps(name, shape, layer, forwards, wall=True)
        again = {n: partial(checkpoint, f, use_reentrant=False) for n, f in forwards.items()}
        yield steps("the same, checkpointed", shape, layer, dict(again), wall=True)
