"""`Gating`, and the reading of an `activation` argument."""

import math
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Optional, Union

from . import checks
from .spec import SPECS, Options, Spec

Bounds = tuple[Optional[float], Optional[float]]


@dataclass(frozen=True, init=False)
class Gating:
    """scale · activation(gate_scale · clamp(gate)) · (clamp(up) + up_offset)

    Give it to any gated function in place of an activation's name. It is frozen and hashable. The
    options change nothing about what a call saves for backward, and an unused one costs nothing.

    Args:
        activation: The activation's name.
        gate_clamp: (low, high) for the gate, with None for no bound. A gradient passes at a bound.
        up_clamp: The same for up.
        up_offset: Added to up after its clamp.
        gate_scale: Multiplies the gate after its clamp.
        scale: Multiplies the result.

    Example:
        >>> gating = fa.Gating("relu", gate_clamp=(None, 7), up_offset=1)
        >>> fa.gated(torch.tensor([10.0]), torch.tensor([2.0]), gating)
        tensor([21.])
    """

    activation: str
    gate_clamp: Bounds
    up_clamp: Bounds
    up_offset: float
    gate_scale: float
    scale: float
    if TYPE_CHECKING:
        _spec: Spec  # This is derived from the fields, and is not one of them.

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
        name = named_spec("activation", activation).activation
        clamps = checks.bounds("gate_clamp", gate_clamp), checks.bounds("up_clamp", up_clamp)
        numbers = (
            checks.finite("up_offset", up_offset),
            checks.finite("gate_scale", gate_scale),
            checks.finite("scale", scale),
        )
        spec = Spec(name, Options(*clamps[0], *clamps[1], *numbers))
        shown = [tuple([None if abs(x) == math.inf else x for x in clamp]) for clamp in clamps]
        for attribute, value in zip((*_FIELDS, "_spec"), (name, *shown, *numbers, spec)):
            object.__setattr__(self, attribute, value)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle leaves the private spec out."""
        return {name: value for name, value in vars(self).items() if name != "_spec"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        Gating.__init__(self, **{name: state[name] for name in _FIELDS})


_FIELDS = tuple(field.name for field in fields(Gating))


def named_spec(argument: str, activation: str) -> Spec:
    """The spec for an activation's name. An error calls the name `argument`."""
    return SPECS[checks.choice(argument, activation, SPECS)]


def gating_spec(activation: Union[str, Gating]) -> Spec:
    if isinstance(activation, Gating):
        return activation._spec
    if not isinstance(activation, str):
        raise TypeError(f"activation must be a name or a Gating, got {activation!r}")
    return named_spec("activation", activation)
