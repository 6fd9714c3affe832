"""Times and memory of Llama-3-8B's layers, with each contender's MLP."""

from __future__ import annotations

import copy
import gc
import random
import statistics
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Callable

import torch
from liger_kernel.transformers.swiglu import LigerSwiGLUMLP
from liger_kernel.transformers.tiled_mlp import LigerTiledSwiGLUMLP
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import LlamaConfig, LlamaForCausalLM

from examples.fuse_llama import bytes_kept
from tests.oracles import fa

from .speed import randn
from .timing import interleaved, peak_bytes, wall_time, whole_peak

Row = dict[str, Any]
Variant = Callable[[Any, str], nn.Module]

TOKENS, HIDDEN, WIDE, STRIDE = 8192, 4096, 14336, 256
GENERATIONS, NEW_TOKENS = 8, 61
PEERS = ("eager", "ours", "Liger", "compile")
CONTENDERS = (*PEERS, "cache", "ours, compile")


def llama(layers: int, hidden: int = HIDDEN, wide: int = WIDE) -> Any:
    """With random weights."""
    config = LlamaConfig(
        vocab_size=128256,
        hidden_size=hidden,
        intermediate_size=wide,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=2**17,
    )
    with torch.device("cuda"):
        return LlamaForCausalLM._from_config(config, dtype=torch.bfloat16)


def on_the_same_weights(module: Any) -> Any:
    """A copy that shares no module, since `fuse` changes the LoRA layers too."""
    return copy.deepcopy(module, {id(parameter): parameter for parameter in module.parameters()})


def variant(mlp: Any, name: str) -> nn.Module:
    """A contender's MLP, on the same weights."""
    if "Liger" in name:
        with torch.device("meta"):
            own = (LigerTiledSwiGLUMLP if "tiled" in name else LigerSwiGLUMLP)(mlp.config)
        own.gate_proj, own.up_proj, own.down_proj = mlp.gate_proj, mlp.up_proj, mlp.down_proj
        return own
    own = on_the_same_weights(mlp)
    fusing = name not in ("eager", "compile")
    if fusing and not fa.fuse(own, keep={"cache": "fp8", "input": "input"}.get(name)).fused:
        raise RuntimeError("fuse skipped the MLP")
    if "compile" in name:
        own.compile(fullgraph=True)
    return own


def switch(model: Any, names: Sequence[str], make: Variant = variant) -> Callable[[str], None]:
    """A function that gives every layer a contender's MLP."""
    torch.compiler.reset()
    layers = model.model.layers
    variants = {name: [make(layer.mlp, name) for layer in layers] for name in names}

    def use(name: str) -> None:
        for layer, mlp in zip(layers, variants[name]):
            layer._modules["mlp"] = mlp

    return use


def layer() -> Iterator[Row]:
    model = llama(1).train()
    use, block = switch(model, CONTENDERS), model.model.layers[0]
    x, grad = randn(1, TOKENS, HIDDEN).requires_grad_(), randn(1, TOKENS, HIDDEN)
    rotations = model.model.rotary_emb(x, torch.arange(TOKENS, device="cuda")[None])
    decoder = partial(block, x, position_embeddings=rotations)
    scopes: dict[str, Callable[[], Tensor]] = {
        "a decoder layer": decoder,
        "the same, checkpointed": lambda: checkpoint(
            block, x, position_embeddings=rotations, use_reentrant=False
        ),
    }

    def step(name: str, forward: Callable[[], Tensor]) -> None:
        use(name)
        torch.autograd.grad(forward(), [x, *block.parameters()], grad, allow_unused=True)

    for scope, forward in scopes.items():
        steps = {name: partial(step, name, forward) for name in CONTENDERS}
        times = interleaved({name: wall_time(call, calls=2) for name, call in steps.items()}, 30)
        row: Row = {"scope": scope}
        for name, call in steps.items():
            peak = peak_bytes(call)
            row[name] = [times[name], bytes_kept(forward, block), peak]
        yield row


def longest(step: Callable[[int], None]) -> int:
    """The most tokens, in multiples of STRIDE, for which a step does not run out of memory."""

    def fits(tokens: int) -> bool:
        gc.collect()
        torch.cuda.empty_cache()
        try:
            step(tokens)
        except torch.OutOfMemoryError:
            return False
        return True

    small, large = (peak_bytes(partial(step, tokens)) for tokens in (TOKENS, 3 * TOKENS // 2))
    torch.cuda.empty_cache()
    spare, per_token = torch.cuda.mem_get_info()[0] - small, (large - small) / (TOKENS // 2)
    tokens = int(TOKENS + spare / per_token) // STRIDE * STRIDE  # A guess, to start from.
    if fits(tokens):
        while fits(tokens + STRIDE):
            tokens += STRIDE
        return tokens
    while not fits(tokens := tokens - STRIDE):
        pass
    return tokens


def generation() -> Iterator[Row]:
    for label, sizes in ("1B", (16, 2048, 8192)), ("8B", (32, HIDDEN, WIDE)):
        model = llama(*sizes).eval()
        use = switch(model, PEERS)
        yield {"what": f"`generate` on {label}, ms per token"} | per_token(model, use)

    def answer_long_prompt(name: str) -> None:
        """With the last model, which is the largest."""
        use(name)
        prompt = torch.randint(1000, (1, TOKENS), device="cuda")
        model.generate(prompt, min_new_tokens=4, max_new_tokens=4, pad_token_id=0)

    peaks = {name: whole_peak(partial(answer_long_prompt, name)) / 1e9 for name in PEERS}
    yield {"what": f"peak GB on {label}, with a prompt of {TOKENS:,} tokens"} | peaks


def per_token(model: Any, use: Callable[[str], None]) -> dict[str, float]:
    """The contenders take turns token by token, because the host's speed swings within a second."""
    prompt = torch.randint(1000, (1, 8), device="cuda")
    samples: dict[str, list[float]] = {name: [] for name in PEERS}
    shuffler, rounds = random.Random(0), range(GENERATIONS * NEW_TOKENS)
    names = (name for _ in rounds for name in shuffler.sample(list(samples), len(samples)))
    started: list[tuple[str, float]] = []

    def between_tokens(tokens: Tensor, scores: Tensor) -> Tensor:
        torch.cuda.synchronize()
        if started:
            name, start = started.pop()
            samples[name].append(1e3 * (time.perf_counter() - start))
        use(name := next(names))
        started.append((name, time.perf_counter()))
        return scores

    for _ in range(GENERATIONS):
        started.clear()
        new = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        model.generate(prompt, logits_processor=[between_tokens], pad_token_id=0, **new)
    return {name: statistics.median(times) for name, times in samples.items()}


def capacity() -> Iterator[Row]:
    model = llama(32)
    use = switch(model, CONTENDERS)

    def step(name: str, tokens: int) -> None:
        use(name)
        body = model.model.train()
        out = body(inputs_embeds=randn(1, tokens, HIDDEN), use_cache=False).last_hidden_state
        torch.autograd.grad(out, list(body.layers.parameters()), torch.ones_like(out))

    peaks = {n: whole_peak(partial(step, n, TOKENS)) / 1e9 for n in CONTENDERS}
    yield {"what": f"peak GB at {TOKENS:,} tokens"} | peaks
    yield {"what": "longest sequence"} | {n: longest(partial(step, n)) for n in CONTENDERS}
