"""A small gated MLP, and comparisons of a fused module with its unfused twin."""

import copy

import torch
from torch import nn

from support import DEVICE, bytes_of, fa, randn, tensors_kept

WIDTH = 32


class MLP(nn.Module):
    def __init__(self, act=None):
        super().__init__()
        self.gate_proj, self.up_proj = nn.Linear(4, WIDTH), nn.Linear(4, WIDTH)
        self.act_fn, self.down_proj = act or nn.SiLU(), nn.Linear(WIDTH, 4)
        self.to(DEVICE, torch.float64)

    def forward(self, hidden_states):
        gate, up = self.gate_proj(hidden_states), self.up_proj(hidden_states)
        return self.down_proj(self.act_fn(gate) * up)


def with_forward(forward, base=nn.Module, **attributes):
    module = type("Custom", (base,), {"forward": forward})()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def twins(module, **options):
    """The module fused, and an unfused copy."""
    plain = copy.deepcopy(module)
    fa.fuse(module, **options)
    return module, plain


def example(*shape):
    return 2 * randn(*(shape or (5, 4)), dtype=torch.float64)


def step(module, x, call=None):
    """The result, each gradient, the result without gradients, and the next random number."""
    torch.manual_seed(1)
    x = x.clone().requires_grad_()
    call = module if call is None else call
    out = call(x * 1)
    sources = [x, *(p for p in module.parameters() if p.requires_grad)]
    grads = torch.autograd.grad(out.sin().sum(), sources, materialize_grads=True)
    with torch.no_grad():
        return [out.detach(), *grads, call(x * 1), randn()]


def assert_alike(fused, plain, x=None):
    x = example() if x is None else x
    torch.testing.assert_close(step(fused, x), step(plain, x), rtol=1e-7, atol=1e-7)


def wide_tensors(module, x=None, width=WIDTH):
    """How many tokens×width tensors backward keeps."""
    x = (example() if x is None else x).requires_grad_()
    with tensors_kept() as kept:
        module(x)
    own = [x, *module.parameters()]
    return (bytes_of(kept + own) - bytes_of(own)) / (x[..., 0].nbytes * width)
