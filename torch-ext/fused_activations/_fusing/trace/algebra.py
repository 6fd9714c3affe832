"""Identifies an activation by its structure, however it is spelled.

An expression is multiplied out into a polynomial. Its variables, called atoms, are the inputs and
the calls of functions such as sigmoid, tanh and relu. Two expressions count as one function only if
their polynomials have the same terms. No function is ever sampled, so none can hide a bump.
"""

from __future__ import annotations

import math
from collections import Counter
from functools import lru_cache
from typing import Any, Callable, NamedTuple

from ..._core.activations import ACTIVATIONS, DEFAULT, parameter_value
from .symbols import Unproven

# Some models round the constants of the tanh GELU to eight or nine digits. Only float64 can tell.
FLOAT32_TOLERANCE, FLOAT64_TOLERANCE = 1e-8, 2e-15
_TERM_LIMIT = 32


class Atom(NamedTuple):
    name: str
    argument: Any  # This is a function's argument as `Polynomial.terms`, or an input's index.
    parameter: float = 0.0


Monomial = tuple[tuple[Atom, int], ...]  # It lists atoms with their powers, in a fixed order.


class Polynomial:
    """It raises Unproven at any arithmetic whose result is not plainly a polynomial."""

    def __init__(self, terms: list[tuple[Monomial, float]]) -> None:
        totals: dict[Monomial, float] = {}
        for monomial, coefficient in terms:
            # In floating point, terms that cancel can leave any amount of rounding behind.
            if totals.get(monomial, 0) * coefficient < 0 or not math.isfinite(coefficient):
                raise Unproven("has terms that cancel")
            totals[monomial] = totals.get(monomial, 0) + coefficient
        if len(totals) > _TERM_LIMIT or any(m and not c for m, c in totals.items()):
            raise Unproven("is not one of our activations")
        self.terms = tuple(sorted(((m, c) for m, c in totals.items() if c), key=repr))

    def __add__(self, other: Any) -> Polynomial:
        return Polynomial([*self.terms, *_lift(other).terms])

    def __mul__(self, other: Any) -> Polynomial:
        pairs = [(a, b) for a in self.terms for b in _lift(other).terms or [((), 0.0)]]
        return Polynomial([(_product(a[0], b[0]), a[1] * b[1]) for a, b in pairs])

    def __truediv__(self, other: Any) -> Polynomial:
        if isinstance(other, Polynomial) or not other:
            raise Unproven("divides by a tensor")
        return self * (1 / other)

    def __pow__(self, exponent: Any) -> Polynomial:
        if isinstance(exponent, Polynomial) or exponent not in (1, 2, 3):
            raise Unproven("has a power that no activation has")
        return self if exponent == 1 else self * self ** (exponent - 1)

    __radd__, __rmul__ = __add__, __mul__

    def inputs(self) -> set[int]:
        atoms = [atom for monomial, _ in self.terms for atom, _ in monomial]
        inner = [Polynomial(atom.argument).inputs() for atom in atoms if atom.name != "input"]
        return {atom.argument for atom in atoms if atom.name == "input"}.union(*inner)


def _lift(value: Any) -> Polynomial:
    return value if isinstance(value, Polynomial) else Polynomial([((), float(value))])


def _product(a: Monomial, b: Monomial) -> Monomial:
    return tuple(sorted((Counter(dict(a)) + Counter(dict(b))).items(), key=repr))


def variable(index: int) -> Polynomial:
    return Polynomial([(((Atom("input", index), 1),), 1.0)])


def _function(name: str) -> Callable[..., Polynomial]:
    return lambda x, parameter=0.0: Polynomial([(((Atom(name, x.terms, parameter), 1),), 1.0)])


_sigmoid, _tanh, _erf, _relu = map(_function, ("sigmoid", "tanh", "erf", "relu"))


def soft_cap(x: Polynomial, cap: float) -> Polynomial:
    return _tanh(x / cap) * cap


