"""A child, or a hook on it, may change whatever the fused module goes on to read."""

import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from kinds import with_lora
from support import DEVICE, compiled, fa, stops_fusing
from twins import MLP, WIDTH, example, step, twins, wide_tensors, with_forward

pytestmark = stops_fusing
SHIFT = 0.0


def made():
    """The module, and a function that sets a variable of its forward's closure."""
    factor = 1.0

    def forward(self, x):
        early = x * self.scale
        gate = self.gate_proj(early)
        hidden = self.function(self.act_fn(gate)) * self.up_proj(x)
        if hidden.dtype == torch.float32:
            x = -x
        out = self.drop(self.down_proj(hidden)) * self.scale * factor + SHIFT
        return out + x if getattr(self, "residual", False) else out

    def set_factor(value):
        nonlocal factor
        factor = value

    attributes = {"act_fn": nn.LeakyReLU(0.1), "function": lambda x: x, "drop": nn.Dropout(0.0)}
    return with_forward(forward, MLP, scale=1.0, **attributes), set_factor


def other_layer(*sizes):
    torch.manual_seed(5)
    return nn.Linear(*sizes).to(DEVICE, torch.float64)


CHANGES = {
    "a setting": lambda m: setattr(m, "scale", 3.0),
    "a new attribute": lambda m: setattr(m, "residual", True),
    "a global": lambda m: setattr(sys.modules[__name__], "SHIFT", 2.0),
    "the closure": lambda m: m.set_factor(4.0),
    "the activation": lambda m: setattr(m, "act_fn", nn.Mish()),
    "its setting": lambda m: setattr(m.act_fn, "negative_slope", 0.5),
    "its hooks": lambda m: m.act_fn.register_forward_hook(lambda *call: call[-1] + 1),
    "a function": lambda m: setattr(m, "function", F.softsign),
    "dropout": lambda m: setattr(m.drop, "p", 0.5),
    "up": lambda m: setattr(m, "up_proj", other_layer(4, WIDTH)),
    "down": lambda m: setattr(m, "down_proj", other_layer(WIDTH, 4)),
}


def results(change, hooked, fuses, adapts=False):
    """Of three steps. The hook acts in the second."""
    torch.manual_seed(0)
    (module, set_factor), calls = made(), []
    module.set_factor = set_factor
    if adapts:
        with_lora(module, targets=["gate_proj", "down_proj"])

    def hook(*_):
        while calls:
            calls.pop()(module)

    getattr(module, hooked).register_forward_hook(hook)
    if fuses:
        assert fa.fuse(module).fused[0] == ""
    x, steps = example(), []
    for index in range(3):
        calls += [change] * (index == 1)
        torch.manual_seed(index)
        out = module(leaf := x.clone().requires_grad_())
        steps += [out, torch.autograd.grad(out.sin().sum(), leaf)]
    sys.modules[__name__].SHIFT = 0.0
    return steps


@pytest.mark.parametrize("adapts", [False, True], ids=["plain", "LoRA"])
@pytest.mark.parametrize("hooked", ["gate_proj", "up_proj", "down_proj"])
@pytest.mark.parametrize("change", CHANGES)
def test_each_read_sees_what_it_would_have(change, hooked, adapts):
    run = partial(results, CHANGES[change], hooked, adapts=adapts)
    torch.testing.assert_close(run(fuses=True), run(fuses=False))


class Scaled(MLP):
    scale = 1.0

    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x)) * self.scale


def with_hook(module, hook):
    module.gate_proj.register_forward_hook(lambda *_: hook(module))
    return module


WAYS = {
    "checkpointed": lambda module: partial(checkpoint, module, use_reentrant=False),
    "compiled": lambda module: torch.compiler.reset() or torch.compile(module, backend="aot_eager"),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_change_under_a_checkpoint_or_the_compiler(way):
    def change(module):
        module.scale = 2.0

    x, modules = example(), twins(Scaled())
    actual, expected = (step(with_hook(m, change), x, WAYS[way](m)) for m in modules)
    torch.testing.assert_close(actual, expected)


def test_a_child_that_was_read_before_its_replacement_still_runs():
    def change(module):
        module.act_fn, module.down_proj = nn.Tanh(), other_layer(WIDTH, 4)

    x = example()
    torch.testing.assert_close(*(with_hook(module, change)(x) for module in twins(Scaled())))


def test_a_hook_that_changes_nothing_costs_no_fusing():
    fused, plain = (with_hook(module, lambda module: None) for module in twins(Scaled()))
    assert wide_tensors(fused) == 2
    x = example()
    torch.testing.assert_close(step(fused, x, compiled(fused, backend="aot_eager")), step(plain, x))


def test_a_change_to_code_that_cannot_be_followed_is_an_error():
    def looping(x):
        while x.sum() > 1:
            x = x.sin()
        return x

    with pytest.raises(
        RuntimeError, match="changed a fused Custom during its call.*has a while loop"
    ):
        results(lambda module: setattr(module, "function", looping), "gate_proj", True)
