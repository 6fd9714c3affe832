"""The forward and backward of a `Group` of linear layers, by the vendor's GEMMs.

With the input x, and for each layer its weight W, its gradient dy, and LoRA's B and scaling s:

    xA  = (x · mask)·Aᵀ               dB  = s·dyᵀ·xA
    y   = x·Wᵀ + bias + s·xA·Bᵀ       dxA = s·dy·B
    dW  = dyᵀ·x                       dA  = dxAᵀ·(x · mask)
    dx  = Σ dy·W + (dxA·A) · mask

Each sum is made inside a GEMM. The adapters may have another dtype than the weights, and are then
applied in their own, as peft does. With LoRA, and in backward, x and dy are matrices.

A 4-bit weight is decoded for each GEMM, and freed after it. x may then be wider than the weight,
and as in bitsandbytes, is narrowed for that GEMM alone.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, is_grad_enabled

from .._core.tensors import Tensors, as_dtype
from .._host.devices import multiplies_into_float32
from .._host.torch_state import may_be_watched
from .._quantized.four_bits import DEQUANTIZE_4BIT
from .._runtime.modes import EAGER, describe
from .._runtime.step import Steps
from .low_rank import ADAPTER_GRADS, Product, low_rank, scaled_gemm
from .settings import Group, Linear


def apply_lora_A(steps: Steps, group: Group, tensors: Tensors, x: Tensor) -> Tensor:
    """xA."""
    x = as_dtype(x, tensors[group.lora_A[0]].dtype)
    parts: list[Tensor] = []
    for index, mask in zip(group.lora_A, group.masks or (0,)):
        if mask:
            parts += low_rank(steps, index, x, tensors[index], mask=tensors[mask])
        else:
            parts.append(F.linear(x, tensors[index]))
    return _side_by_side(parts)


def weight_of(steps: Steps, layer: Linear, tensors: Sequence[Tensor]) -> Tensor:
    if layer.format is None:
        return tensors[layer.weight]
    encoded = tuple([tensors[i] for i in layer.encoded()])
    return steps[DEQUANTIZE_4BIT, layer.format, layer.weight](encoded)[0]


def decoded(steps: Steps, group: Group, tensors: Tensors) -> Tensors:
    """The tensors for `group.as_decoded()`."""
    weights = {each.weight: weight_of(steps, each, tensors) for each in group.layers if each.format}
    return tuple([weights.get(i, x) for i, x in enumerate(tensors)])


def forward(steps: Any, group: Group, tensors: Tensors, x: Tensor) -> Tensors:
    """Each layer's y, without LoRA. Only 4-bit weights need `steps`."""
    return tuple([_without_lora(steps, layer, tensors, x) for layer in group.layers])


def _without_lora(steps: Steps, layer: Linear, tensors: Tensors, x: Tensor) -> Tensor:
    W, bias = weight_of(steps, layer, tensors), tensors[layer.bias] if layer.bias else None
    if layer.format is None:
        return F.linear(x, W, bias)
    return as_dtype(F.linear(as_dtype(x, W.dtype), W, bias), x.dtype)


def forward_with_lora(
    steps: Steps, group: Group, tensors: Tensors, x: Tensor, xA: Tensor
) -> Tensors:
    results = []
    for layer, share in zip(group.layers, _shares(group, tensors, xA)):
        weight, bias, lora_B, scaling, base, format = layer
        B = tensors[lora_B]
        dtype = format.dtype if format else tensors[weight or base or lora_B].dtype
        if dtype is not B.dtype:
            y = _without_lora(steps, layer, tensors, x) if weight else tensors[base]
            term = scaled_gemm(share, B.t(), scaling)
            y = y.add_(term) if weight and steps.is_bound else as_dtype(y + term, y.dtype)
        else:
            # The narrow GEMM goes first, since the wide one has time to spare for reading the sum.
            y = scaled_gemm(share, B.t(), scaling, tensors[bias or base] if bias or base else None)
            if weight:
                y = steps.add_gemm(y, as_dtype(x, dtype), weight_of(steps, layer, tensors).t())
        results.append(y)
    return tuple(results)


def one_term_forward(steps: Steps, group: Group, tensors: Tensors) -> tuple[Tensor, Tensor]:
    """xA and y, for one layer with one lora_A, all of which computes in the dtype of x."""
    (layer,), (A,), x = group.layers, group.lora_A, tensors[0]
    mask = tensors[group.masks[0]] if group.masks else None
    bias = tensors[layer.bias] if layer.bias else None
    xA, y = low_rank(steps, A, x, tensors[A], tensors[layer.lora_B], mask, bias, layer.scaling)
    return xA, steps.add_gemm(y, x, weight_of(steps, layer, tensors).t()) if layer.weight else y


