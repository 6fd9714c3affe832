"""One small module of each kind that `fuse` takes whole, in float32 and for 16 features."""

import pytest
import torch
from torch import nn

from models import build
from support import DEVICE
from twins import MLP, with_forward

PROJECTIONS = ["gate_proj", "up_proj", "down_proj"]
IMPLEMENTATIONS = ["eager", "grouped_mm", "batched_mm"]
KINDS = ["gated", "not gated", "hooked", "LoRA", "LoRA with dropout", "LoRA on hooked layers"]
KINDS += ["LoRA layers", "LoRA layers with dropout on hooked layers"]
KINDS += ["mixtral eager", "gpt-oss eager", "mixtral grouped_mm", "mixtral grouped_mm LoRA"]


def with_lora(module, name="default", targets=PROJECTIONS, **options):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=targets, **{"r": 3, "lora_alpha": 5, **options})
    peft.inject_adapter_in_model(config, module, name)
    for path, parameter in module.named_parameters():
        if f".{name}." in path:
            nn.init.normal_(parameter, std=0.3)
    return module


def lora_layers(module):
    return [layer for layer in module.modules() if hasattr(layer, "lora_A")]


def experts_of(kind="mixtral", implementation="grouped_mm", **changes):
    model = build(kind, experts_implementation=implementation, num_hidden_layers=1, **changes)
    return model.model.layers[0].mlp.experts


def with_expert_lora(model, name="default", targets=("up_proj", "down_proj"), **options):
    """peft's LoRA on the experts' weights whose names end so, with equal adapters on every call."""
    peft = pytest.importorskip("peft")
    base = model.get_base_model() if isinstance(model, peft.PeftModel) else model
    names = [  # peft finds a parametrised weight only by its whole path.
        f"{path}.{name}"
        for path, module in base.named_modules()
        for name in ("gate_up_proj", "up_proj", "down_proj", "down_proj_bias")
        if path.endswith(".experts") and name.endswith(tuple(targets))
        if hasattr(module.get_base_layer() if hasattr(module, "lora_A") else module, name)
    ]
    config = peft.LoraConfig(
        target_modules=[], target_parameters=names, **{"r": 2, "lora_alpha": 5, **options}
    )
    if isinstance(model, peft.PeftModel):
        model.add_adapter(name, config)
    else:
        model = peft.get_peft_model(model, config, name)
    torch.manual_seed(len(name))
    for path, parameter in model.named_parameters():
        if f".{name}." in path:
            nn.init.normal_(parameter, std=0.3)
    return model


def not_gated(self, x):
    return self.down_proj(self.act_fn(self.up_proj(x)))


def not_an_mlp(self, x):
    return self.down_proj(self.gate_proj(x) + self.up_proj(x)) / 2


def built(kind):
    if kind == "mixtral grouped_mm LoRA":
        model = build("mixtral", experts_implementation="grouped_mm", num_hidden_layers=1)
        model = with_expert_lora(with_expert_lora(model, lora_alpha=1), "other", r=4)
        return model.base_model.model.model.layers[0].mlp.experts
    if kind.startswith(("mixtral", "gpt-oss")):
        return experts_of(*kind.split())
    torch.manual_seed(0)
    forward = not_an_mlp if "LoRA layers" in kind else not_gated if kind == "not gated" else None
    module = with_forward(forward, MLP) if forward else MLP()
    module.gate_proj, module.up_proj = nn.Linear(16, 24), nn.Linear(16, 24)
    module.down_proj = nn.Linear(24, 16)
    for name in PROJECTIONS if "on hooked" in kind else ["down_proj"] * (kind == "hooked"):
        getattr(module, name).register_forward_hook(lambda *_: None)
    if "LoRA" in kind:
        with_lora(module, r=8, lora_dropout=0.25 * ("dropout" in kind))
    return module.to(DEVICE, torch.float32)


def call(module, x, index, weights):
    return module(x) if isinstance(module, MLP) else module(x, index, weights)


def sources_of(module, inputs):
    return [x for x in (*inputs, *module.parameters()) if x.requires_grad]
