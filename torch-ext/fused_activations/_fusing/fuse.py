"""`fuse`, and its report."""

from __future__ import annotations

import dis
import inspect
import re
from dataclasses import dataclass, field
from types import MethodType

from torch import nn

from .. import _checks
from .._hooks import is_ours, slot
from .._spec import Recipe
from ..layers import _Layer
from .adopted import imitation
from .hub import kernelized_forward
from .recipes import as_activation, fact, of_replacement, recipe_for

_EXPERT_GATE = "_apply_gate"  # transformers' experts call it between their two matrix products.


class Fused(_Layer):
    forward = imitation("forward", quantized=False)


class FusedWithCache(_Layer):
    forward = imitation("forward", quantized=True)


@dataclass
class Report:
    """`fused` lists module paths. `skipped` maps a path to the reason."""

    fused: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        """Paths that differ only in their numbers share a line."""
        entries = [("fused  ", path, "") for path in self.fused]
        entries += [("skipped", path, f": {reason}") for path, reason in self.skipped.items()]
        groups: dict[tuple[str, ...], list[str]] = {}
        for verdict, path, reason in entries:
            groups.setdefault((verdict, re.sub(r"\b\d+\b", "*", path), reason), []).append(path)
        lines = [f"{len(self.fused)} fused, {len(self.skipped)} skipped"]
        for (verdict, pattern, reason), paths in groups.items():
            name = f"{pattern} ({len(paths)})" if len(paths) > 1 else paths[0] or "the model itself"
            lines.append(f"  {verdict} {name}{reason}")
        return "\n".join(lines)


def fuse(model: nn.Module, *, cache_quantized_input: bool = False) -> Report:
    """Fuse a model's gated MLPs, experts' gates and activations in place, and report on them.

    A module is fused only if its code provably computes one of our functions. With
    `cache_quantized_input`, the gated ones keep their inputs for backward as FP8.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    quantized = _checks.flag("cache_quantized_input", cache_quantized_input)
    functions = {
        "forward": kernelized_forward(FusedWithCache if quantized else Fused),
        _EXPERT_GATE: imitation(_EXPERT_GATE, quantized),
    }
    report = Report()
    absorbed: set[str] = set()  # Fused MLPs' activations, which are no longer called.
    for path, module in model.named_modules():
        method = _EXPERT_GATE if _has_expert_gate(module) else "forward"
        if path in absorbed or is_ours(getattr(type(module), "forward", None)):
            continue
        outcome = _examine(module, method)
        if isinstance(outcome, Recipe) and functions["forward"] is None:
            outcome = "kernelize is switched off by DISABLE_KERNEL_MAPPING"
        if isinstance(outcome, str):
            if method == _EXPERT_GATE or _is_candidate(path, module):
                report.skipped[path] = outcome
            continue
        report.fused.append(path)
        if of_replacement(module, method) is None:
            setattr(module, slot(module, method), MethodType(functions[method], module))
        if method == "forward":
            names = [name for name, _ in module.named_children() if fact(module, name)[1]]
            absorbed |= {f"{path}.{name}".lstrip(".") for name in names}
    return report


def _has_expert_gate(module: nn.Module) -> bool:
    return hasattr(type(module), _EXPERT_GATE) and getattr(module, "has_gate", True)


def _examine(module: nn.Module, method: str) -> Recipe | str:
    if own := of_replacement(module, method):
        return own
    outcome = recipe_for(module, inspect.getattr_static(type(module), method))
    if isinstance(outcome, str):
        for name, child in module.named_children():
            if _is_named_activation(name, child) and isinstance(why := as_activation(child), str):
                return f"{name} is {type(child).__name__}, and {why}"
    return outcome


# Names decide only what is worth a line of the report, never what is fused.


def _is_named_activation(path: str, module: nn.Module) -> bool:
    words = re.split(r"[\W_]", f"{path.rpartition('.')[2]} {type(module).__module__}")
    return not module._modules and bool({"act", "activation", "activations"} & set(words))


def _is_candidate(path: str, module: nn.Module) -> bool:
    """Whether it looks like an activation or a gated MLP."""
    projects = "gate_proj" in module._modules or "gate_up_proj" in module._modules
    if projects or _is_named_activation(path, module):
        return True
    forward = inspect.getattr_static(type(module), "forward")
    if not inspect.isfunction(forward):
        return False
    steps = list(dis.get_instructions(inspect.unwrap(forward)))
    multiplies = any(step.argrepr in ("*", "*=") or "MULTIPLY" in step.opname for step in steps)
    activates = any(step.argval in ("silu", "gelu") for step in steps) or any(
        _is_named_activation(name, child) for name, child in module.named_children()
    )
    return multiplies and activates