class Backward(NamedTuple):
    """One backward pass. Its lists have an item for each tensor of the forward."""

    steps: Steps
    tensors: list[Any]  # None for those that were not saved.
    needs: Sequence[bool]
    transposed: Sequence[bool]  # A weight's gradient gets its layout, or autograd would copy it.
    grads: list[Any]  # The pass fills this in.
    totals: dict[int, Tensor]  # In a tile, the sums to which weights' gradients are added instead.


def backward(state: Backward, group: Group, dys: Tensors, xA: Any) -> None:
    """Fill in all the gradients of a group whose input is the first tensor."""
    dxAs = through_lora_B(state, group, dys, xA) if group.lora_A else ()
    parameter_grads(state, group, dys, state.tensors[0], xA, dxAs)
    if state.needs[0]:
        state.grads[0] = input_grad(state, group, dys, dxAs)


def one_term_backward(state: Backward, group: Group, dy: Tensor, xA: Tensor) -> None:
    """`backward` for `one_term_forward`."""
    (layer,), (A,), steps, tensors = group.layers, group.lora_A, state.steps, state.tensors
    mask = tensors[group.masks[0]] if group.masks else None
    if is_grad_enabled():  # A second derivative must be able to go through it.
        (xA,) = low_rank(steps, A, tensors[0], tensors[A], mask=mask)
    expander, mask = (tensors[A], mask) if state.needs[0] else (None, None)
    dxA, *dx = low_rank(
        steps, A, dy, tensors[layer.lora_B], expander, mask, None, layer.scaling, True
    )
    parameter_grads(state, group, (dy,), tensors[0], xA, (dxA,))
    if dx and layer.weight:
        state.grads[0] = steps.add_gemm(dx[0], dy, weight_of(steps, layer, tensors))
    elif dx:
        state.grads[0] = dx[0]


def through_lora_B(state: Backward, group: Group, dys: Tensors, xA: Tensor) -> Tensors:
    """The columns of dxA that belong to each lora_A.

    If a dy has to be converted, this also fills in its dB, so that the copy can be freed at once.
    """
    tensors, parts = state.tensors, []
    for i, (layer, dy) in enumerate(zip(group.layers, dys)):
        B = tensors[layer.lora_B]
        if dy.dtype is not B.dtype:
            dy = dy.to(B.dtype)
            if state.needs[layer.lora_B]:
                share = _shares(group, tensors, xA)[i]
                state.grads[layer.lora_B] = scaled_gemm(dy.t(), share, layer.scaling)
        parts.append(scaled_gemm(dy, B, layer.scaling))
    if len(parts) == len(group.lora_A):
        return tuple(parts)
    if not group.masks:
        return (_side_by_side(parts),)
    ranks = [tensors[index].shape[0] for index in group.lora_A]
    return tuple([part.contiguous() for part in _side_by_side(parts).split_with_sizes(ranks, 1)])


def parameter_grads(
    state: Backward, group: Group, dys: Tensors, x: Any, xA: Any, dxAs: Tensors
) -> None:
    """Fill in the gradients of the group's parameters. Unless one needs it, x may be None."""
    steps, _, needs, transposed, grads, totals = state
    for (weight, bias, _, _, base, _), dy in zip(group.layers, dys):
        if base and needs[base]:
            grads[base] = dy
        if weight and needs[weight] and totals:
            _accumulate(totals[weight], dy.t(), as_dtype(x, dy.dtype))
        elif weight and needs[weight]:
            rows = as_dtype(x, dy.dtype)
            grads[weight] = rows.t().mm(dy).t() if transposed[weight] else dy.t().mm(rows)
        if bias and needs[bias]:
            grads[bias] = steps.unrecorded(_bias_grad, dy, totals.get(bias, dy).dtype)
    if group.lora_A:
        _adapter_grads(state, group, dys, x, xA, dxAs)


