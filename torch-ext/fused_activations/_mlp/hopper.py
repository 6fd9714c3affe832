"""Works out the arguments of kernels-src/hopper.py."""

from __future__ import annotations

import math
from collections.abc import Sequence

from .._core.geometry import Layout, View, row_major
from .._core.spec import Spec
from .._core.tensors import Run, Tensors
from .._kernels.gluon_names import TensorDescriptor, gl
from .._kernels.hopper import multiply_and_apply
from .._pointwise.forms import Form, Kind
from .._pointwise.on_triton import places_of_sums, rule_for
from .._runtime.kernel_arguments import formula_for, options_used
from .._runtime.launch import Launch
from .linear import is_transposed
from .settings import MLP
from .views import projection_views

_SHARED = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2)


def forward(mlp: MLP, keeps: bool, tensors: Tensors, programs: int) -> Run:
    """The results are the activation, and then the projections if it `keeps` them."""
    x, shape, spec = tensors[0], mlp.product_shape(tensors), mlp.activation.spec
    kept = row_major((*shape[:-1], len(tensors[1])), x.dtype)
    allocated = [row_major(shape, x.dtype)] + [kept] * (len(mlp.biased) * keeps)
    targets = [View(0)]
    targets += [view for i in range(1, len(allocated)) for view in _columns(spec, i, shape[-1])]
    sources, biases = projection_views(mlp, tensors)
    return _launch(
        mlp.activation, tensors, sources, allocated, (), targets, programs,
        width=shape[-1], stored=range(len(targets)), biases=biases,
        transposed=is_transposed(tensors[1]),
    )  # fmt: skip


def backward(form: Form, tensors: Tensors, programs: int) -> Run:
    """The tensors are those of `Backproject`, and the results are those of the form."""
    *inputs, rows, weight = tensors
    width, with_product = weight.shape[1], form.kind is Kind.GRADIENTS_AND_VALUE
    gradients = form.gradient_results()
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
    order = slice(None, None, -1 if transposed else 1)  # A descriptor lists memory's order.
    shape, block, strides = [width, depth][order], [columns, 64][order], [max(weight.stride()), 1]
    descriptors = [TensorDescriptor(x, [tokens, depth], [depth, 1], [128, 64], _SHARED)]
    descriptors += [TensorDescriptor(weight, shape, strides, block, _SHARED)] * len(biases)
    is_backward, spec = form.kind is not Kind.VALUE, form.spec
    rule, rule_argument = rule_for(form)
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
        REGISTERS=_multiplying_registers(is_backward, form.gated),
    )
    tiles = -(-tokens // 128) * -(-width // columns)
    return Launch(
        multiply_and_apply, min(programs, tiles), list(arguments.values()),
        tensors, allocated, overwritten, sources, targets, descriptors, num_warps=4, maxnreg=168,
    ).run  # fmt: skip


def _multiplying_registers(is_backward: bool, gated: bool) -> int:
    """The finishing threads need more for each tensor that they load. A spill there is costly."""
    return (176 if gated else 184) if is_backward else 200
