"""Identifies an activation by its structure, however it is spelled.

An expression is multiplied out into a polynomial. Its variables, called atoms, are the inputs and
the calls of sigmoid, tanh, erf, relu and softplus. Two expressions count as one function only if
their polynomials have the same terms. No function is ever sampled, so none can hide a bump.
"""

from __future__ import annotations

import math
from collections import Counter
from typing import Any, Callable, NamedTuple

from .symbols import Unproven

_TOLERANCE = 1e-8  # Some models round the constants of the tanh GELU to eight or nine digits.
_TERM_LIMIT = 32


class Atom(NamedTuple):
    name: str
    argument: Any  # This is a function's argument as `Polynomial.terms`, or an input's index.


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


def _function(name: str) -> Callable[[Polynomial], Polynomial]:
    return lambda x: Polynomial([(((Atom(name, x.terms), 1),), 1.0)])


_sigmoid, _tanh, _erf, _relu = map(_function, ("sigmoid", "tanh", "erf", "relu"))

ACTIVATIONS: dict[str, Callable[[Polynomial], Polynomial]] = {
    "sigmoid": _sigmoid,
    "tanh": _tanh,
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: 0.5 * x * (1 + _erf(x / math.sqrt(2))),
    "gelu_tanh": lambda x: 0.5 * x * (1 + _tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "quick_gelu": lambda x: x * _sigmoid(1.702 * x),
    "relu": _relu,
    "squared_relu": lambda x: _relu(x) ** 2,
    "softplus": _function("softplus"),
}

# The meaning of each pointwise step. torch's softplus is absent, because it has a threshold.
UNARY = {n: ACTIVATIONS[n] for n in ("sigmoid", "tanh", "silu", "gelu", "gelu_tanh", "relu")}
UNARY |= {"erf": _erf, "square": lambda x: x**2, "neg": lambda x: x * -1}
BINARY: dict[str, Callable[[Any, Any], Polynomial]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a + b * -1,
    "mul": lambda a, b: a * b,
    "truediv": lambda a, b: _lift(a) / b,
    "pow": lambda a, b: _lift(a) ** b,
}


def identify(function: Polynomial, x: Polynomial) -> tuple[str, float, float]:
    """Find (name, c, scale) such that the function is scale · activation(c·x)."""
    # Try c = 1 with every name first, so that x·σ(1.702x) is quick_gelu and not a scaled silu.
    candidates = [(name, 1.0) for name in ACTIVATIONS]
    candidates += [(n, _slope(function, x) / _slope(f(x), x)) for n, f in ACTIVATIONS.items()]
    for name, c in candidates:
        try:
            template = ACTIVATIONS[name](x * c)
            scale = function.terms[0][1] / template.terms[0][1]
            scale = 1.0 if abs(scale - 1) < _TOLERANCE else scale
            if _agree(function.terms, (template * scale).terms):
                return name, c, scale
        except (Unproven, IndexError):  # With this c, the template is zero or overflows.
            continue
    raise Unproven("is not one of our activations")


def _slope(function: Polynomial, x: Polynomial) -> float:
    """The coefficient of x in the argument of the function's first call, or else 0."""
    calls = [a for monomial, _ in function.terms for a, _ in monomial if a.name != "input"]
    return dict(calls[0].argument).get(x.terms[0][0], 0.0) if calls else 0.0


def split_off(product: Polynomial, up: Polynomial) -> tuple[Polynomial, float]:
    """Find (factor, offset) such that the product is factor · (up + offset)."""
    ((power,), _), *_ = up.terms
    with_up = [(tuple(p for p in m if p != power), c) for m, c in product.terms if power in m]
    factor = Polynomial(with_up)
    rest = Polynomial([(m, c) for m, c in product.terms if power not in m])
    if factor.terms and not factor.inputs() & up.inputs():
        offset = rest.terms[0][1] / factor.terms[0][1] if rest.terms else 0.0
        if not rest.terms or _agree(rest.terms, (factor * offset).terms):
            return factor, offset
    raise Unproven("is not activation(gate) · up")


def _agree(a: Any, b: Any) -> bool:
    """Whether two nested tuples are equal, but for the last digits of their coefficients."""
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_agree, a, b))
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b, rel_tol=_TOLERANCE)
    return a == b
