"""kernels-src/jets.py in plain PyTorch, which torch can trace and differentiate."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.activations import DEFAULT, definition
from .._core.tensors import Tensors, any_float64, as_dtype, widened
from . import seconds
from .spec import WHOLE, JetSpec, Planes
from .tape import ZERO, Instruction, tape_for


def expression(spec: JetSpec, tensors: Tensors) -> Tensors:
    work = _Work(spec, tensors)
    value = [work.planes_of_result()] if spec.with_value else []
    return (*value, *work.gradients()) if spec.needed else tuple(value)


class _Work:
    """One evaluation. Every plane is a matrix [rows, width] here, or broadcasts to one."""

    def __init__(self, spec: JetSpec, tensors: Tensors) -> None:
        self.spec, self.tensors, self.roles = spec, tensors, spec.roles()
        self.shape = spec.value_shape(tensors[0])
        self.matrix = (math.prod(self.shape[:-1]), self.shape[-1] if self.shape else 1)
        wide = any_float64(tensors)
        self.inputs = [x.double() if wide else widened(x) for x in tensors]
        self.weights = tuple([x for x, role in zip(self.inputs, self.roles) if role == "weights"])
        self.tape, self.numbers = tape_for(spec)

        # The value of each tensor that has one, and the other planes of each carried leaf.
        self.values, self.slopes, self.seconds = {}, [], []
        for i, role in enumerate(self.roles):
            x, second = self.inputs[i], None
            if role == "planes":
                x, slopes, second = self._parts(x)
            elif role == "field":
                x = x.reshape(self.matrix)
            self.values[i] = x
            if i in self.tape.carried:
                self.slopes.append(slopes if role == "planes" else self.inputs[i + 1][:, None])
                self.seconds.append(second)
        self.registers: list[Any] = []
        self._run(self.tape.before, ())

    def planes_of_result(self) -> Tensor:
        tape, planes = self.tape, self.spec.planes
        second = self._dot(tape.firsts, self.seconds)
        for bent, slopes in self._bent():
            second = second + seconds.curvature(planes, self.weights, bent, slopes)
        parts = self.registers[tape.value], self._dot(tape.firsts, self.slopes), second
        result = self._joined(*parts)
        result = result.sum(-1, keepdim=True) if self.spec.is_reduced else result
        return as_dtype(result, getattr(torch, self.spec.dtype))

    def gradients(self) -> list[Tensor]:
        spec, tape = self.spec, self.tape
        value_grad, slopes_grad, second_grad = self._parts(self.inputs[-1].expand(-1, *self.shape))
        # A change in the product of a's slopes with b's changes the loss by a's times `pulls[b]`.
        pulls = [_pull(spec.planes, self.weights, second_grad, slopes) for slopes in self.slopes]
        given: list[Tensor | int] = [value_grad]
        for slopes, second in zip(self.slopes, self.seconds):
            total = (slopes * slopes_grad).sum(0)
            given.append(total if second is None else total + (second * second_grad).sum(0))
        for a, slopes in enumerate(self.slopes):
            for b in range(a, len(pulls)):
                is_used = tape.seconds[a][b] != ZERO
                given.append((slopes * pulls[b]).sum(0) * (0.5 if a == b else 1) if is_used else 0)
        self._run(tape.after, given)

        grads = {i: self.registers[k] for i, k in enumerate(tape.gradients) if k != ZERO}
        for a, i in enumerate(tape.carried):
            first = self.registers[tape.firsts[a]]
            slopes = first * slopes_grad + self._dot(tape.seconds[a], pulls)
            if self.roles[i] != "planes":
                grads[i + 1] = slopes
            elif spec.needed[i]:
                grads[i] = self._joined(grads[i], slopes, first * second_grad)
        if self.weights and spec.needed[-1]:
            grads[len(self.roles) - 1] = self._weights_gradient(second_grad)

        return [self._reduced(i, grads[i]) for i, needed in enumerate(spec.needed) if needed]

    def _reduced(self, i: int, grad: Tensor) -> Tensor:
        like, role = self.tensors[i], self.roles[i]
        if role not in WHOLE:
            grad = grad.sum((-2, -1) if role == "weights" else -2)
        return as_dtype(grad.reshape(like.shape), like.dtype).contiguous()

    def _weights_gradient(self, second_grad: Tensor) -> Tensor:
        total = second_grad.new_zeros(self.weights[0].numel(), 1, 1)
        for bent, slopes in self._bent():
            is_matrix = self.spec.planes.second == "matrix"
            products = (bent[:, None] * slopes).flatten(0, 1) if is_matrix else bent * slopes
            total = total + products * second_grad
        return total

    def _bent(self) -> list[tuple[Tensor, Tensor]]:
        """The slopes of φ_a and of a, for each leaf a in which φ is not linear."""
        pairs = zip(self.tape.seconds, self.slopes)
        return [(self._dot(row, self.slopes), slopes) for row, slopes in pairs if max(row) != ZERO]

    def _dot(self, registers: Sequence[int], factors: Sequence[Tensor | None]) -> Tensor:
        pairs = zip(registers, factors)
        terms = [self.registers[k] * x for k, x in pairs if k != ZERO and x is not None]
        return sum(terms[1:], terms[0]) if terms else self.inputs[0].new_zeros(())

    def _parts(self, x: Tensor) -> Tensors:
        planes = self.spec.planes
        parts = x.reshape(planes.total(), *self.matrix).split(self._counts())
        return parts[0][0], parts[1], parts[2]

    def _joined(self, *parts: Tensor) -> Tensor:
        whole = [part.expand(count, *self.matrix) for part, count in zip(parts, self._counts())]
        return torch.cat(whole).contiguous().view(self.spec.planes.total(), *self.shape)

    def _counts(self) -> list[int]:
        return [1, self.spec.planes.coordinates, self.spec.planes.seconds()]

    def _run(self, instructions: tuple[Instruction, ...], given: Sequence[Any]) -> None:
        registers = self.registers
        for kind, *arguments in instructions:
            if kind == "series":
                registers += self._series(registers[arguments[0]], *arguments[1:])
            elif kind in ("add", "mul"):
                a, b = registers[arguments[0]], registers[arguments[1]]
                registers.append(a + b if kind == "add" else a * b)
            elif kind == "one":
                registers.append(1.0)
            else:
                source: Any = {"number": self.numbers, "given": given}.get(kind, self.values)
                registers.append(source[arguments[0]])

    def _series(self, x: Tensor, function: int, max_order: int, number: int) -> list[Tensor]:
        parameter = DEFAULT if number < 0 else self.numbers[number]
        formulas = definition(self.tape.functions[function], parameter)
        return [formulas.value(x), *formulas.series(x, max_order)]


def _pull(planes: Planes, weights: Tensors, second_grad: Tensor, slopes: Tensor) -> Tensor:
    """The gradient, by `slopes`, of their `curvature` with themselves."""
    if planes.second == "hessian":
        square = seconds.unfolded(planes.coordinates, second_grad)
        return (square * slopes).sum(1) + square.diagonal(0, 0, 1).movedim(-1, 0) * slopes
    if weights:
        slopes = seconds.weighted(weights[0], slopes)
    elif planes.summed < planes.coordinates:
        slopes = torch.cat([slopes[: planes.summed], torch.zeros_like(slopes[planes.summed :])])
    return 2 * second_grad * slopes
