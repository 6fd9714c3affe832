"""Tries each binary of the Hopper kernel on a small problem, before it is trusted with a real one.

That kernel is written in Gluon, whose meaning could change with a release of Triton, and which only
a GPU can run. The trial's numbers lie on a coarse grid. Their sums are thus exact in float32, and
the kernel must round each projection just as float64 arithmetic does.
"""

from __future__ import annotations

from functools import partial
from typing import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.tensors import Run, Tensors
from .._host.devices import hopper_processors
from .._pointwise import on_torch
from .._pointwise.forms import Form
from .._runtime.cache import Cache
from . import hopper
from .linear import is_transposed
from .settings import Projecting

Draw = Callable[..., Tensor]  # From a shape to a random tensor.

# Every size ends within a tile or a step, and each program gets several tiles.
_TOKENS, _WIDTH, _DEPTH, _PROGRAMS, _RANKS = 300, 328, 392, 2, (72, 16)

_passed: Cache[bool] = Cache(1024)


def forward(settings: Projecting, tensors: Tensors) -> Run | None:
    (form, group, keeps, _), transposed = settings, is_transposed(tensors[1])
    rows, ranks = _WIDTH * (2 if form.spec.layout else 1), _RANKS[: len(group.layers)]

    def problem(draw: Draw) -> tuple[Tensors, Tensors]:
        x, xA = draw(_TOKENS, _DEPTH), draw(_TOKENS, sum(ranks))
        given, projections = [x] * (len(tensors) - 1) + [xA], []
        for (weight, bias, lora_B, scaling, *_), share in zip(group.layers, xA.split(ranks, 1)):
            given[weight] = _weight(draw, rows, _DEPTH, transposed)
            exact = F.linear(x.double(), given[weight].double())
            if bias:
                given[bias] = draw(rows)
                exact += given[bias]
            if lora_B:
                given[lora_B] = _weight(draw, rows, share.shape[1], False)
                exact += scaling * F.linear(share.double(), given[lora_B].double())
            projections.append(exact.to(x.dtype).double())
        hidden = on_torch.expression(form, tuple(projections))
        return tuple(given), hidden + tuple(projections) * keeps

    return after_trial(partial(hopper.forward, settings), problem, tensors, (settings, transposed))


def backward(form: Form, tensors: Tensors) -> Run | None:
    columns, count = _WIDTH * (2 if form.spec.layout else 1), len(form.operand_counts) - 1
    transposed, depths = (
        is_transposed(tensors[count + 1]),
        [_DEPTH, *_RANKS[:1] * len(tensors[count + 3 :])],
    )

    def problem(draw: Draw) -> tuple[Tensors, Tensors]:
        inputs = [draw(_TOKENS, columns) for _ in range(count)]
        pairs = [(draw(_TOKENS, n), _weight(draw, n, _WIDTH, transposed)) for n in depths]
        exact = torch.stack([left.double() @ right.double() for left, right in pairs]).sum(0)
        operands = tuple([x.to(inputs[0].dtype).double() for x in (*inputs, exact)])
        return (*inputs, *[x for pair in pairs for x in pair]), on_torch.expression(form, operands)

    binary = (form, transposed, len(depths))
    return after_trial(partial(hopper.backward, form), problem, tensors, binary)


def _weight(draw: Draw, rows: int, columns: int, transposed: bool) -> Tensor:
    return (draw(columns, rows).t() if transposed else draw(rows, columns)) / 16


def after_trial(
    prepare: Callable[[Tensors, int], Run],
    problem: Callable[[Draw], tuple[Tensors, Tensors]],
    tensors: Tensors,
    binary: object,
) -> Run | None:
    """The run for `tensors`, or None while a graph is being captured and the trial is still due.

    `problem` returns inputs for the same binary, and their true results.
    """
    device, dtype = tensors[0].device, tensors[0].dtype
    if not _passed.get((binary, device, dtype)):
        with torch.cuda.device(device):
            if torch.cuda.is_current_stream_capturing():
                return None
            generator = torch.Generator(device).manual_seed(0)
            integers = partial(torch.randint, -8, 9, generator=generator, device=device)
            given, expected = problem(lambda *shape: integers(shape).to(dtype) / 4)
            _compare(prepare(given, _PROGRAMS)(given), expected)
        _passed.put((binary, device, dtype), True)
    return prepare(tensors, hopper_processors(device))


def _compare(results: Tensors, expected: Tensors) -> None:
    """Every element must be right, up to its rounding and a small share of a typical element."""
    verdicts = []
    for result, true in zip(results, expected):
        error, size = (result.double() - true).abs(), true.to(result.dtype).double().abs()
        typical = size.nan_to_num(posinf=0).mean()
        allowed = 2**-7 * size + 2**-10 * typical + torch.finfo(result.dtype).tiny
        verdicts.append(((error <= allowed) | size.isinf()).all())
    # Waiting for an event is not an error under `torch.cuda.set_sync_debug_mode`, as `item` is.
    passed, copied = torch.stack(verdicts).all().to("cpu", non_blocking=True), torch.cuda.Event()
    copied.record()
    copied.synchronize()
    if not passed:
        raise RuntimeError("its trial gave other results than plain PyTorch")
