"""Runs a tape in plain PyTorch. A register is [planes, rows, width], or broadcasts to that.

The innermost loop of a tape runs at once, along the first dimension.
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
from .._core.tensors import Run, Tensors, any_float64, as_dtype
from .planes import BY_INNER, BY_PAIR, Place, pair_position, span
from .spec import JetSpec, Stack
from .tape import AFTER, BEFORE, CLOSING, EARLIER, LATER, ONE, OPENING, Tape, tape_for

_CACHED_BYTES = 2**17  # How much of a plane each CPU thread takes at once.


def expression(spec: JetSpec, tensors: Tensors) -> Tensors:
    """The results, by operations that torch can trace and differentiate."""
    (inputs, results), matrix = spec.stacks(tensors), spec.matrix(tensors[0])
    wide = torch.float64 if any_float64(tensors) else torch.float32
    stacks = [as_dtype(x, wide).reshape(_shape(s, *matrix)) for x, s in zip(tensors, inputs)]
    work = _Work(*tape_for(spec), spec.planes.coordinates, stacks, matrix, results)
    work.run()
    likes = [(spec.result_shape(tensors[0]), getattr(torch, spec.dtype))] * spec.with_value
    likes += [(x.shape, x.dtype) for x, needed in zip(tensors, spec.needed) if needed]
    outputs = []
    for parts, (shape, dtype) in zip(work.stored, likes):
        whole = torch.cat([parts[start] for start in sorted(parts)] or [work.zero[:0]])
        outputs.append(as_dtype(whole, dtype).contiguous().view(shape))
    return tuple(outputs)


def prepare(spec: JetSpec, tensors: Tensors, layouts: list[Layout]) -> Run:
    """`expression` with less traffic: it writes in place, and on a CPU stays within the cache."""
    (inputs, results), (rows, width) = spec.stacks(tensors), spec.matrix(tensors[0])
    tape, numbers = tape_for(spec)
    wide = torch.float64 if any_float64(tensors) else torch.float32
    elements = _CACHED_BYTES * torch.get_num_threads() // wide.itemsize
    pieces = max(round(rows * width / elements), 1) if tensors[0].is_cpu else 1
    height = max(math.ceil(rows / pieces), 1)
    start_work = partial(_WorkInPlace, tape, numbers, spec.planes.coordinates)
    notes = _notes(tape, results)

    def run(tensors: Tensors) -> Tensors:
        outputs = [layout.allocate_like(tensors[0]) for layout in layouts]
        sources = [x.view(_shape(s, rows, width)) for x, s in zip(tensors, inputs)]
        targets = [x.view(_shape(s, rows, width)) for x, s in zip(outputs, results)]
        sums = [
            x if s.has_rows else torch.zeros_like(x, dtype=wide) for x, s in zip(targets, results)
        ]
        for top in range(0, rows, height):
            size = min(height, rows - top)
            ins, outs = (
                [x.narrow(1, top, size) if s.has_rows and size < rows else x for x, s in zip(*both)]
                for both in ((sources, inputs), (sums, results))
            )
            start_work([as_dtype(x, wide) for x in ins], (size, width), results, outs, notes).run()
        for target, total in zip(targets, sums):
            if target is not total:
                target.copy_(total)
        return tuple(outputs)

    return run


def _shape(stack: Stack, rows: int, width: int) -> tuple[int, int, int]:
    return stack.planes, rows if stack.has_rows else 1, width if stack.has_columns else 1


class _Work:
    """One run of a tape. `stored` gets the planes of each result, by their first position."""

    def __init__(
        self,
        tape: Tape,
        numbers: list[float],
        coordinates: int,
        inputs: list[Tensor],
        matrix: tuple[int, int],
        results: list[Stack],
    ) -> None:
        self.tape, self.numbers, self.coordinates = tape, numbers, coordinates
        self.matrix, self.results, self.zero = matrix, results, inputs[0].new_zeros((1, 1, 1))
        self.inputs = [self._addressable(x) for x in inputs]
        self.stored: list[dict[int, Tensor]] = [{} for _ in results]
        self.outer: int | None = None

    def run(self) -> None:
        registers = self._section(BEFORE, [])
        if not self.tape.sections[OPENING]:
            return
        sums: list[Tensor] = []
        for outer in range(self.coordinates) if self.tape.sections[LATER] else [None]:
            self.outer = outer
            own = self._section(OPENING, [*registers])
            for loop in LATER, EARLIER:
                own += self._sums(loop, self._section(loop, [*own]))
            turn = self._sums(CLOSING, self._section(CLOSING, own))
            sums = [a + b for a, b in zip(sums, turn)] if sums else turn
        self._section(AFTER, registers + sums)

    def _sums(self, section: int, registers: list[Any]) -> list[Tensor]:
        addends = [registers[k] for k in self.tape.addends[section]]
        return [x if x.shape[0] == 1 else x.sum(0, keepdim=True) for x in addends]

    def _section(self, section: int, registers: list[Any]) -> list[Any]:
        for n, (kind, *arguments) in enumerate(self.tape.sections[section]):
            if kind == "total":
                registers.append(self._total(arguments, registers, (section, n)))
            elif kind == "load":
                place = arguments[1], arguments[2]
                registers.append(self._planes(self.inputs[arguments[0]], place, section))
            elif kind == "store":
                self._store(arguments[0], (arguments[1], arguments[2]), registers[arguments[3]])
            elif kind == "series":
                parameter = DEFAULT if arguments[3] < 0 else self.numbers[arguments[3]]
                function = self.tape.functions[arguments[1]]
                registers += _series(function, parameter, registers[arguments[0]], arguments[2])
            else:
                registers.append(self.numbers[arguments[0]])
        return registers

    def _addressable(self, x: Tensor) -> Any:
        """One split is quicker than a slice for each plane, above all to differentiate."""
        return x if self.tape.sections[OPENING] or x.shape[0] == 0 else x.split(1)

    def _planes(self, stack: Any, place: Place, section: int) -> Tensor:
        if not isinstance(stack, Tensor):
            return stack[place[0]]
        if section != EARLIER or self.outer is None:
            start, end = span(place, self.coordinates, self.outer)
            return stack[start:end]
        if place[1] == BY_INNER:
            return stack[place[0] : place[0] + self.outer + 1]
        lows = torch.arange(self.outer + 1, device=stack.device)
        return stack.index_select(0, place[0] + pair_position(lows, self.outer, self.coordinates))

    def _total(self, terms: Sequence[Any], registers: list[Any], at: tuple[int, int]) -> Tensor:
        total = self.zero
        for t in range(0, len(terms), 3):
            total = _plus(total, total is self.zero, *_factors(terms[t : t + 3], registers))
        return total

    def _store(self, result: int, place: Place, values: Tensor) -> None:
        start, end = span(place, self.coordinates, self.outer)
        self.stored[result][start] = self._fitted(result, values, end - start)

    def _fitted(self, result: int, values: Tensor, count: int) -> Tensor:
        """The values, spread over the matrix and then summed where the result has no extent."""
        _, has_rows, has_columns = self.results[result]
        values, axes = values.expand(count, *self.matrix), [1] * (not has_rows)
        axes += [2] * (not has_columns)
        return values.sum(axes, keepdim=True) if axes else values


class _WorkInPlace(_Work):
    """It builds each total where it is to be stored, and drops each register after its last use."""

    def __init__(self, *arguments: Any) -> None:
        *common, outputs, self.notes = arguments
        super().__init__(*common)
        self.outputs = [self._addressable(x) for x in outputs]

    def _total(self, terms: Sequence[Any], registers: list[Any], at: tuple[int, int]) -> Tensor:
        (store, dead), out = self.notes[at], None
        if store and store[3] == len(registers):
            out = self._planes(self.outputs[store[0]], store[1:3], BEFORE)
            out = out if out.dtype is self.zero.dtype else None
        total, is_own = self.zero, False
        for t in range(0, len(terms), 3):
            k, a, b = _factors(terms[t : t + 3], registers)
            into = total if is_own and out is None else out
            shapes = [x.shape for x in (total, a, b) if x is not None]
            if into is not None and into.shape != tuple(map(max, *shapes, (1, 1, 1))):
                into = None
            total = _plus(total, total is self.zero, k, a, b, into)
            is_own = total is not a
        for k in dead:
            registers[k] = None
        return total

    def _store(self, result: int, place: Place, values: Tensor) -> None:
        out = self._planes(self.outputs[result], place, BEFORE)
        if not self.results[result].has_rows:
            out += self._fitted(result, values, len(out))
        elif values.data_ptr() != out.data_ptr():
            out.copy_(self._fitted(result, values, len(out)))


def _notes(tape: Tape, results: list[Stack]) -> dict[tuple[int, int], tuple[Any, list[int]]]:
    """For each total: any store of whole planes that follows, and the registers that it reads last."""
    notes, read_later = {}, set()
    for section in reversed(range(len(tape.sections))):
        read_later.update(tape.addends[section])
        instructions = tape.sections[section]
        for n in reversed(range(len(instructions))):
            kind, *arguments = instructions[n]
            reads = {"series": arguments[:1], "store": arguments[3:]}.get(kind, [])
            if kind == "total":
                reads = [*arguments[1::3], *arguments[2::3]]
                following = instructions[n + 1] if n + 1 < len(instructions) else ("",)
                is_stored = following[0] == "store" and all(results[following[1]][1:])
                dead = [k for k in set(reads) - read_later if k != ONE]
                notes[section, n] = following[1:] if is_stored else None, dead
            read_later.update(reads)
    return notes


def _factors(term: Sequence[Any], registers: list[Any]) -> tuple[float, Any, Any]:
    """A term as a number and up to two tensors."""
    k, a, b = term[0], registers[term[1]], 1.0 if term[2] == ONE else registers[term[2]]
    if not isinstance(a, Tensor):
        a, b = b, a
    if isinstance(b, Tensor):
        return k, a, b
    return (k * b, a, None) if isinstance(a, Tensor) else (k * a * b, None, None)


def _plus(total: Tensor, is_zero: bool, k: float, a: Any, b: Any, out: Any = None) -> Tensor:
    """total + k·a·b, in one operation at most."""
    if a is None:
        return torch.add(total, k, out=out)
    if b is None and is_zero:
        return a if k == 1 else torch.mul(a, k, out=out)
    if b is None:
        return torch.add(total, a, alpha=k, out=out)
    if is_zero and k == 1:
        return torch.mul(a, b, out=out)
    return torch.addcmul(total, a, b, value=k, out=out)


def _series(function: str, parameter: float, x: Tensor, max_order: int) -> list[Tensor]:
    """A function's value and derivatives.

    As in torch's own backward, those of tanh come from its value, by Leibniz's rule on 1 - tanh².
    The general series keeps more digits far out in a tail, but takes several times as long.
    """
    if function != "tanh" or max_order > 8:
        formulas = definition(function, parameter)
        return [formulas.value(x), *formulas.series(x, max_order)]
    series = [x.tanh()]
    for n in range(max_order):
        total = x.new_full((), n == 0)
        for k in range(n // 2 + 1):
            ways = math.comb(n, k) * (1 + (2 * k < n))
            total = torch.addcmul(total, series[k], series[n - k], value=-ways)
        series.append(total)
    return series
