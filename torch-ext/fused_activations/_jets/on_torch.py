"""Runs a tape in plain PyTorch. A register is [rows, width], or broadcasts to that.

The innermost loop of a tape runs at once, along a further first dimension.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from .._core.activations import DEFAULT, definition
from .._core.geometry import Layout
from .._core.tensors import Run, Tensors, any_float64, as_dtype
from .._host.dynamo import constant
from .planes import BY_INNER, FIXED, Place, pair_position, span
from .spec import JetSpec, Stack
from .tape import AFTER, BEFORE, CLOSING, EARLIER, LATER, ONE, OPENING, Instruction, Tape, tape_for

Sections = Sequence[Sequence[Instruction]]


def expression(spec: JetSpec, tensors: Tensors) -> Tensors:
    """The results, by operations that torch can trace and differentiate."""
    (inputs, results), matrix = spec.stacks(tensors), spec.matrix(tensors[0])
    wide = torch.float64 if any_float64(tensors) else torch.float32
    stacks = [as_dtype(x, wide).reshape(_shape(s, *matrix)) for x, s in zip(tensors, inputs)]
    tape, numbers = tape_for(spec)
    work = _Work(spec, tape, numbers, stacks, matrix, results, ())
    work.run(_constant_sections(tape.sections))
    likes = [(spec.result_shape(tensors[0]), getattr(torch, spec.dtype))] * spec.with_value
    likes += [(x.shape, x.dtype) for x, needed in zip(tensors, spec.needed) if needed]
    outputs = []
    for parts, (shape, dtype) in zip(work.stored, likes):
        whole = torch.cat([parts[start] for start in sorted(parts)] or [work.zero.new_empty(0)])
        outputs.append(as_dtype(whole, dtype).contiguous().view(shape))
    return tuple(outputs)


def prepare(spec: JetSpec, tensors: Tensors, layouts: list[Layout]) -> Run:
    """`expression` with less traffic to memory: it works in place, and frees what it has used."""
    (inputs, results), matrix = spec.stacks(tensors), spec.matrix(tensors[0])
    (tape, numbers), wide = tape_for(spec), torch.float64 if any_float64(tensors) else torch.float32
    is_direct = tuple(all(s[1:]) and x.dtype is wide for s, x in zip(results, layouts))
    sections = _in_place(tape, tuple(inputs), is_direct)
    shapes = [[_shape(s, *matrix) for s in stacks] for stacks in (inputs, results)]

    def run(tensors: Tensors) -> Tensors:
        outputs = tuple([layout.allocate_like(tensors[0]) for layout in layouts])
        sources = [as_dtype(x, wide).view(shape) for x, shape in zip(tensors, shapes[0])]
        targets = [x.view(shape) for x, shape in zip(outputs, shapes[1])]
        _Work(spec, tape, numbers, sources, matrix, results, targets).run(sections)
        return outputs

    return run


def _shape(stack: Stack, rows: int, width: int) -> tuple[int, int, int]:
    return stack.planes, rows if stack.has_rows else 1, width if stack.has_columns else 1


# `_Work` runs a tape whose totals are ("total", terms, target, first in place, dead registers).
# From that term on, the total is built in the place `target` of a result, or if that is None, in
# the tensor that the term before has made. The dead registers are not read again.


@constant
def _constant_sections(sections: Any) -> Any:
    return tuple(
        tuple(("total", _terms(it), None, len(it), ()) if it[0] == "total" else it for it in each)
        for each in sections
    )


def _terms(total: Instruction) -> tuple[Any, ...]:
    return tuple(zip(total[1::3], total[2::3], total[3::3]))


@lru_cache(maxsize=1024)
def _in_place(tape: Tape, inputs: tuple[Stack, ...], is_direct: tuple[bool, ...]) -> Sections:
    """A total is built in place from the term on at which it has its final shape.

    A shape is a set of bits: rows, columns, and each loop. `is_direct` has a flag for each result.
    """
    last_read = {}
    for section, instructions in enumerate(tape.sections):
        for n, (kind, *arguments) in enumerate(instructions):
            reads = {"total": arguments[1::3] + arguments[2::3], "store": arguments[3:]}
            last_read.update(
                dict.fromkeys(reads.get(kind, arguments[:1] * (kind == "series")), (section, n))
            )
        last_read.update(dict.fromkeys(tape.addends[section], (section, -1)))

    sections, shapes, starts = [], [], {}  # type: list[Any], list[int], dict[int, int]
    for section, instructions in enumerate(tape.sections):
        starts[section], own = len(shapes), list(instructions)
        for n, (kind, *arguments) in enumerate(instructions):
            if kind == "load":
                _, has_rows, has_columns = inputs[arguments[0]]
                shapes.append(has_rows + 2 * has_columns + 4 * _LOOP_BITS[arguments[2]])
            elif kind == "series":
                shapes += [shapes[arguments[0]]] * (arguments[2] + 1)
            elif kind == "number":
                shapes.append(0)
            elif kind == "total":
                terms, so_far = _terms(instructions[n]), [0]
                for _, a, b in terms:
                    so_far.append(so_far[-1] | shapes[a] | (0 if b == ONE else shapes[b]))
                first, target = so_far.index(so_far[-1]) - 1, None
                for store in instructions[n + 1 : n + 2]:
                    is_own = store[0] == "store" and store[4] == len(shapes) and is_direct[store[1]]
                    if is_own and so_far[-1] == 3 + 4 * _LOOP_BITS[store[3]]:
                        target = store[1:4]
                dead = {x for term in terms for x in term[1:] if last_read[x] == (section, n)}
                own[n] = kind, terms, target, first, tuple(dead - {ONE})
                shapes.append(so_far[-1])
        if section in (LATER, EARLIER, CLOSING):
            sums = [shapes[k] & (3 if section == CLOSING else 7) for k in tape.addends[section]]
            shapes[starts[OPENING if section == CLOSING else section] :] = sums
        sections.append(own)
    return sections


_LOOP_BITS = (0, 1, 3, 3)  # For each way that a place moves.


class _Work:
    """One run of a tape. Without `outputs`, `stored` gets each result's planes by their position."""

    def __init__(
        self,
        spec: JetSpec,
        tape: Tape,
        numbers: list[float],
        inputs: Sequence[Tensor],
        matrix: tuple[int, int],
        results: list[Stack],
        outputs: Sequence[Tensor],
    ) -> None:
        self.count, self.tape, self.numbers = spec.planes.coordinates, tape, numbers
        self.matrix, self.results, self.zero = matrix, results, inputs[0].new_zeros(())
        # One `unbind` is quicker than an index for each plane, above all to differentiate.
        self.inputs, self.outputs = [
            [x if tape.sections[OPENING] else x.unbind() for x in own] for own in (inputs, outputs)
        ]
        self.stored: list[dict[int, Tensor]] = [{} for _ in results]
        self.outer: int | None = None
        self.built: Any = None  # The last total, if that is in its result already.

    def run(self, sections: Sections) -> None:
        registers = self._run(sections, BEFORE, [])
        if not sections[OPENING]:
            return
        sums: list[Tensor] = []
        for outer in range(self.count) if sections[LATER] else [None]:
            self.outer = outer
            own = self._run(sections, OPENING, [*registers])
            for loop in LATER, EARLIER:
                own += self._sums(loop, self._run(sections, loop, [*own]))
            turn = self._sums(CLOSING, self._run(sections, CLOSING, own))
            sums = [a + b for a, b in zip(sums, turn)] if sums else turn
        self._run(sections, AFTER, registers + sums)

    def _sums(self, section: int, registers: list[Any]) -> list[Tensor]:
        addends = [registers[k] for k in self.tape.addends[section]]
        return [x.sum(0, keepdim=section != CLOSING) if x.dim() == 3 else x for x in addends]

    def _run(self, sections: Sections, section: int, registers: list[Any]) -> list[Any]:
        for it in sections[section]:
            if it[0] == "total":
                registers.append(self._total(registers, it[1], it[2], it[3]))
                for k in it[4]:
                    registers[k] = None
            elif it[0] == "load":
                registers.append(self._planes(self.inputs[it[1]], it[2:], section))
            elif it[0] == "store":
                self._store(it[1], it[2:4], registers[it[4]])
            elif it[0] == "series":
                parameter = DEFAULT if it[4] < 0 else self.numbers[it[4]]
                registers += _series(self.tape.functions[it[2]], parameter, registers[it[1]], it[3])
            else:
                registers.append(self.numbers[it[1]])
        return registers

    def _planes(self, stack: Any, place: Place, section: int = BEFORE) -> Tensor:
        if place[1] == FIXED:
            return stack[place[0]]
        if section != EARLIER or self.outer is None:
            start, end = span(place, self.count, self.outer)
            return stack[start:end]
        if place[1] == BY_INNER:
            return stack[place[0] : place[0] + self.outer + 1]
        lows = torch.arange(self.outer + 1, device=stack.device)
        return stack.index_select(0, place[0] + pair_position(lows, self.outer, self.count))

    def _total(self, registers: list[Any], terms: Any, target: Any, first: int) -> Tensor:
        """Each term takes one of torch's operations at most. A register may be a plain number."""
        total, out, spare = self.zero, None, None
        self.built = target and self._planes(self.outputs[target[0]], target[1:])
        for t, (k, a, b) in enumerate(terms):
            out = None if t < first else spare if target is None else self.built
            x, y = registers[a], 1.0 if b == ONE else registers[b]
            x, y = (x, y) if isinstance(x, Tensor) else (y, x)
            if isinstance(y, Tensor) and t == 0 and k == 1:
                total = torch.mul(x, y, out=out)
            elif isinstance(y, Tensor):
                total = torch.addcmul(total, x, y, value=k, out=out)
            elif not isinstance(x, Tensor):
                total = torch.add(total, k * x * y, out=out)
            elif t > 0:
                total = torch.add(total, x, alpha=k * y, out=out)
            else:
                total = x if k * y == 1 else torch.mul(x, k * y, out=out)
            spare = total if t >= first and total is not x else None
        self.built = self.built if total is self.built else None
        return total

    def _store(self, result: int, place: Place, values: Tensor) -> None:
        if self.outputs and values is self.built:
            self.built = None
            return
        _, has_rows, has_columns = self.results[result]
        start, end = span(place, self.count, self.outer)
        if not (has_rows and has_columns and self.outputs):
            axes = [1] * (not has_rows) + [2] * (not has_columns)
            values = values.expand(end - start, *self.matrix)
            values = values.sum(axes, keepdim=True) if axes else values
        if self.outputs:
            out = self._planes(self.outputs[result], place)
            out.copy_(values[0] if values.dim() > out.dim() else values)
        else:
            self.stored[result][start] = values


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
