"""Reads the steps that call an activation with a parameter: `activate`, and torch's functions."""

from __future__ import annotations

from typing import Any

from ..._core.gating import named_spec
from ..._core.spec import Spec
from .symbols import Slot, Step

# For each of torch's functions, our name and keyword, and its own arguments with their defaults.
_TORCHS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "softplus": ("softplus", "beta", {"beta": 1.0, "threshold": 20.0}),
    "leaky_relu": ("leaky_relu", "negative_slope", {"negative_slope": 0.01, "inplace": False}),
    "threshold": ("fatrelu", "threshold", {"threshold": None, "value": None, "inplace": False}),
}

# Above its threshold, torch's softplus is its input. From these on, rounding hides the difference.
_EXACT_IN_FLOAT32, _EXACT_IN_FLOAT64 = 20, 40


def spec_of(step: Step) -> Spec | None:
    """The activation that the step applies to its first argument, if it is such a call."""
    is_unary = step.args[:1] == tuple(map(Slot, step.inputs())) != ()
    if step.op not in ("activate", *_TORCHS) or not is_unary:
        return None
    try:
        if step.op == "activate":
            _, name = step.args
            return named_spec("activation", name, step.kwargs)
        name, keyword, _ = _TORCHS[step.op]
        given = _arguments(step)
        is_ours = given.get("value", 0) == 0 and given[keyword] is not None
        if step.op == "softplus":
            is_ours = given["threshold"] >= _EXACT_IN_FLOAT32
        return named_spec("activation", name, {keyword: given[keyword]}) if is_ours else None
    except (TypeError, ValueError):
        return None


def differs_in_float64(step: Step) -> bool:
    return step.op == "softplus" and _arguments(step)["threshold"] < _EXACT_IN_FLOAT64


def _arguments(step: Step) -> dict[str, Any]:
    defaults = _TORCHS[step.op][2]
    if len(step.args) > 1 + len(defaults) or set(step.kwargs) - set(defaults):
        raise TypeError(f"{step.op} has other arguments")
    return {**defaults, **dict(zip(defaults, step.args[1:])), **step.kwargs}
