"""Train one small transformers Llama twice: as it is, and after `fuse`."""

from __future__ import annotations

import copy
import statistics
import time
from typing import Callable, NamedTuple

import torch
from kernels import get_kernel
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
SEQUENCES, LENGTH, WIDTH = (32, 1024, 1024) if ON_GPU else (8, 64, 64)
LAYERS, VOCABULARY, STEPS = 4, 64, 30
MIB = 2**20


class Run(NamedTuple):
    losses: list[float]
    step_ms: float
    kept_mib: float


def loss_on_new_batch(model: nn.Module) -> Tensor:
    """The task: count upwards from a random token."""
    starts = torch.randint(VOCABULARY, (SEQUENCES, 1), device=DEVICE)
    tokens = (starts + torch.arange(LENGTH, device=DEVICE)) % VOCABULARY
    return model(tokens, labels=tokens).loss


def bytes_kept(forward: Callable[[], object], module: nn.Module) -> int:
    """What autograd saves for backward, other than the module's parameters."""
    storages = {}

    def note(x: Tensor) -> Tensor:
        storages[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        forward()
    parameters = {x.untyped_storage().data_ptr() for x in module.parameters()}
    return sum(size for address, size in storages.items() if address not in parameters)


def train(model: nn.Module) -> Run:
    torch.manual_seed(0)  # Both runs get the same batches.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05 / WIDTH)
    losses, seconds = [], []
    for _ in range(STEPS):
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = loss_on_new_batch(model)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())  # Waits for the GPU.
        seconds.append(time.perf_counter() - start)
    kept = bytes_kept(lambda: loss_on_new_batch(model), model)
    return Run(losses, 1e3 * statistics.median(seconds), kept / MIB)


def main() -> None:
    fa = get_kernel("org/fused-activations", version=1, trust_remote_code=True)
    print(f"device:  {torch.cuda.get_device_name() if ON_GPU else 'CPU'}")
    print(f"backend: {fa.backend(torch.empty(0, device=DEVICE))}")
    print(f"model:   {LAYERS} layers of {WIDTH}, {STEPS} steps of {SEQUENCES * LENGTH} tokens\n")

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=WIDTH * 7 // 2,
        num_hidden_layers=LAYERS,
        num_attention_heads=8,
        use_cache=False,
    )
    plain = LlamaForCausalLM(config).to(DEVICE, torch.bfloat16 if ON_GPU else torch.float32)
    fused = copy.deepcopy(plain)
    print(fa.fuse(fused))

    print(f"\n{'':8}{'first loss':>12}{'last loss':>12}{'ms/step':>10}{'MiB for backward':>18}")
    runs = []
    for name, model in ("plain", plain), ("fused", fused):
        runs.append(run := train(model))
        losses = f"{run.losses[0]:12.4f}{run.losses[-1]:12.4f}"
        print(f"{name:8}{losses}{run.step_ms:10.1f}{run.kept_mib:18.1f}", flush=True)
    print(f"\nFusing keeps {1 - runs[1].kept_mib / runs[0].kept_mib:.0%} less for backward.")


if __name__ == "__main__":
    main()
