"""Train a small transformers Llama as it is and after `fuse`: first with LoRA, and then in full."""

from __future__ import annotations

import gc
import statistics
import time
from typing import Any, Callable, NamedTuple

import torch
from kernels import get_kernel
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
SEQUENCES, LENGTH, WIDTH = (32, 1024, 1024) if ON_GPU else (8, 64, 64)
LAYERS, VOCABULARY, STEPS = 4, 64, 30
MIB = 2**20
CPU_NOTE = """\
This ran on the CPU, where the package uses plain PyTorch. It shows what is fused, that the losses
agree, and how much less backward keeps. It cannot show the speed or the peak memory: those need
the kernels, and so a GPU."""


class Run(NamedTuple):
    losses: list[float]
    step_ms: float
    kept_mib: float


def loss_on_new_batch(model: nn.Module) -> Tensor:
    """The task: count upwards from a random token."""
    starts = torch.randint(VOCABULARY, (SEQUENCES, 1), device=DEVICE)
    tokens = (starts + torch.arange(LENGTH, device=DEVICE)) % VOCABULARY
    # LoRA's adapters are float32, and as in transformers' Trainer they run under autocast.
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=ON_GPU):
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


def llama(with_lora: bool) -> nn.Module:
    torch.manual_seed(0)  # Both runs get the same weights, and then the same batches.
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=WIDTH * 7 // 2,
        num_hidden_layers=LAYERS,
        num_attention_heads=8,
        use_cache=False,
    )
    model = LlamaForCausalLM(config).to(DEVICE, torch.bfloat16 if ON_GPU else torch.float32)
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    return get_peft_model(model, lora) if with_lora else model


def train(model: nn.Module) -> Run:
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


def figures(fa: Any, with_lora: bool, fusing: bool) -> dict[str, float]:
    """One run's row of the table. The CPU's times would say nothing about the kernels."""
    gc.collect()  # The last run's model must not count towards this one's peak.
    model = llama(with_lora)
    if fusing:
        print(fa.fuse(model), flush=True)  # This line is the only difference.
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    run = train(model)
    row = {"first loss": run.losses[0], "last loss": run.losses[-1], "MiB kept": run.kept_mib}
    if ON_GPU:
        row |= {"peak MiB": torch.cuda.max_memory_allocated() / MIB, "ms/step": run.step_ms}
    return row


def compare(fa: Any, with_lora: bool) -> None:
    plain, fused = (figures(fa, with_lora, fusing) for fusing in (False, True))
    print(f"\n{'':8}" + "".join(f"{column:>12}" for column in plain))
    for name, row in ("plain", plain), ("fused", fused):
        print(f"{name:8}" + "".join(f"{figure:12.5g}" for figure in row.values()))
    share = {column: fused[column] / plain[column] for column in plain}
    print(f"\nThe fused model keeps {1 - share['MiB kept']:.0%} less for backward.")
    if ON_GPU:
        speed, saving = 1 / share["ms/step"], 1 - share["peak MiB"]
        print(f"It trains at {speed:.2f}× the speed, and peaks {saving:.0%} lower.")


def main() -> None:
    fa = get_kernel("org/fused-activations", version=1, trust_remote_code=True)
    print(f"device:  {torch.cuda.get_device_name() if ON_GPU else 'CPU'}")
    print(f"backend: {fa.backend(torch.empty(0, device=DEVICE))}")
    print(f"model:   {LAYERS} layers of {WIDTH}, {STEPS} steps of {SEQUENCES * LENGTH} tokens")
    for title, with_lora in ("Fine-tuning with LoRA", True), ("Full training", False):
        print(f"\n== {title} ==\n", flush=True)
        compare(fa, with_lora)
    if not ON_GPU:
        print(f"\n{CPU_NOTE}")


if __name__ == "__main__":
    main()
