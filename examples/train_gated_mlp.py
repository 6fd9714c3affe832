"""Train one small gated-MLP model twice, with plain PyTorch and with fused-activations."""

from __future__ import annotations

import statistics
import time
from typing import Callable, NamedTuple

import torch
import torch.nn.functional as F
from kernels import get_kernel
from torch import Tensor, nn

Gate = Callable[[Tensor, Tensor], Tensor]

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
TOKENS, WIDTH, HIDDEN = (32768, 512, 2048) if ON_GPU else (1024, 64, 256)
BLOCKS, STEPS = 4, 100
MIB = 2**20


class Block(nn.Module):
    def __init__(self, gate: Gate) -> None:
        super().__init__()
        self.gate = gate
        self.gate_proj = nn.Linear(WIDTH, HIDDEN, bias=False)
        self.up_proj = nn.Linear(WIDTH, HIDDEN, bias=False)
        self.down_proj = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down_proj(self.gate(self.gate_proj(x), self.up_proj(x)))


class Run(NamedTuple):
    losses: list[float]
    step_ms: float
    kept_mib: float


def loss_on_new_batch(model: nn.Module) -> Tensor:
    """The task: add to each feature the product of its two neighbours."""
    x = torch.randn(TOKENS, WIDTH, device=DEVICE)
    with torch.autocast("cuda", torch.bfloat16, enabled=ON_GPU):
        return F.mse_loss(model(x), x + x.roll(1, -1) * x.roll(-1, -1))


def bytes_kept_for_backward(model: nn.Module) -> int:
    storages = {}

    def note(x: Tensor) -> Tensor:
        storages[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        loss_on_new_batch(model)
    return sum(storages.values())


def train(gate: Gate) -> Run:
    torch.manual_seed(0)  # Both runs get the same weights and the same batches.
    model = nn.Sequential(*(Block(gate) for _ in range(BLOCKS))).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.25 / WIDTH)
    losses, seconds = [], []
    for _ in range(STEPS):
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = loss_on_new_batch(model)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())  # Waits for the GPU.
        seconds.append(time.perf_counter() - start)
    return Run(losses, 1e3 * statistics.median(seconds), bytes_kept_for_backward(model) / MIB)


def main() -> None:
    fa = get_kernel("org/fused-activations", version=1, trust_remote_code=True)
    print(f"device:  {torch.cuda.get_device_name() if ON_GPU else 'CPU'}")
    print(f"backend: {fa.backend(torch.empty(0, device=DEVICE))}")
    print(f"model:   {BLOCKS} blocks of {WIDTH} x {HIDDEN}, {STEPS} steps of {TOKENS} tokens\n")
    heading = f"{'':18}{'first loss':>12}{'last loss':>12}{'ms/step':>10}{'MiB for backward':>18}"
    print(heading + (f"{'peak MiB':>10}" if ON_GPU else ""), flush=True)

    gates: dict[str, Gate] = {
        "plain PyTorch": lambda gate, up: F.silu(gate) * up,
        "fused-activations": fa.silu_mul,
    }
    for name, gate in gates.items():
        run = train(gate)
        row = f"{name:18}{run.losses[0]:12.5f}{run.losses[-1]:12.5f}"
        row += f"{run.step_ms:10.2f}{run.kept_mib:18.1f}"
        if ON_GPU:
            row += f"{torch.cuda.max_memory_allocated() / MIB:10.0f}"
            torch.cuda.reset_peak_memory_stats()
        print(row, flush=True)


if __name__ == "__main__":
    main()
