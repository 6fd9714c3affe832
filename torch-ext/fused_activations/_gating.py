"""`Gating`, and reading an `activation` argument."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Optional

from . import _checks
from ._spec import PLAIN, Options, Spec

Bounds = tuple[Optional[float], Optional[float]]


@dataclass(frozen=True, init=False)
class Gating:
    """scale · activation(gate_scale · clamp(gate)) · (clamp(up) + up_offset)

    A clamp is (low, high), with None for no bound. The gradient passes at a bound.
    """

    activation: str
    gate_clamp: Bounds
    up_clamp: Bounds
    up_offset: float
    gate_scale: float
    scale: float
    if TYPE_CHECKING:
        _spec: Spec  # Derived from the fields, and not one of them.

    def __init__(
        self,
        activation: str = "silu",
        *,
        gate_clamp: Bounds = (None, None),
        up_clamp: Bounds = (None, None),
        up_offset: float = 0.0,
        gate_scale: float = 1.0,
        scale: float = 1.0,
    ) -> None:
        name = named("activation", activation).activation
        options = Options(
            *_checks.bounds("gate_clamp", gate_clamp),
            *_checks.bounds("up_clamp", up_clamp),
            _checks.finite("up_offset", up_offset),
            _checks.finite("gate_scale", gate_scale),
            _checks.finite("scale", scale),
        )
        bounds = tuple(None if abs(bound) == math.inf else bound for bound in options[:4])
        values = (name, bounds[:2], bounds[2:], *options[4:], Spec(name, options))
        for attribute, value in zip(_ATTRIBUTES, values):
            object.__setattr__(self, attribute, value)


_ATTRIBUTES = (*Gating.__annotations__, "_spec")


def named(argument: str, activation: str) -> Spec:
    return PLAIN[_checks.choice(argument, activation, PLAIN)]


def gating_spec(activation: str | Gating) -> Spec:
    if isinstance(activation, Gating):
        return activation._spec
    if not isinstance(activation, str):
        raise TypeError(f"activation must be a name or a Gating, got {activation!r}")
    return named("activation", activation)