# Each takes x, and then its parameter if it has one.
_ACTIVATIONS: dict[str, Callable[..., Polynomial]] = {
    "sigmoid": _sigmoid,
    "tanh": _tanh,
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: 0.5 * x * (1 + _erf(x / math.sqrt(2))),
    "gelu_tanh": lambda x: 0.5 * x * (1 + _tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "quick_gelu": lambda x, alpha: x * _sigmoid(alpha * x),
    "relu": _relu,
    "squared_relu": lambda x: _relu(x) ** 2,
    "softplus": lambda x, beta: _function("softplus")(beta * x) / beta,
    "situ": lambda x, beta: soft_cap(x, beta) * _sigmoid(x),
    **{name: _function(name) for name in ("fatrelu", "leaky_relu", "sin", "cos")},
}


def activation(name: str, parameter: float, x: Polynomial) -> Polynomial:
    """`parameter` is as in a spec."""
    given = [parameter_value(name, parameter)] if ACTIVATIONS[name].parameter else []
    return _ACTIVATIONS[name](x, *given)


# The meaning of each pointwise step that has no parameter.
_PLAIN = "sigmoid", "tanh", "silu", "gelu", "gelu_tanh", "relu", "sin", "cos"
UNARY = {name: _ACTIVATIONS[name] for name in _PLAIN}
UNARY |= {"erf": _erf, "square": lambda x: x**2, "neg": lambda x: x * -1}
BINARY: dict[str, Callable[[Any, Any], Polynomial]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a + b * -1,
    "mul": lambda a, b: a * b,
    "truediv": lambda a, b: _lift(a) / b,
    "pow": lambda a, b: _lift(a) ** b,
}


class Identity(NamedTuple):
    """scale · activation(gate_scale · x)"""

    name: str
    gate_scale: float
    parameter: float = DEFAULT
    scale: float = 1.0

    def is_scaled(self) -> bool:
        return self.gate_scale != 1 or self.scale != 1

    def keywords(self) -> dict[str, float]:
        own = ACTIVATIONS[self.name].parameter
        return {own.keyword: self.parameter} if own and self.parameter != DEFAULT else {}


def identify(function: Polynomial, x: Polynomial, tolerance: float) -> Identity:
    """The activation that a function of x is. One that needs no scale is preferred."""
    return _identify(function.terms, x.terms, tolerance)


@lru_cache(maxsize=256)  # A model's layers repeat the same few expressions.
def _identify(function_terms: Any, x_terms: Any, tolerance: float) -> Identity:
    function, x, found = Polynomial(function_terms), Polynomial(x_terms), []
    for guess in _guesses(function, x):
        try:
            template = activation(guess.name, guess.parameter, x * guess.gate_scale)
            scale = _snapped(function.terms[0][1] / template.terms[0][1], tolerance)
            if _agree(function.terms, (template * scale).terms, tolerance):
                found.append(guess._replace(scale=scale))
        except (Unproven, IndexError):  # With these numbers, the template is zero or overflows.
            continue
    if not found:
        raise Unproven("is not one of our activations")
    return min(found, key=Identity.is_scaled)


def _guesses(function: Polynomial, x: Polynomial) -> list[Identity]:
    """All that the function could be, going by its calls. The defaults come first."""
    calls = _calls(function, x)
    guesses = [Identity(name, 1.0) for name in ACTIVATIONS]
    for name in ACTIVATIONS:
        kind, (own_slope, _) = next(iter(_calls(activation(name, DEFAULT, x), x).items()))
        slope, parameter = calls.get(kind, (0.0, 0.0))
        if not slope:
            continue
        if name in ("quick_gelu", "softplus"):
            guesses.append(Identity(name, 1.0, slope))
        elif name == "situ" and calls.get("tanh", (0.0,))[0]:
            guesses.append(Identity(name, slope, slope / calls["tanh"][0]))
        else:
            guesses.append(Identity(name, slope / own_slope, parameter))
    return guesses


def _calls(function: Polynomial, x: Polynomial) -> dict[str, tuple[float, float]]:
    """For each function that is called, the coefficient of x in its argument, and its parameter."""
    atoms = [a for monomial, _ in function.terms for a, _ in monomial if a.name != "input"]
    return {a.name: (dict(a.argument).get(x.terms[0][0], 0.0), a.parameter) for a in atoms}


def _snapped(scale: float, tolerance: float) -> float:
    return 1.0 if abs(scale - 1) < tolerance else scale


def split_off(
    product: Polynomial, up: Polynomial, tolerance: float
) -> tuple[Polynomial, float | None, float]:
    """Find (factor, cap, offset) such that the product is factor · (softcap(up) + offset)."""
    atoms = [atom for monomial, _ in product.terms for atom, _ in monomial if atom.name == "tanh"]
    capped = [a for a in atoms if [m for m, _ in a.argument] == [up.terms[0][0]]]
    cap = 1 / capped[0].argument[0][1] if capped else None
    power = (capped[0], 1) if capped else up.terms[0][0][0]
    with_up = [(tuple(p for p in m if p != power), c) for m, c in product.terms if power in m]
    factor = Polynomial(with_up) / (cap or 1)
    rest = Polynomial([(m, c) for m, c in product.terms if power not in m])
    if factor.terms and not factor.inputs() & up.inputs():
        offset = rest.terms[0][1] / factor.terms[0][1] if rest.terms else 0.0
        if not rest.terms or _agree(rest.terms, (factor * offset).terms, tolerance):
            return factor, cap and abs(cap), offset
    raise Unproven("is not activation(gate) · up")


def multiple_of(function: Polynomial, x: Polynomial, tolerance: float) -> float | None:
    """The c for which the function is c·x, if there is one."""
    is_linear = [monomial for monomial, _ in function.terms] == [x.terms[0][0]]
    return _snapped(function.terms[0][1], tolerance) if is_linear else None


def _agree(a: Any, b: Any, tolerance: float) -> bool:
    """Whether two nested tuples are equal, but for the last digits of their coefficients."""
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(_agree(x, y, tolerance) for x, y in zip(a, b))
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b, rel_tol=tolerance)
    return a == b
