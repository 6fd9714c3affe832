"""For `kernels benchmark`, which gets this file alone. The docs' figures come from the others."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from kernels.benchmark import Benchmark
from torch import Tensor


class Gated(Benchmark):
    """At Llama-3-8B's width. Inputs under 1 keep rounding within the runner's absolute 0.01."""

    seed = 0

    def setup(self, tokens: int | None = None) -> None:
        shape = tokens or (64 if self.device == "cpu" else 8192), 14336
        self.gate, self.up = 2 * torch.rand(2, *shape, device=self.device, dtype=torch.float16) - 1

    def benchmark_swiglu(self) -> None:
        self.out = self.kernel.silu_mul(self.gate, self.up)

    def verify_swiglu(self) -> Tensor:
        return F.silu(self.gate) * self.up

    def benchmark_geglu(self) -> None:
        self.out = self.kernel.gelu_mul(self.gate, self.up)

    def verify_geglu(self) -> Tensor:
        return F.gelu(self.gate, approximate="tanh") * self.up

    def setup_one_token(self) -> None:
        self.setup(tokens=1)

    benchmark_one_token, verify_one_token = benchmark_swiglu, verify_swiglu
