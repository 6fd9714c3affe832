"""Puts a refusal in a user's words, and tells which modules deserve a line in a report.

Names decide only these two things, and never what is fused.
"""

from __future__ import annotations

import dis
import inspect
import re
from typing import Any

from torch import nn

from .._host import modules
from .bind.recognition import FusingOptions, Refusal, examine
from .peers.linears import is_linear_class
from .trace.facts import traceable_forward, why_it_must_be_called

LIGER = "it runs Liger's kernel. Turn that off with swiglu=False (for GeGLU, geglu=False)"
_ACTIVATION_WORDS = {"act", "activation", "activations"}
_FUNCTIONS = ("silu", "gelu", "relu", "leaky_relu", "softplus")


def is_ligers(function: Any) -> bool:
    return (getattr(function, "__module__", None) or "").startswith("liger_kernel.")


def in_users_words(module: nn.Module, function: Any, refusal: Refusal) -> str:
    """If it is Liger or the module's activation that stands in the way, say that instead."""
    if is_ligers(function):
        return LIGER
    for name, child in module.named_children():
        if _is_activation(name, child):
            why = why_it_must_be_called(child)
            if why is None:
                outcome = examine(child, traceable_forward(child), FusingOptions())
                in_place = isinstance(outcome, Refusal) and "in place" in outcome.reason
                why = outcome.reason if isinstance(outcome, Refusal) and not in_place else None
            if why:
                return f"{name} is {type(child).__name__}, and {why}"
    for name, layer in _linear_subclasses(module)[:1]:
        return f"{refusal.reason} ({name} is {type(layer).__name__}, which has its own forward)"
    return refusal.reason


def _linear_subclasses(module: nn.Module) -> list[tuple[str, nn.Module]]:
    layers = [(name, each) for name, each in module.named_children() if isinstance(each, nn.Linear)]
    return [(name, layer) for name, layer in layers if not is_linear_class(type(layer))]


def looks_fusable(path: str, module: nn.Module) -> bool:
    """Whether it looks like an activation, a gated MLP, or an MLP with layers of its own kind."""
    # A parametrised module has such a child, whose keys are the names of its weights.
    if isinstance(module, nn.ModuleDict):
        return False
    children = modules.children(module)
    if "gate_proj" in children or "gate_up_proj" in children or _is_activation(path, module):
        return True
    # Gated norms multiply by an activation too, and so do some whole models.
    is_model = any(isinstance(child, (nn.ModuleList, nn.Embedding)) for child in module.children())
    forward = inspect.getattr_static(type(module), "forward")
    if is_model or "Norm" in type(module).__name__ or not inspect.isfunction(forward):
        return False
    steps = list(dis.get_instructions(inspect.unwrap(forward)))
    if _linear_subclasses(module) and any(step.argval in _FUNCTIONS for step in steps):
        return True
    multiplies = any(step.argrepr in ("*", "*=") or "MULTIPLY" in step.opname for step in steps)
    activates = any(step.argval in ("silu", "gelu") for step in steps) or any(
        _is_activation(name, child) for name, child in module.named_children()
    )
    return multiplies and activates


def _is_activation(path: str, module: nn.Module) -> bool:
    """torch's file of activations also holds MultiheadAttention, which has children."""
    words = re.split(r"[\W_]", f"{path.rpartition('.')[2]} {type(module).__module__}")
    return not modules.children(module) and bool(_ACTIVATION_WORDS & set(words))
