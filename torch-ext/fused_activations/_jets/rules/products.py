"""Rules for matrix products. One factor may have derivatives, or two."""

from __future__ import annotations

import string
from typing import Any, Callable

import torch
from torch import Tensor

from ..._core import checks
from ..._core.tensors import as_dtype, linear_dtype
from ..._host.dynamo import constant
from .. import points
from ..jet import Jet
from ..planes import splits_by_span
from .elementwise import add
from .table import rule


@rule("linear")
def _linear(input: Any, weight: Any, bias: Any = None) -> Any:
    if isinstance(input, Jet) and _is_matrix(weight) and not isinstance(bias, Jet):
        return _by_matrix(input, weight, bias)
    if not (isinstance(input, Jet) or isinstance(weight, Jet)):
        return add(torch.nn.functional.linear(input, weight), bias)
    product = einsum("...i,oi->...o" if len(weight.shape) == 2 else "...i,i->...", input, weight)
    return product if bias is None else add(product, bias)


@rule("matmul mm bmm mv")
def _matmul(input: Any, other: Any) -> Any:
    if _is_matrix(other):
        return _by_matrix(input, other.t(), None)
    rows, columns = "i" * (len(input.shape) > 1), "k" * (len(other.shape) > 1)
    return einsum(f"...{rows}j,...j{columns}->...{rows}{columns}", input, other)


rule("__rmatmul__")(lambda input, other: _matmul(other, input))


def _is_matrix(x: Jet | Tensor) -> bool:
    return isinstance(x, Tensor) and x.dim() == 2


def _by_matrix(input: Jet, weight: Tensor, bias: Tensor | None) -> Jet:
    """torch's own errors would speak of our planes, so these come first."""
    if input.shape[-1:] != (weight.shape[1],):
        raise ValueError(
            f"a linear layer takes {weight.shape[1]} features, but gets shape {input.shape}"
        )
    device = input.device
    checks.device("every tensor in the model", weight, device, "x")
    if weight.dtype is not input.dtype and (
        linear_dtype(weight.dtype, device) is not linear_dtype(input.dtype, device)
    ):
        raise TypeError(
            "a linear layer and its input must have one dtype, "
            f"got {weight.dtype} and {input.dtype}"
        )
    return input.linear(weight, bias)


@rule("einsum", view=True)
def einsum(equation: Any, *operands: Any) -> Any:
    if len(operands) == 1 and isinstance(operands[0], (tuple, list)):
        operands = tuple(operands[0])
    carried = [i for i, x in enumerate(operands) if isinstance(x, Jet)]
    if not isinstance(equation, str) or len(carried) > 2:
        return NotImplemented
    *inputs, output, plane = _spelled_out(equation, tuple([len(x.shape) for x in operands]))
    located = [_points_in(output, inputs[i], operands[i]) for i in carried]
    new_points, basis = points.common("a matrix product", located), operands[carried[0]].basis

    def product(*stacks: Tensor) -> Tensor:
        """With these in place of the jets. Each has a first dimension of planes."""
        given = dict(zip(carried, stacks))
        letters = [plane + own if i in given else own for i, own in enumerate(inputs)]
        factors = [given.get(i, x) for i, x in enumerate(operands)]
        return torch.einsum(f"{','.join(letters)}->{plane}{output}", *factors)

    if len(carried) == 1:
        return basis.jet(product(operands[carried[0]].planes()), new_points)
    return basis.jet(_leibniz(product, *[operands[i] for i in carried]), new_points)


def _leibniz(product: Callable[..., Tensor], first: Jet, second: Jet) -> Tensor:
    """The planes of a product that is linear in each of two jets."""
    factors = first.planes(), second.planes()
    weights: Any = first.basis.weights_of(first), first.basis.weights_of(second)
    planes = product(factors[0], factors[1][:1])
    rest, parts = planes[1:] + product(factors[0][:1], factors[1][1:]), [planes[:1]]
    for (start, end), splits in splits_by_span(first.basis.planes)[1:]:
        total = rest[start - 1 : end - 1]
        for multiple, weight, *spans, _ in splits:
            pair = [x[span[0] : span[1]] for x, span in zip(factors, spans)]
            longer = int(pair[1].shape[0] > pair[0].shape[0])
            if weight is not None:
                own = weights[longer][weight[0] : weight[1]]
                own = own if own.dim() > 1 else own.view(-1, *[1] * (pair[longer].dim() - 1))
                pair[longer] = as_dtype(own * pair[longer], pair[longer].dtype)
            if end - start == pair[1 - longer].shape[0] == 1:  # Summing first saves products.
                pair[longer] = pair[longer].sum(0, keepdim=True, dtype=pair[longer].dtype)
            term = product(*pair)
            term = term.sum(0, keepdim=True) if term.shape[0] > end - start else term
            total = total.add(as_dtype(term, total.dtype), alpha=multiple)
        parts.append(total)
    return torch.cat(parts)


def _points_in(output: str, letters: str, jet: Jet) -> points.Points:
    if any([letters[axis] not in output for axis, _, _ in jet.points]):
        raise points.mixing_error("a matrix product over the points")
    axes = {axis: output.index(letters[axis]) - len(output) for axis, _, _ in jet.points}
    return points.moved(jet.points, axes)


@constant
def _spelled_out(equation: str, ranks: tuple[int, ...]) -> tuple[str, ...]:
    """The letters of each operand and of the result, with no ellipsis, and then a spare one."""
    left, arrow, output = equation.replace(" ", "").partition("->")
    inputs = left.split(",")
    if len(inputs) != len(ranks):
        raise ValueError(f"einsum's equation {equation!r} does not have {len(ranks)} operands")
    if not arrow:
        output = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    plane, *spare = [c for c in string.ascii_letters if c not in equation]
    counts = [rank - len(own) + 3 if "..." in own else 0 for own, rank in zip(inputs, ranks)]
    pairs = zip([*inputs, output], [*counts, max(counts)])
    return (*[own.replace("...", "".join(spare[:count][::-1])) for own, count in pairs], plane)
