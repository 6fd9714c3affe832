"""Times and memory of transformers' experts: trained in full, with LoRA, and stored in 4 bits."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from bitsandbytes.nn.parametrize import replace_parameter_4bit
from bitsandbytes.optim import AdamW8bit
from peft import LoraConfig, get_peft_model
from torch import Tensor

from tests.oracles import fa

from . import MEASURES_SONIC_MOE
from .finetuning import BLOCKS, block, block_variant, in_4_bits, qwen, steps
from .floor import ROUTES
from .models import PEERS, Row, on_the_same_weights
from .serving import captured
from .speed import randn
from .timing import always, free_memory, gpu_time, interleaved, wall_time, whole_peak
from .whole_models import forward_and_backward, optimizer_steps

QWEN = "Qwen3-30B-A3B"
WEIGHTS = ("gate_up_proj", "down_proj")


def with_expert_lora(model: Any, rank: int = 16) -> Any:
    """Float32 adapters on the experts, and on any attention."""
    paths = [path for path, _ in model.named_modules() if path.endswith("experts")]
    config = LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        target_modules=[f"{name}_proj" for name in "qkvo" if hasattr(model, "lm_head")],
        target_parameters=[f"{path}.{name}" for path in paths for name in WEIGHTS],
    )
    adapted = get_peft_model(model, config)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data = 0.02 * torch.randn_like(parameter, dtype=torch.float32)
    return adapted.train()


def with_sonic_moe(module: Any) -> Any:
    """The block with SonicMoE's experts, on the same weights and after the same router."""
    from sonicmoe import moe_general_routing_inputs
    from sonicmoe.enums import ActivationType

    own = on_the_same_weights(module)

    def forward(x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        up, down = [getattr(own.experts, name).permute(1, 2, 0) for name in WEIGHTS]
        tokens = torch.arange(index.numel(), dtype=torch.int32, device="cuda") // index.shape[1]
        routing = weights.flatten(), tokens, index.flatten().int()
        stream, gate = torch.cuda.current_stream().cuda_stream, ActivationType.SWIGLU
        others = up, None, down, None, own.experts.num_experts, stream, gate
        return moe_general_routing_inputs(x, *routing, *others, concat_layout=True)[0]

    own.experts.forward = forward
    return own


def experts() -> Iterator[Row]:
    """Wall time, because Liger's experts wait for the GPU. Neither peer has gpt-oss's gate."""
    for name, (_, _, tokens) in BLOCKS.items():
        torch.compiler.reset()
        module = block(name)
        names = [n for n in PEERS if name == QWEN or n != "Liger"]
        forwards = {n: block_variant(module, n) for n in names}
        if name == QWEN and MEASURES_SONIC_MOE:
            forwards["SonicMoE"] = with_sonic_moe(module)
        yield steps(name, (tokens, module.experts.config.hidden_size), module, forwards, wall=True)


def expert_jobs() -> Iterator[Row]:
    """Each route has its own turns with eager, since the two cannot be bound at once."""
    jobs = [("LoRA", tokens) for tokens in (2048, 4096, 16384)]
    jobs += [("full training", tokens) for tokens in (2048, 16384)]
    modules = {"LoRA": with_expert_lora(block(QWEN)).get_base_model(), "full training": block(QWEN)}
    rows: list[Row] = [{"case": job, "tokens": tokens} for job, tokens in jobs]
    for route, context in ROUTES.items():
        with context():
            for row in rows:
                module = modules[row["case"]]
                forwards = {name: block_variant(module, name) for name in ("eager", "ours")}
                found = steps("", (row["tokens"], 2048), module, forwards, wall=True)
                row[route] = [found["eager"], found["ours"]]
    yield from rows


def checkpointed_experts() -> Iterator[Row]:
    model = with_expert_lora(qwen(8)).get_base_model()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    rows: list[Row] = [{"case": "LoRA", "tokens": tokens} for tokens in (2048, 8192)]
    for route, context in ROUTES.items():
        with context():
            models = {"eager": model, "ours": on_the_same_weights(model)}
            if (report := fa.fuse(models["ours"])).skipped:
                raise RuntimeError(f"fuse skipped something: {report}")
            backwards = {
                n: partial(forward_and_backward, m, autocasts=True) for n, m in models.items()
            }
            for row in rows:
                found = optimizer_steps(model, row["tokens"], backwards, 9)
                row[route] = [found["eager"], found["ours"]]
    yield from rows


def experts_in_4_bits() -> Iterator[Row]:
    """All 48 layers, on 2,048 tokens. The peak is the whole process's, in torch's allocator."""
    base = qwen(48)
    for layer in base.model.layers:
        in_4_bits(layer.self_attn)
        for name in WEIGHTS:
            replace_parameter_4bit(layer.mlp.experts, name, compress_statistics=True)
    base.is_loaded_in_4bit = True
    base.gradient_checkpointing_enable({"use_reentrant": False})
    optimizers = {"AdamW": partial(torch.optim.AdamW, fused=True), "8-bit AdamW": AdamW8bit}
    for rank, name in (8, "8-bit AdamW"), (8, "AdamW"), (16, "8-bit AdamW"):
        model = with_expert_lora(base, rank)
        if (report := fa.fuse(model)).skipped:
            raise RuntimeError(f"fuse skipped something: {report}")
        yield {"rank": rank, "optimiser": name} | tuning_step(model, optimizers[name])
        base = model.unload()
        del model


def tuning_step(model: Any, make_optimizer: Any) -> Row:
    optimizer = make_optimizer([each for each in model.parameters() if each.requires_grad], lr=1e-5)
    tokens = torch.randint(model.config.vocab_size, (1, 2048), device="cuda")

    def step() -> None:
        forward_and_backward(model, tokens, autocasts=True)
        optimizer.step()
        optimizer.zero_grad()

    free_memory()
    return {"peak": whole_peak(step), "time": interleaved({"": wall_time(step, 1)}, 3)[""]}


@torch.no_grad()
def experts_decoding() -> Iterator[Row]:
    """A graph holds 16 calls with different choices, so that the weights do not stay in L2."""
    for name in BLOCKS:
        module = block(name)
        contenders = {
            n: block_variant(module, n).experts for n in ("ours", "grouped_mm", "batched_mm")
        }
        contenders["batched_mm"].config._experts_implementation = "batched_mm"
        config = module.experts.config
        for tokens in 1, 4, 16:
            scores = randn(16, tokens, module.experts.num_experts).softmax(-1)
            weights, indices = scores.topk(config.num_experts_per_tok)
            inputs = list(zip(randn(16, tokens, config.hidden_size), indices, weights))
            graphs = {n: captured([partial(m, *x) for x in inputs]) for n, m in contenders.items()}
            times = interleaved({n: gpu_time(always(graph), 1) for n, graph in graphs.items()}, 10)
            yield {"case": name, "tokens": tokens} | {n: t / 16 for n, t in times.items()}
