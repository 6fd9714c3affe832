"""The subset that kernel-builder runs. It may use only torch, kernels, pytest and the build."""

import importlib
import os
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from kernels import Mode, get_kernel, kernelize, use_kernel_mapping
from torch import nn

pytestmark = pytest.mark.kernels_ci

fa = get_kernel(os.environ["LOCAL_KERNELS"].partition("=")[0], version=1, trust_remote_code=True)
DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


class MLP(nn.Module):
    kernel_layer_name = "GatedMLP"

    def __init__(self):
        super().__init__()
        self.gate_proj, self.up_proj = nn.Linear(8, 24), nn.Linear(8, 24)
        self.down_proj, self.act_fn = nn.Linear(24, 8), nn.GELU()

    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


def test_the_variant_is_this_torchs_and_a_gpu_gets_the_kernels():
    toolkits = {"cuda": torch.version.cuda, "rocm": torch.version.hip, "xpu": torch.version.xpu}
    for name, version in toolkits.items():
        assert (Path(fa.__file__).parent.name == f"torch-{name}") == bool(version)
    expected = {"cuda": "triton", "xpu": "triton", "npu": "npu"}.get(DEVICE.type, "torch")
    assert fa.backend(torch.empty(0, device=DEVICE)) == expected


def test_the_self_check():
    assert importlib.import_module(f"{fa.__name__}.__main__").main() == 0


@pytest.mark.parametrize(
    "layout, expected",
    [("gate_first", 1.4621172), ("gate_last", 1.7615942), ("interleaved", 1.4621172)],
)
def test_packed(layout, expected):
    x = torch.tensor([[1.0, 2.0]], device=DEVICE)
    assert fa.gated_packed(x, layout=layout).item() == pytest.approx(expected)


@pytest.mark.parametrize("way", ["fuse", "kernelize"])
def test_an_mlp_trains_as_before(way):
    mlp, x = MLP().to(DEVICE), torch.randn(5, 8, device=DEVICE)
    expected = torch.autograd.grad(mlp(x).square().sum(), list(mlp.parameters()))
    if way == "fuse":
        assert fa.fuse(mlp).fused == [""]
    else:
        with use_kernel_mapping(fa.kernel_mapping()):
            kernelize(mlp, mode=Mode.TRAINING)
    out = mlp(x)
    assert type(out.grad_fn).__name__ == "FusedBackward"
    torch.testing.assert_close(
        torch.autograd.grad(out.square().sum(), list(mlp.parameters())), expected
    )


def test_the_laplacian_of_tanh():
    x = torch.randn(4, 1, device=DEVICE)
    torch.testing.assert_close(fa.laplacian(nn.Tanh(), x)[2], -2 * x.tanh() / x.cosh() ** 2)


def test_it_compiles_as_one_graph():
    gate, up = torch.randn(2, 4, 8, device=DEVICE)
    compiled = torch.compile(fa.silu_mul, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(gate, up), F.silu(gate) * up)