def _adapter_grads(
    state: Backward, group: Group, dys: Tensors, x: Any, xA: Tensor, dxAs: Tensors
) -> None:
    tensors, start = state.tensors, 0
    operands, products = [], {}  # type: list[Tensor], dict[int, Product]

    def place(operand: Tensor) -> int:
        operands.append(operand)
        return len(operands) - 1

    for layer, dy in zip(group.layers, dys):
        B = tensors[layer.lora_B]
        if state.needs[layer.lora_B] and state.grads[layer.lora_B] is None:
            places = place(dy), place(xA), 0
            products[layer.lora_B] = Product(
                *places, start, B.shape[1], layer.scaling, True, B.dtype
            )
        start += B.shape[1]
    for index, mask, dxA in zip(group.lora_A, group.masks or (0,), dxAs):
        if state.needs[index]:
            x = as_dtype(x, dxA.dtype)
            places = place(x), place(dxA), mask and place(tensors[mask])
            products[index] = Product(*places, 0, dxA.shape[1], 1, False, tensors[index].dtype)
    if products:
        settings, masked = tuple(products.values()), bool(group.masks)
        grads = ADAPTER_GRADS.run_in(
            state.steps, settings, group.lora_A[0], masked, tuple(operands)
        )
        for index, grad in zip(products, grads):
            state.grads[index] = grad


def input_grad(
    state: Backward, group: Group, dys: Tensors, dxAs: Tensors, total: Any = None
) -> Tensor:
    """dx, plus any `total`, which is not written to."""
    steps, tensors, is_ours = state.steps, state.tensors, total is None
    terms = list(zip(group.lora_A, group.masks or (0,), dxAs))
    if is_ours and dxAs and not group.masks and dxAs[0].dtype is dys[0].dtype:
        total = dxAs[0].mm(tensors[terms.pop()[0]])  # As in forward, the narrow GEMM goes first.
    for layer, dy in zip(group.layers, dys):
        if layer.weight:
            total = _plus_gemm(steps, total, dy, weight_of(steps, layer, tensors))
    for index, mask, dxA in terms:
        A = tensors[index]
        joins = total is not None and total.dtype is A.dtype
        if mask:
            addend = total if joins else None
            (term,) = low_rank(steps, index, dxA, None, A, tensors[mask], addend, is_backward=True)
        else:
            term = torch.addmm(total, dxA, A) if joins else dxA.mm(A)
        if joins or total is None:
            total = term
        elif is_ours and steps.is_bound:
            total = total.add_(term)
        else:
            total = total + term.to(total.dtype)
    return total


def _plus_gemm(steps: Steps, total: Tensor | None, dy: Tensor, W: Tensor) -> Tensor:
    if dy.dtype is W.dtype:
        return dy.mm(W) if total is None else steps.add_gemm(total, dy, W)
    term = dy.to(W.dtype).mm(W)
    return term.to(dy.dtype) if total is None else total + term


def is_transposed(weight: Tensor) -> bool:
    """Whether it lies in memory as [inputs, outputs], as the weight of GPT-2's Conv1D does."""
    return weight.dim() > 1 and weight.stride(-2) == 1 and weight.stride(-1) != 1


def _side_by_side(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts, 1) if len(parts) > 1 else parts[0]


def _shares(group: Group, tensors: Sequence[Tensor], xA: Tensor) -> Sequence[Tensor]:
    """Each layer's columns of xA."""
    ranks = [tensors[layer.lora_B].shape[1] for layer in group.layers]
    return xA.split_with_sizes(ranks, 1) if len(ranks) > 1 else (xA,)


def _bias_grad(dy: Tensor, dtype: torch.dtype) -> Tensor:
    """The sum of the rows. On many, cuBLAS is faster than `sum`, and needs less scratch space."""
    tokens = dy.shape[0]
    if not (_can_multiply_into_float32(dy) and tokens >= 4096 and tokens % 8 == 0):
        return dy.sum(0, dtype=dtype)
    ones = dy.new_ones(8, tokens)  # Eight rows are aligned for the fast kernels.
    return torch.mm(ones, dy, out_dtype=torch.float32)[0].to(dtype, copy=True)


def _accumulate(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`, where the total may be the wider in dtype."""
    if is_transposed(total):
        total, left, right = total.t(), right.t(), left.t()
    if total.dtype is not left.dtype and _can_multiply_into_float32(left):
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        torch.addmm(total, as_dtype(left, total.dtype), as_dtype(right, total.dtype), out=total)


def _can_multiply_into_float32(x: Tensor) -> bool:
    """Whether a GEMM of x can have a float32 result. Few of torch's modes support that."""
    if x.element_size() != 2 or is_grad_enabled() or may_be_watched():
        return False
    if x.dtype is torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation:
        return False  # cuBLAS then has no such GEMM.
    return multiplies_into_float32(x.device) and describe((x,))[0] is EAGER
