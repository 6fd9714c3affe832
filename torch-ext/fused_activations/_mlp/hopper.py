"""Works out the arguments of kernels-src/hopper.py."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.geometry import Sized, View, dense_rows
from .._core.spec import Spec
from .._core.tensors import Run, Tensors
from .._kernels.gluon_names import TensorDescriptor, gl
from .._kernels.hopper import gemm_with_epilogue
from .._pointwise.forms import Form, Kind
from .._pointwise.on_triton import places_of_sums, rule_for
from .._runtime.kernel_arguments import formula_for, given_options, options_used
from .._runtime.launch import Launch
from .linear import is_transposed
from .settings import Projecting

_SHARED = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2)


def forward(settings: Projecting, tensors: Tensors, programs: int) -> Run:
    """The results are `hidden`, and then the projections if it keeps them."""
    (form, group, keeps, _), width = settings, settings.width(tensors)
    widths = [width] + [len(tensors[1])] * (len(group.layers) * keeps)
    targets = [View(0)]
    targets += [view for i in range(1, len(widths)) for view in _columns(form.spec, i, width)]
    sources, biases = settings.views(tensors)
    return _launch(
        form, tensors, sources, widths, (), targets, programs,
        width=width, stored=range(len(targets)), biases=biases,
        transposed=is_transposed(tensors[1]),
        adapted=bool(group.lora_A), scaling=group.layers[0].scaling,
    )  # fmt: skip


def backward(form: Form, tensors: Tensors, programs: int) -> Run:
    """The tensors are those of `DownBackward`, and the results are those of the form."""
    count = len(form.operand_counts) - 1
    inputs, (_, weight, *lora) = tensors[:count], tensors[count:]
    width, with_hidden = weight.shape[1], form.kind is Kind.GRADIENTS_AND_VALUE
    gradients = form.gradient_results()
    overwritten = [result.like or 0 for result in gradients if result.overwrites]
    widths = ([] if overwritten else [inputs[0].shape[-1]] * len(gradients)) + [width] * with_hidden
    first = len(widths) if overwritten else 0  # A launch lists what it overwrites last.
    targets = [v for i in range(len(gradients)) for v in _columns(form.spec, first + i, width)]
    targets += [View(len(widths) - 1)] * with_hidden
    saved = [view for i in range(len(inputs)) for view in _columns(form.spec, i, width)]
    run = _launch(
        form, tensors, [*map(View, range(count, len(tensors))), *saved], widths, overwritten,
        targets, programs,
        width=width, stored=places_of_sums(form), biases=(0,), transposed=not is_transposed(weight),
        adapted=bool(lora),
    )  # fmt: skip
    return (lambda tensors: (results := run(tensors))[first:] + results[:first]) if first else run


def _columns(spec: Spec, index: int, width: int) -> list[View]:
    """A dense tensor of projections or of their gradients, or its halves if it is packed."""
    return [View(index, h.start) for h in spec.halves(2 * width)] if spec.layout else [View(index)]


def _launch(
    form: Form,
    tensors: Tensors,
    sources: list[View],
    widths: list[int],
    overwritten: Sequence[int],
    targets: list[View],
    programs: int,
    *,
    width: int,
    stored: Sequence[int],
    biases: tuple[int, ...],
    transposed: bool,
    adapted: bool,
    scaling: float = 1,
) -> Run:
    """The first sources are the GEMMs' operands, and the last are the saved projections.

    Each output that it allocates has the tokens of the first tensor, and one of the `widths`.
    """
    operands = [tensors[view.tensor] for view in sources[: (1 + len(biases)) * (1 + adapted)]]
    main, low_rank = operands[: 1 + len(biases)], operands[1 + len(biases) :]
    descriptors = _descriptors(main, width, transposed)
    descriptors += _descriptors(low_rank, width, transposed) if adapted else []
    depth, across, dtype = main[0].shape[-1], -(-width // (256 // len(biases))), main[0].dtype
    rank = low_rank[0].shape[1] if adapted else 0
    is_backward, spec = form.kind is not Kind.VALUE, form.spec
    rule, rule_argument = rule_for(form)
    arguments = dict(  # These are in the order of the kernel's parameters.
        **dict.fromkeys(("third", "fourth", "fifth", "sixth")[len(descriptors) - 2 :]),
        tokens=None,
        width=width,
        depth=depth,
        rank=rank,
        second_start=rank - descriptors[-1].shape[0 if transposed else 1] if adapted else 0,
        stride=2 * width if spec.layout else width,
        scaling=None if scaling == 1 else float(scaling),
        given_options=tuple(given_options(spec)),
        OPTIONS_USED=options_used(spec),
        RULE=rule,
        RULE_ARGUMENT=rule_argument,
        FORMULA=formula_for(spec.activation, (main[0],)),
        SAVED=(1 + form.gated) * is_backward,
        STORED=tuple(stored),
        HIDDEN=2 if is_backward else 0,
        BIASES=biases,
        TRANSPOSED=transposed,
        REGISTERS=_multiplying_registers(is_backward, form.gated),
    )
    shapes = [descriptor.shape for descriptor in descriptors]
    values, at_tokens = [*arguments.values()], [*arguments].index("tokens")
    lefts = range(0, len(shapes), 1 + len(biases))  # These operands have the tokens.

    def sized(shape: torch.Size) -> Sized:
        leading, own, own_shapes = shape[:-1], values.copy(), shapes.copy()
        own[at_tokens] = tokens = leading.numel()
        for left in lefts:
            own_shapes[left] = [tokens, shapes[left][1]]
        outputs = dense_rows(leading, widths, dtype)
        return Sized(min(programs, -(-tokens // 128) * across), own, outputs, None, own_shapes)

    return Launch(
        gemm_with_epilogue, sized, tensors, overwritten, sources, targets, descriptors,
        num_warps=4, maxnreg=168,
    ).run  # fmt: skip


def _descriptors(operands: list[Tensor], width: int, transposed: bool) -> list[Any]:
    """For the left operand of a GEMM and for each weight. They list sizes in memory's order."""
    x, *weights = operands
    tokens, depth, columns = math.prod(x.shape[:-1]), x.shape[-1], 256 // len(weights)
    descriptors = [TensorDescriptor(x, [tokens, depth], [depth, 1], [128, 64], _SHARED)]
    for weight in weights:
        row = max(weight.stride())
        shape, block = (
            ([depth, width], [64, columns]) if transposed else ([width, row], [columns, 64])
        )
        descriptors.append(TensorDescriptor(weight, shape, [row, 1], block, _SHARED))
    return descriptors


def _multiplying_registers(is_backward: bool, gated: bool) -> int:
    """The finishing threads need more for each tensor that they load. A spill there is costly."""
    return (176 if gated else 184) if is_backward else 200
