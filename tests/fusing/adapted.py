"""What the tests of LoRA share: base layers, switches, changes and measures of accuracy."""

from functools import partial

import pytest
import torch
from torch import nn

from reference import relative_error
from support import DEVICE, assert_identical, randn
from twins import MLP, example, step

peft = pytest.importorskip("peft")


def set_adapters(names):
    return lambda layer: layer.set_adapter(names)


SWITCHES = {
    "several": set_adapters(["default", "other"]),
    "changed": set_adapters("other"),
    "eval": nn.Module.eval,
    "rescaled": lambda layer: layer.scale_layer(0.5),
    "disabled": lambda layer: layer.enable_adapters(False),
    "enabled": lambda layer: layer.enable_adapters(True),
    "merged": lambda layer: layer.merge(),
    "unmerged by the next call": lambda layer: layer.enable_adapters(False),
    "back": lambda layer: (
        layer.enable_adapters(True),
        layer.train(),
        layer.set_adapter("default"),
    ),
}


def varied_step(module, x):
    """Small outputs would all get a gradient near 1, and the errors would be too few to compare."""
    torch.manual_seed(2)
    signs = randn(*x.shape).sign()
    return step(module, x, lambda x: (out := module(x)) * signs.to(out.dtype))


def second_derivatives(module, x):
    torch.manual_seed(0)
    sources = [x.requires_grad_(), *(p for p in module.parameters() if p.requires_grad)]
    grads = torch.autograd.grad(module(x).sin().sum(), sources, create_graph=True)
    return torch.autograd.grad(sum(grad.square().sum() for grad in grads), sources)


def assert_as_accurate(actual, usual, exact):
    for ours, theirs, true in zip(actual[:-1], usual, exact):
        assert ours.dtype is theirs.dtype
        assert relative_error(ours, true) <= 1.5 * relative_error(theirs, true)
    assert_identical(actual[-1], usual[-1])  # This is the next random number.


class Sized(MLP):
    def __init__(self, hidden, width, bias=False):
        super().__init__()
        sizes = (hidden, width), (hidden, width), (width, hidden)
        self.gate_proj, self.up_proj, self.down_proj = (nn.Linear(*s, bias) for s in sizes)


LAYOUTS = {
    "transposed": lambda x: x.transpose(0, 1),
    "a transposed matrix": lambda x: x.flatten(0, 1).T.contiguous().T,
    "with gaps": lambda x: x[:, ::2],
    "expanded": lambda x: x[:1].expand(4, -1, -1),
    "misaligned": lambda x: x.flatten()[1:-3].view(-1, 4),
}


def with_torchao(module):
    quantization = pytest.importorskip("torchao.quantization")
    quantization.quantize_(module, quantization.Int8WeightOnlyConfig())
    for layer in (m for m in module.modules() if isinstance(m, nn.Linear)):
        layer.weight.requires_grad_(False)
    return module


def with_bitsandbytes(module, bits, make):
    for name, old in module.named_children():
        if isinstance(old, nn.Linear):
            new = make(old.in_features, old.out_features, old.bias is not None).to(old.weight.dtype)
            new.load_state_dict(old.cpu().state_dict())
            setattr(module, name, new.to(DEVICE))
    setattr(module, f"is_loaded_in_{bits}bit", True)
    return module


def in_4_bits(module, compute=torch.float32, **options):
    kind = pytest.importorskip("bitsandbytes").nn.Linear4bit
    options = {"compute_dtype": compute, "quant_type": "nf4", **options}
    return with_bitsandbytes(module, 4, partial(kind, **options))


def in_8_bits(module):
    kind = pytest.importorskip("bitsandbytes").nn.Linear8bitLt
    return with_bitsandbytes(module, 8, partial(kind, has_fp16_weights=False))


def with_hooked_bases(module):
    for layer in (child for child in module.children() if isinstance(child, nn.Linear)):
        layer.register_forward_hook(lambda module, inputs, out: out * 1.5)
    return module


BASES = {"torchao": with_torchao, "4 bits": in_4_bits, "8 bits": in_8_bits}
BASES["hooked"] = with_hooked_bases


def with_float32_adapters(module):
    """They are small too, so that a 16-bit result stays in range."""
    for parameter in (p for p in module.parameters() if p.requires_grad):
        parameter.data = parameter.data.float() / 8
    return module


def doubled(module, *args):
    return 2 * args[-1] if len(args) == 2 else 2 * args[0][0]


def subclassed(forward):
    def change(layer):
        layer.__class__ = type("Changed", (type(layer),), {"forward": forward})

    return change


Linear = peft.tuners.lora.Linear
CHANGES = {
    "a hook": lambda layer: layer.register_forward_hook(doubled),
    "a hook on A": lambda layer: layer.lora_A.default.register_forward_pre_hook(doubled),
    "a hook on B": lambda layer: layer.lora_B.default.register_forward_hook(doubled),
    "a hook on dropout": lambda layer: layer.lora_dropout.default.register_forward_hook(doubled),
    "another dropout": lambda layer: layer.lora_dropout.update({"default": nn.Tanh()}),
    "dropout of everything": lambda layer: layer.lora_dropout.update({"default": nn.Dropout(1)}),
    "a parametrised B": lambda layer: nn.utils.parametrizations.weight_norm(layer.lora_B.default),
    "a scaling per output": lambda layer: layer.scaling.update(default=example(layer.out_features)),
    "its own method": lambda layer: vars(layer).update(_cast_input_dtype=lambda x, dtype: 2 * x),
    "another formula": subclassed(lambda self, x: Linear.forward(self, x) * 1.001),
    "a clamp": subclassed(lambda self, x: Linear.forward(self, x).clamp(max=1000)),
    "a detached input": subclassed(lambda self, x: Linear.forward(self, x.detach()) + 0 * x.sum()),
    "an unknown switch": subclassed(
        lambda self, x: Linear.forward(self, x) * getattr(self, "gain", 1)
    ),
}
