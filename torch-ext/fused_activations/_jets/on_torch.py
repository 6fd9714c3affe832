"""Runs a tape in plain PyTorch. A register is [rows, width], or broadcasts to that.

The innermost loop of a tape runs at once, along a further first dimension.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._core.activations import DEFAULT, definition
from .._core.geometry import Layout
from .._core.tensors import Run, Tensors, as_dtype, wide_dtype
from .planes import BY_INNER, FIXED, Place, pair_position, span
from .spec import JetSpec
from .tape import AFTER, BEFORE, CLOSING, EARLIER, LATER, ONE, OPENING, tape_for


def expression(spec: JetSpec, tensors: Tensors) -> Tensors:
    """The results, by operations that torch can trace and differentiate."""
    likes = [(spec.result_shape(tensors[0]), getattr(torch, spec.dtype))] * spec.with_value
    likes += [(x.shape, x.dtype) for x, needed in zip(tensors, spec.needed) if needed]
    outputs = []
    for parts, (shape, dtype) in zip(_Runner(spec, tensors).run(tensors), likes):
        whole = torch.cat([parts[start] for start in sorted(parts)] or [tensors[0].new_empty(0)])
        outputs.append(as_dtype(whole, dtype).contiguous().view(shape))
    return tuple(outputs)


def prepare(spec: JetSpec, tensors: Tensors, layouts: list[Layout]) -> Run:
    """`expression` with less traffic to memory, if the tape has no loop."""
    runner = _Runner(spec, tensors)
    if runner.tape.sections[OPENING]:
        return partial(expression, spec)
    instructions, last_reads = runner.tape.sections[BEFORE], {}
    for n, it in enumerate(instructions):
        reads = {"total": it[2::3] + it[3::3], "series": it[1:2], "store": it[4:]}.get(it[0], ())
        last_reads.update(dict.fromkeys(set(reads) - {ONE}, n))
    dead: list[list[int]] = [[] for _ in instructions]
    for register, n in last_reads.items():
        dead[n].append(register)
    return partial(runner.run_in_place, layouts, dead)


class _Runner:
    """Runs one tape, on tensors that are like the examples."""

    def __init__(self, spec: JetSpec, examples: Tensors) -> None:
        (self.tape, self.numbers), self.count = tape_for(spec), spec.planes.coordinates
        self.matrix = rows, width = spec.matrix(examples[0])
        self.wide = wide_dtype(examples)
        inputs, results = spec.stacks(examples)
        self.shapes = [
            [(planes, rows if down else 1, width if across else 1) for planes, down, across in own]
            for own in (inputs, results)
        ]
        self.summed_axes = [[1] * (not down) + [2] * (not across) for _, down, across in results]

    def run(self, tensors: Tensors) -> list[dict[int, Tensor]]:
        """The planes of each result, by their first position."""
        stacks = [as_dtype(x, self.wide).reshape(to) for x, to in zip(tensors, self.shapes[0])]
        stored: list[dict[int, Tensor]] = [{} for _ in self.summed_axes]
        sections, zero = self.tape.sections, stacks[0].new_zeros(())
        # One `unbind` is quicker to differentiate than an index for each plane.
        inputs = [x if sections[OPENING] else x.unbind() for x in stacks]

        def run(section: int, before: list[Any], outer: int | None = None) -> list[Any]:
            registers = [*before]
            for it in sections[section]:
                if it[0] == "load":
                    registers.append(self._planes(inputs[it[1]], it[2:], outer, section == EARLIER))
                elif it[0] == "store":
                    start, end = span(it[2:4], self.count, outer)
                    stored[it[1]][start] = self._fitted(registers[it[4]], it[1], end - start)
                elif it[0] == "total":
                    registers.append(_total(it, registers, zero))
                else:
                    registers += self._other(it, registers)
            return registers

        def sums(section: int, registers: list[Any]) -> list[Tensor]:
            return [registers[k].sum(0) for k in self.tape.addends[section]]

        registers, totals = run(BEFORE, []), []  # type: list[Any], list[Tensor]
        for outer in range(self.count) if sections[LATER] else [None]:
            own = run(OPENING, registers, outer)
            for loop in LATER, EARLIER:
                own += [x[None] for x in sums(loop, run(loop, own, outer))]
            turn = sums(CLOSING, run(CLOSING, own, outer))
            totals = [a + b for a, b in zip(totals, turn)] if totals else turn
        run(AFTER, registers + totals)
        return stored

    def run_in_place(
        self, layouts: list[Layout], dead: list[list[int]], tensors: Tensors
    ) -> Tensors:
        """A total is built where it is to be stored. `dead` says when to drop each register."""
        results = tuple([layout.allocate_like(tensors[0]) for layout in layouts])
        outputs = [x.view(shape).unbind() for x, shape in zip(results, self.shapes[1])]
        inputs = [
            as_dtype(x, self.wide).view(shape).expand(-1, *self.matrix).unbind()
            for x, shape in zip(tensors, self.shapes[0])
        ]
        instructions, zero = self.tape.sections[BEFORE], tensors[0].new_zeros((), dtype=self.wide)
        registers: list[Any] = []
        for it, following, unused in zip(instructions, (*instructions[1:], ("",)), dead):
            if it[0] == "load":
                registers.append(inputs[it[1]][it[2]])
            elif it[0] == "total":
                is_stored = following[0] == "store" and following[4] == len(registers)
                out = outputs[following[1]][following[2]] if is_stored else zero
                if out.shape != self.matrix or out.dtype is not self.wide:
                    out = zero.new_empty(self.matrix)
                registers.append(_total(it, registers, zero, out))
            elif it[0] != "store":
                registers += self._other(it, registers)
            elif (out := outputs[it[1]][it[2]]) is not (values := registers[it[4]]):
                out.copy_(self._fitted(values, it[1], 1)[0] if self.summed_axes[it[1]] else values)
            for k in unused:
                registers[k] = None
        return results

    def _planes(self, stack: Any, place: Place, outer: int | None, is_earlier: bool) -> Tensor:
        if place[1] == FIXED:
            return stack[place[0]]
        if outer is None or not is_earlier:
            start, end = span(place, self.count, outer)
            return stack[start:end]
        if place[1] == BY_INNER:
            return stack[place[0] : place[0] + outer + 1]
        lows = torch.arange(outer + 1, device=stack.device)
        return stack.index_select(0, place[0] + pair_position(lows, outer, self.count))

    def _fitted(self, values: Tensor, result: int, count: int) -> Tensor:
        """That many planes of a result, which are sums where it has no rows or no columns."""
        values, axes = values.expand(count, *self.matrix), self.summed_axes[result]
        return values.sum(axes, keepdim=True) if axes else values

    def _other(self, it: Sequence[Any], registers: list[Any]) -> Sequence[Any]:
        if it[0] == "number":
            return [self.numbers[it[1]]]
        parameter = DEFAULT if it[4] < 0 else self.numbers[it[4]]
        return _series(self.tape.functions[it[2]], parameter, registers[it[1]], it[3])


def _total(it: Sequence[Any], registers: list[Any], zero: Tensor, out: Any = None) -> Tensor:
    """Each term takes one of torch's operations. A register may be a plain number."""
    total, constant = zero, 0.0
    for t in range(1, len(it), 3):
        k, x, y = it[t], registers[it[t + 1]], 1.0 if it[t + 2] == ONE else registers[it[t + 2]]
        x, y = (x, y) if isinstance(x, Tensor) else (y, x)
        if not isinstance(x, Tensor):
            constant += k * x * y
        elif isinstance(y, Tensor) and total is zero and k == 1:
            total = torch.mul(x, y, out=out)
        elif isinstance(y, Tensor):
            total = torch.addcmul(total, x, y, value=k, out=out)
        elif total is not zero:
            total = torch.add(total, x, alpha=k * y, out=out)
        else:
            total = x if k * y == 1 else torch.mul(x, k * y, out=out)
    return torch.add(total, constant, out=out) if constant else total


def _series(function: str, parameter: float, x: Tensor, max_order: int) -> list[Tensor]:
    """A function's value and derivatives.

    As in torch's own backward, those of tanh come from its value, by Leibniz's rule on 1 - tanh².
    The general series keeps more digits far out in a tail, but takes several times as long.
    """
    if function != "tanh" or max_order > 8:
        formulas = definition(function, parameter)
        return [formulas.value(x), *formulas.series(x, max_order)]
    series, one, zero = [x.tanh()], x.new_ones(()), x.new_zeros(())
    for n in range(max_order):
        total = zero if n else one
        for k in range(n // 2 + 1):
            ways = math.comb(n, k)
            total = torch.addcmul(total, series[k], series[n - k], value=-ways * (1 + (2 * k < n)))
        series.append(total)
    return series
