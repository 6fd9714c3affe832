"""Works out the arguments of kernels-src/hopper.py, and tries each binary before trusting it.

That kernel is written in Gluon, whose meaning could change with a release of Triton, and which only
a GPU can run. So before a binary first runs, it is compared with plain PyTorch on a small problem.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.geometry import Layout, View, row_major
from .._core.spec import Spec
from .._core.tensors import Run, Tensors
from .._host.devices import hopper_processors
from .._kernels.gluon_names import TensorDescriptor, gl
from .._kernels.hopper import multiply_and_apply
from .._pointwise import on_torch
from .._pointwise.forms import Form, Kind
from .._pointwise.on_triton import places_of_sums, rule_for
from .._runtime.cache import Cache
from .._runtime.kernel_arguments import formula_for, options_used
from .._runtime.launch import Launch
from .linear import is_transposed
from .settings import MLP
from .views import projection_views

_SHARED = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2)

# Every size ends within a tile or a step, and two programs get several tiles each.
_TRIAL_TOKENS, _TRIAL_WIDTH, _TRIAL_DEPTH, _TRIAL_PROGRAMS = 300, 328, 392, 2
_passed: Cache[bool] = Cache(1024)
TUNE = {True: (184, 0, "evict_first"), False: (200, 0, "evict_first")}


def forward(mlp: MLP, keeps: bool, tensors: Tensors, programs: int) -> Run:
    x, shape, spec = tensors[0], mlp.product_shape(tensors), mlp.activation.spec
    kept = row_major((*shape[:-1], len(tensors[1])), x.dtype)
    allocated = [row_major(shape, x.dtype)] + [kept] * (len(mlp.biased) * keeps)
    targets = [
        View(0),
        *[v for i in range(1, len(allocated)) for v in _columns(spec, i, shape[-1])],
    ]
    sources, biases = projection_views(mlp, tensors)
    return _launch(
        mlp.activation, tensors, sources, allocated, (), targets, programs,
        width=shape[-1], stored=range(len(targets)), biases=biases, transposed=is_transposed(tensors[1]),
    )  # fmt: skip


def backward(form: Form, tensors: Tensors, programs: int) -> Run:
    *inputs, rows, weight = tensors
    width, with_product = weight.shape[1], form.kind is Kind.GRADIENTS_AND_VALUE
    gradients = form.results[: len(form.results) - with_product]
    overwritten = [result.like or 0 for result in gradients if result.overwrites]
    allocated = [] if overwritten else [row_major(inputs[0].shape, rows.dtype)] * len(gradients)
    allocated += [row_major((*inputs[0].shape[:-1], width), rows.dtype)] * with_product
    first = len(allocated) if overwritten else 0  # A launch lists what it overwrites last.
    targets = [v for i in range(len(gradients)) for v in _columns(form.spec, first + i, width)]
    targets += [View(len(allocated) - 1)] * with_product
    saved = [view for i in range(len(inputs)) for view in _columns(form.spec, i, width)]
    run = _launch(
        form, tensors, [View(len(inputs)), View(len(inputs) + 1), *saved], allocated, overwritten,
        targets, programs,
        width=width, stored=places_of_sums(form), biases=(0,), transposed=not is_transposed(weight),
    )  # fmt: skip
    return lambda tensors: (results := run(tensors))[first:] + results[:first]


def _columns(spec: Spec, index: int, width: int) -> list[View]:
    """A dense tensor of projections or of their gradients, or its halves if it is packed."""
    return [View(index, h.start) for h in spec.halves(2 * width)] if spec.layout else [View(index)]


def _launch(
    form: Form,
    tensors: Tensors,
    sources: list[View],
    allocated: list[Layout],
    overwritten: Sequence[int],
    targets: list[View],
    programs: int,
    *,
    width: int,
    stored: Sequence[int],
    biases: tuple[int, ...],
    transposed: bool,
) -> Run:
    """The first sources are the operands of the matrix product, and the last are the saved ones."""
    x, weight = tensors[sources[0].tensor], tensors[sources[1].tensor]
    tokens, depth, columns = math.prod(x.shape[:-1]), x.shape[-1], 256 // len(biases)
    shape, block = (
        ([depth, width], [64, columns]) if transposed else ([width, depth], [columns, 64])
    )
    descriptors = [TensorDescriptor(x, [tokens, depth], [depth, 1], [128, 64], _SHARED)]
    descriptors += [
        TensorDescriptor(weight, shape, [max(weight.stride()), 1], block, _SHARED)
    ] * len(biases)
    is_backward, spec = form.kind is not Kind.VALUE, form.spec
    rule, rule_argument = rule_for(form)
    registers, instruction, warps = TUNE[is_backward]
    arguments = dict(  # These are in the order of the kernel's parameters.
        **({"second_weight": None} if len(biases) == 1 else {}),
        tokens=tokens,
        width=width,
        depth=depth,
        stride=2 * width if spec.layout else width,
        given_options=tuple(spec.options),
        OPTIONS_USED=options_used(spec.options),
        RULE=rule,
        RULE_ARGUMENT=rule_argument,
        FORMULA=formula_for(spec.activation, tensors),
        SAVED=(1 + form.gated) * is_backward,
        STORED=tuple(stored),
        PRODUCT=2 if is_backward else 0,
        BIASES=biases,
        TRANSPOSED=transposed,
        REGISTERS=registers,
        PREFETCH=instruction,
        EVICT=warps,
    )
    tiles = -(-tokens // 128) * -(-width // columns)
    return Launch(
        multiply_and_apply, min(programs, tiles), list(arguments.values()),
        tensors, allocated, overwritten, sources, targets, descriptors, num_warps=4, maxnreg=168,
    ).run  # fmt: skip


def checked_forward(mlp: MLP, keeps: bool, tensors: Tensors) -> Run | None:
    rows, transposed = (
        _TRIAL_WIDTH * (2 if mlp.activation.spec.layout else 1),
        is_transposed(tensors[1]),
    )

    def trial(draw: Callable[..., Tensor]) -> tuple[Tensors, Tensors]:
        weights = [_weight(draw, rows, _TRIAL_DEPTH, transposed) for _ in mlp.biased]
        given = (
            draw(_TRIAL_TOKENS, _TRIAL_DEPTH),
            *weights,
            *[draw(rows) for b in mlp.biased if b],
        )
        exact = [[x.double() for x in (given[0], *linear)] for linear in mlp.linears(given)]
        projections = tuple([F.linear(*operands).to(given[0].dtype) for operands in exact])
        product = on_torch.expression(mlp.activation, tuple([x.double() for x in projections]))
        return given, product + projections * keeps

    return _checked(partial(forward, mlp, keeps), trial, tensors, (mlp, keeps, transposed))


def checked_backward(form: Form, tensors: Tensors) -> Run | None:
    columns, transposed = _TRIAL_WIDTH * (2 if form.spec.layout else 1), is_transposed(tensors[-1])

    def trial(draw: Callable[..., Tensor]) -> tuple[Tensors, Tensors]:
        inputs = [draw(_TRIAL_TOKENS, columns) for _ in tensors[:-2]]
        rows, weight = (
            draw(_TRIAL_TOKENS, _TRIAL_DEPTH),
            _weight(draw, _TRIAL_DEPTH, _TRIAL_WIDTH, transposed),
        )
        operands = (*[x.double() for x in inputs], rows.double() @ weight.double())
        return (*inputs, rows, weight), on_torch.expression(form, operands)

    return _checked(partial(backward, form), trial, tensors, (form, transposed))


def _weight(draw: Callable[..., Tensor], rows: int, columns: int, transposed: bool) -> Tensor:
    return (draw(columns, rows).t() if transposed else draw(rows, columns)) / 16


def _checked(
    prepare: Callable[[Tensors, int], Run],
    trial: Callable[..., tuple[Tensors, Tensors]],
    tensors: Tensors,
    binary: object,
) -> Run | None:
    """The run for `tensors`, or None while a graph is being captured and a trial is still due.

    `trial` takes a function that draws random tensors, and returns inputs and their true results.
    """
    device, dtype = tensors[0].device, tensors[0].dtype
    if not _passed.get((binary, device, dtype)):
        with torch.cuda.device(device), torch.no_grad():
            if torch.cuda.is_current_stream_capturing():
                return None
            random = torch.Generator(device).manual_seed(0)
            given, expected = trial(
                partial(torch.randn, generator=random, dtype=dtype, device=device)
            )
            _compare(prepare(given, _TRIAL_PROGRAMS)(given), expected)
        _passed.put((binary, device, dtype), True)
    return prepare(tensors, hopper_processors(device))


def _compare(results: Tensors, expected: Tensors) -> None:
    """Each element must be right, up to a projection that rounds the other way."""
    verdicts = []
    for result, true in zip(results, expected):
        error, true = (result.double() - true).abs(), true.to(result.dtype).double().abs()
        allowed = 2**-5 * (true + true.nan_to_num(posinf=0).mean()) + torch.finfo(result.dtype).tiny
        verdicts.append(((error <= allowed) | true.isinf()).all())
    # Waiting for an event is not an error under `torch.cuda.set_sync_debug_mode`, as `item` is.
    passed, copied = torch.stack(verdicts).all().to("cpu", non_blocking=True), torch.cuda.Event()
    copied.record()
    copied.synchronize()
    if not passed:
        raise RuntimeError("its trial gave other results than plain PyTorch")
