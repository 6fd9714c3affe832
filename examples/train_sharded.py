"""Train one small Llama across processes twice: as it is, and after `fuse`.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/train_sharded.py --parallel fsdp
"""

from __future__ import annotations

import argparse
import os
from typing import Any

import torch
import torch.distributed as dist
from kernels import get_kernel
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import LlamaConfig, LlamaForCausalLM

PARALLEL = ("ddp", "fsdp", "tp")
VOCABULARY, WIDTH = 64, 64


def llama(device: str) -> Any:
    torch.manual_seed(0)  # Every rank starts from the same weights.
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=4 * WIDTH,
        num_hidden_layers=2,
        num_attention_heads=4,
        initializer_range=0.2,
        use_cache=False,
    )
    return LlamaForCausalLM(config).to(device)


def distributed(model: Any, mlps: list[nn.Module], parallel: str, mesh: DeviceMesh) -> Any:
    """Nothing here knows about fusing, which may come before or after."""
    if parallel == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    for mlp in mlps:
        if parallel == "fsdp":
            fully_shard(mlp, mesh=mesh)
        else:
            columns, rows = ColwiseParallel(), RowwiseParallel()
            parallelize_module(
                mlp, mesh, {"gate_proj": columns, "up_proj": columns, "down_proj": rows}
            )
    return fully_shard(model, mesh=mesh) if parallel == "fsdp" else model


def train(model: Any, parallel: str, mesh: DeviceMesh, steps: int) -> list[float]:
    """The task: count upwards from a random token."""
    model = distributed(model, [layer.mlp for layer in model.model.layers], parallel, mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    # Tensor parallelism shares a batch.
    torch.manual_seed(0 if parallel == "tp" else dist.get_rank())
    losses = []
    for _ in range(steps):
        counts = torch.randint(VOCABULARY, (4, 1)) + torch.arange(16)
        tokens = (counts % VOCABULARY).to(mesh.device_type)
        optimizer.zero_grad()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parallel", choices=PARALLEL, default="fsdp")
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun")
    fa = get_kernel("org/fused-activations", version=1, trust_remote_code=True)

    device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(device, (dist.get_world_size(),))

    plain, fused = llama(device), llama(device)
    report = fa.fuse(fused)
    runs = [train(model, options.parallel, mesh, options.steps) for model in (plain, fused)]
    if dist.get_rank() == 0:
        print(f"{options.parallel} on {mesh.size()} × {device}\n{report}\n")
        print("step     plain     fused")
        for step, losses in enumerate(zip(*runs)):
            print(f"{step:4}{losses[0]:10.4f}{losses[1]:10.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
