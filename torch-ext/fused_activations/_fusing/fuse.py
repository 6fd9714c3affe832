"""`fuse`."""

import dis
import inspect
import os
import re
from types import MethodType

from torch import nn

from .._core import checks
from .._core.ownership import is_ours
from .._host import modules
from .forward import fused_method
from .recipe import Outcome, Refusal
from .recognition import fact_about, recognise, recognise_child, recognise_replacement
from .report import Report
from .tracing import FactKind

_EXPERT_GATE = "_apply_gate"  # transformers' experts call this between their two matrix products.

_METHODS = {
    (name, saves_fp8): fused_method(name, saves_fp8)
    for name in ("forward", _EXPERT_GATE)
    for saves_fp8 in (False, True)
}


def fuse(model: nn.Module, *, cache_quantized_input: bool = False) -> Report:
    """Fuse a model's gated MLPs, experts' gates and activations in place, and report on them.

    A module is fused only if its code provably computes one of our functions. For backward, a fused
    MLP then saves its input and its two projections, but not the activation or the product. Nothing
    is fused if DISABLE_KERNEL_MAPPING=1 is set, which is the `kernels` package's switch.

    Args:
        model: Any module. Its state_dict does not change.
        cache_quantized_input: Whether the gated modules save their projections as FP8.

    Example:
        >>> fa.fuse(nn.Sequential(nn.Linear(4, 4), nn.GELU())).fused
        ['1']
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    saves_fp8 = checks.flag("cache_quantized_input", cache_quantized_input)
    if not modules.CAN_INSPECT:
        return Report(skipped={"": "this torch does not show us whether a module has hooks"})
    switched_off = os.environ.get("DISABLE_KERNEL_MAPPING", "0") not in ("", "0")
    report = Report()
    absorbed: set[str] = set()  # These are the activations of fused MLPs, no longer called.
    for path, module in model.named_modules():
        method = _EXPERT_GATE if _has_expert_gate(module) else "forward"
        if path in absorbed or is_ours(getattr(type(module), "forward", None)):
            continue
        outcome = _examine(module, method)
        if switched_off and not isinstance(outcome, Refusal):
            outcome = Refusal("fusing is switched off by DISABLE_KERNEL_MAPPING")
        if isinstance(outcome, Refusal):
            if method == _EXPERT_GATE or _looks_fusable(path, module):
                report.skipped[path] = outcome.reason
            continue
        report.fused.append(path)
        if recognise_replacement(module, method) is None:  # Otherwise a layer of ours is in place.
            fused = MethodType(_METHODS[method, saves_fp8], module)
            setattr(module, modules.method_slot(module, method), fused)
        for name, _ in module.named_children():
            if method == "forward" and fact_about(module, name).kind is FactKind.ACTIVATION:
                absorbed.add(f"{path}.{name}".lstrip("."))
    return report


def _has_expert_gate(module: nn.Module) -> bool:
    return hasattr(type(module), _EXPERT_GATE) and getattr(module, "has_gate", True)


def _examine(module: nn.Module, method: str) -> Outcome:
    """If it is the module's activation that stands in the way, the refusal says so."""
    if replaced := recognise_replacement(module, method):
        return replaced
    outcome = recognise(module, inspect.getattr_static(type(module), method))[0]
    if isinstance(outcome, Refusal):
        for name, child in module.named_children():
            why = recognise_child(child) if _is_named_activation(name, child) else None
            if isinstance(why, Refusal):
                return Refusal(f"{name} is {type(child).__name__}, and {why.reason}")
    return outcome


# Names decide only what deserves a line in the report, and never what is fused.


def _is_named_activation(path: str, module: nn.Module) -> bool:
    words = re.split(r"[\W_]", f"{path.rpartition('.')[2]} {type(module).__module__}")
    return not modules.children(module) and bool({"act", "activation", "activations"} & set(words))


def _looks_fusable(path: str, module: nn.Module) -> bool:
    """Whether it looks like an activation or a gated MLP."""
    projects = any(name in modules.children(module) for name in ("gate_proj", "gate_up_proj"))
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
