"""`Gating`, and the reading of an `activation` argument."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Optional, Union

from . import checks
from .activations import ACTIVATIONS, DEFAULT
from .spec import SPECS, Options, Spec

Bounds = tuple[Optional[float], Optional[float]]

_LARGEST_PARAMETER = 1e30  # The kernels hold it in float32.


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Gating:
    """scale · clamp(activation(gate_scale · clamp(gate))) · (softcap(clamp(up)) + up_offset)

    Give it to any gated function in place of an activation's name. It is frozen and hashable. The
    options change nothing about what a call saves for backward, and an unused one costs nothing.

    Args:
        activation: The activation's name.
        gate_clamp: (low, high) for the gate, with None for no bound. A gradient passes at a bound.
        up_clamp: The same for up.
        up_offset: Added to up last.
        gate_scale: Multiplies the gate after its clamp.
        scale: Multiplies the result.
        activation_clamp: (low, high) for the activated gate.
        up_softcap: A positive c, which turns the clamped up into c·tanh(up / c).
        alpha: The parameter of "quick_gelu". For each parameter, None means its default.
        beta: That of "softplus" and "situ".
        threshold: That of "fatrelu".
        negative_slope: That of "leaky_relu".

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
    activation_clamp: Bounds
    up_softcap: Optional[float]
    alpha: Optional[float]
    beta: Optional[float]
    threshold: Optional[float]
    negative_slope: Optional[float]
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
        activation_clamp: Bounds = (None, None),
        up_softcap: Optional[float] = None,
        alpha: Optional[float] = None,
        beta: Optional[float] = None,
        threshold: Optional[float] = None,
        negative_slope: Optional[float] = None,
    ) -> None:
        given = dict(alpha=alpha, beta=beta, threshold=threshold, negative_slope=negative_slope)
        named = named_spec("activation", activation, given)
        options = Options(
            *checks.bounds("gate_clamp", gate_clamp),
            *checks.bounds("up_clamp", up_clamp),
            checks.finite("up_offset", up_offset),
            checks.finite("gate_scale", gate_scale),
            checks.finite("scale", scale),
            named.options.parameter,
            *checks.bounds("activation_clamp", activation_clamp),
            math.inf if up_softcap is None else checks.divisor("up_softcap", up_softcap),
        )
        attributes = dict(
            activation=named.activation,
            gate_clamp=(_shown(options.gate_low), _shown(options.gate_high)),
            up_clamp=(_shown(options.up_low), _shown(options.up_high)),
            up_offset=options.up_offset,
            gate_scale=options.gate_scale,
            scale=options.scale,
            activation_clamp=(_shown(options.value_low), _shown(options.value_high)),
            up_softcap=_shown(options.up_softcap),
            **{name: None if value is None else float(value) for name, value in given.items()},
            _spec=Spec(named.activation, options),
        )
        for name, value in attributes.items():
            object.__setattr__(self, name, value)

    def __eq__(self, other: object) -> bool:
        """It makes no difference whether a parameter's default was spelled out."""
        return self._spec == other._spec if isinstance(other, Gating) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._spec)

    def __repr__(self) -> str:
        pairs = [(name, getattr(self, name)) for name in _FIELDS]
        shown = [f"{name}={value!r}" for name, value in pairs if value is not None]
        return f"{type(self).__qualname__}({', '.join(shown)})"

    def __getstate__(self) -> dict[str, Any]:
        """A pickle leaves the private spec out."""
        return {name: value for name, value in vars(self).items() if name != "_spec"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle in format 1 has only the first six fields."""
        vars(self).update(state)
        Gating.__init__(self, **{name: state[name] for name in _FIELDS if name in state})


_FIELDS = tuple(field.name for field in fields(Gating))


def _shown(bound: float) -> Optional[float]:
    return None if abs(bound) == math.inf else bound


def named_spec(
    argument: str, activation: str, parameters: Optional[Mapping[str, Optional[float]]] = None
) -> Spec:
    """The spec for an activation's name and its keywords. An error calls the name `argument`."""
    spec = SPECS[checks.choice(argument, activation, SPECS)]
    if parameters:
        for keyword, value in parameters.items():
            if value is not None:
                number = _checked_parameter(spec.activation, keyword, value)
                spec = Spec(spec.activation, Options(parameter=number))
    return spec


def _checked_parameter(activation: str, keyword: str, value: float) -> float:
    own = ACTIVATIONS[activation].parameter
    if own is None or keyword != own.keyword:
        accepted = f"only the parameter {own.keyword}" if own else "no parameter"
        raise TypeError(f"{activation} takes {accepted}, got {keyword}")
    number = checks.divisor(keyword, value, True) if own.divides else checks.finite(keyword, value)
    if abs(number) > _LARGEST_PARAMETER:
        raise ValueError(f"{keyword} must have a magnitude of at most 1e30, got {value}")
    return DEFAULT if number == own.default else number


def gating_spec(activation: Union[str, Gating]) -> Spec:
    if isinstance(activation, Gating):
        return activation._spec
    if not isinstance(activation, str):
        raise TypeError(f"activation must be a name or a Gating, got {activation!r}")
    return named_spec("activation", activation)
