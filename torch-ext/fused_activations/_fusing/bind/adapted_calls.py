"""The calls that a fused program makes if a projection is a LoRA layer.

Like those in calls.py, they return None if the module's own steps have to run. A projection is
given as a LoRA layer, or as the weight and any bias of a plain one. The few small tensor operations
that bring adapters into the form of _mlp/low_rank.py are left to autograd.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.utils.checkpoint import CheckpointError

from ..._core.tensors import Tensors, are_plain, as_dtype, as_rows, linear_dtype
from ..._host.checkpointing import repeatable
from ..._mlp import low_rank, recomputation, whole
from ..._mlp.adapted_linear import ACTIVATE_AND_REDUCE
from ..._mlp.settings import Keep
from ..._runtime.modes import EAGER, Mode, describe
from ..peers import lora
from ..peers.lora import Adapter
from . import calls
from .calls import Call

_RANK_STEP = 8  # Ranks are padded to a multiple of this, which aligns rows for the fast kernels.

# Without gradients there is no memory to save, and below this the host sets the pace. It can call
# the layers in less time than it would need to join their adapters.
BRIEF_TOKENS = 2048


class _Factors(NamedTuple):
    """The adapters of one projection, joined."""

    expander: Tensor
    reducers: Tensors
    masks: Tensors
    scaling: float = 1  # LoRA's scaling, or 1 if it has been multiplied into the reducers.


def adapted_mlp(call: Call, x: Tensor, layers: tuple[Any, ...], up_first: bool) -> Tensor | None:
    """The whole MLP. `layers` are gate, up and down, or two. `up_first` gives their order."""
    if not _is_served(call, (x,)):
        return None
    device, tokens = x.device, x.shape[:-1].numel()
    is_brief = not (is_grad_enabled() or is_dynamo_compiling()) and tokens < BRIEF_TOKENS
    dtype, read = linear_dtype(x.dtype, device), []
    for linear, adapters in map(_read, layers):  # Reading is slow, so stop at the first obstacle.
        if not linear or adapters is None or (adapters and is_brief):
            return None
        if not _fit(adapters, linear[0].shape, x, dtype):
            return None
        read.append((linear, adapters))
    (*first, (down, down_adapters)), rows = read, as_dtype(as_rows(x), dtype)
    if rows.shape[1:] != first[0][0][0].shape[1:]:
        return None
    adapted = any([adapters for _, adapters in first])
    if (adapted or call.keep is Keep.INPUT) and _could_be_overwritten(x, first[0][0][0], dtype):
        rows = rows.clone()

    # Masks are drawn in the order in which the layers would draw them.
    step = -1 if up_first else 1
    joined = [_join(*each, tokens, x.dtype, dtype) for each in first[::step] if adapted][::step]
    biases = [_bias(linear[1:], adapters, dtype) for linear, adapters in first]
    tensors = (rows, *[linear[0] for linear, _ in first], *[b for bias in biases for b in bias])
    if adapted:
        tensors += (_reduced_input(rows, joined), *[factors.expander for factors in joined])
    tensors += (down[0], *_bias(down[1:], down_adapters, dtype))
    scalings = [factors.scaling for factors in joined] or [1] * len(first)
    settings = (adapted, 0, False, (*scalings, 1))
    if down_adapters:
        last = _join(down, down_adapters, tokens, dtype, dtype, call.keep is Keep.INPUT)
        tensors += (last.expander, *last.reducers, *last.masks)
        settings = (adapted, len(last.reducers), len(last.masks) > 0, (*scalings, last.scaling))
    biased = tuple([len(bias) > 0 for bias in biases])
    try:
        plan = whole.plan_mlp(call.spec, biased, call.keep, tensors, settings)
    except (TypeError, ValueError):
        return None
    return plan.call(tensors)[0].view(*x.shape[:-1], down[0].shape[0])


def activate_and_adapt(call: Call, inputs: Tensors, layer: Any) -> Tensor | None:
    """The activation and the down projection, whose base layer is called as a module."""
    gate, up = inputs[0], inputs[-1]
    if not (is_grad_enabled() and _is_served(call, inputs)):
        return None
    if call.widens and calls.dtype_after(gate, False, True) is not gate.dtype:
        return None
    linear, adapters = _read(layer)
    if adapters is None or gate.shape != up.shape or up.dtype is not gate.dtype:
        return None
    if not adapters:
        return calls.activate_and_project(call, inputs, F.linear, linear) if linear else None
    width = gate.shape[-1] // 2 if call.spec.layout else gate.shape[-1]
    dtype = linear_dtype(adapters[0].reducer.dtype, gate.device)
    if not _fit(adapters, (adapters[0].expander.shape[0], width), gate, dtype):
        return None
    factors = _join((), adapters, gate.shape[:-1].numel(), gate.dtype, dtype)
    tensors = (*[as_rows(x) for x in inputs], *factors.reducers, *factors.masks)
    request = (call.spec, len(inputs), call.keep is Keep.FP8, len(factors.reducers))
    product, reduced = ACTIVATE_AND_REDUCE.call(request, tensors)
    result = layer.base_layer(product.view(*gate.shape[:-1], width))
    term = low_rank.expand(reduced, factors.expander, factors.scaling, *_bias((), adapters, dtype))
    return as_dtype(result + term.view(result.shape), result.dtype)


def _read(layer: Any) -> tuple[Tensors, list[Adapter] | None]:
    """The tensors of its base if that is plain, and its adapters unless it has to be called."""
    if type(layer) is tuple:
        return layer, []
    adapters = lora.read(layer)
    now = (
        ((), None) if isinstance(adapters, str) else (lora.plain_linear(layer.base_layer), adapters)
    )
    # A hook or an adapter may have come or gone since a checkpoint's forward, whose path must be
    # taken again. The checkpoint itself cannot tell, because we pad the ranks.
    then, was_merged = repeatable(_read, (now, layer.merged))
    if then is now or _outline(*then) == _outline(*now):
        return now
    if then[1] is not None and was_merged != layer.merged:
        if not (layer.merged and layer.disable_adapters):
            raise CheckpointError("a LoRA layer has been merged or unmerged since its forward")
        layer.unmerge()  # A disabled layer's own forward does so.
    return then


def _outline(linear: Tensors, adapters: list[Adapter] | None) -> tuple[int, list[int] | None]:
    """What decides a layer's path: the number of its base's tensors, and its adapters' ranks."""
    return len(linear), None if adapters is None else [len(each.reducer) for each in adapters]


def _is_served(call: Call, inputs: Tensors) -> bool:
    x = inputs[0]
    if not are_plain(inputs) or x.is_nested or x.dim() == 0 or not x.is_floating_point():
        return False
    return call.serves(x) and describe(inputs)[0] in (EAGER, Mode.COMPILE)


def _fit(adapters: list[Adapter], shape: Any, x: Tensor, dtype: torch.dtype) -> bool:
    """Whether they suit a weight of that shape and its input, and peft would apply them in `dtype`.

    Without autocast it applies float32 adapters in float32, which 16-bit products cannot match.
    """
    if dtype is torch.float16 and any([each.scaling != adapters[0].scaling for each in adapters]):
        return False
    if any([each.dropout > 0 for each in adapters]) and not _is_dense(x):
        return False
    device = x.device
    for reducer, expander, *_ in adapters:
        rank = reducer.shape[0]
        if len(shape) != 2 or (reducer.shape, expander.shape) != (
            (rank, shape[1]),
            (shape[0], rank),
        ):
            return False
        for factor in reducer, expander:
            if factor.device != device or linear_dtype(factor.dtype, device) is not dtype:
                return False
    return True


def _is_dense(x: Tensor) -> bool:
    """The mask that dropout draws depends on its input's strides, and on a GPU on its alignment."""
    return x.is_contiguous() and (is_dynamo_compiling() or x.storage_offset() % 16 == 0)


def _could_be_overwritten(x: Tensor, weight: Tensor, dtype: torch.dtype) -> bool:
    """Whether the caller may write to x before backward, since the layers would not save x itself.

    In a model x is then freed, so its copy costs no memory.
    """
    return is_grad_enabled() and x.dtype is dtype and not weight.requires_grad


def _join(
    linear: Tensors,
    adapters: list[Adapter],
    tokens: int,
    input_dtype: torch.dtype,
    dtype: torch.dtype,
    as_bits: bool = False,
) -> _Factors:
    """Without any adapter it gives zeros, since gate has a low-rank term only if up has one too."""
    if not adapters:
        outputs, inputs = linear[0].shape
        zeros = linear[0].new_zeros((max(outputs, inputs), _RANK_STEP), dtype=dtype)
        return _Factors(zeros[:outputs], (zeros[:inputs].view(_RANK_STEP, inputs),), ())
    reducers, expanders, masks = [], [], []
    is_masked = any([adapter.dropout > 0 for adapter in adapters])
    is_folded = dtype is not torch.float16
    for reducer, expander, _, scaling, dropout, dropout_dtype in adapters:
        if is_masked:
            shape, drawn = (tokens, reducer.shape[1]), dropout_dtype or input_dtype
            masks.append(_mask(shape, dropout, drawn, reducer.device, as_bits))
        factor = (scaling if is_folded else 1.0) / (1 - dropout)
        reducer, padding = reducer * factor, -reducer.shape[0] % _RANK_STEP
        if padding:
            reducer, expander = F.pad(reducer, (0, 0, 0, padding)), F.pad(expander, (0, padding))
        reducers.append(as_dtype(reducer, dtype))
        expanders.append(as_dtype(expander, dtype))
    if not is_masked and len(reducers) > 1:
        reducers = [torch.cat(reducers)]
    unfolded = 1 if is_folded else adapters[0].scaling
    return _Factors(low_rank.side_by_side(expanders), tuple(reducers), tuple(masks), unfolded)


def _mask(
    shape: tuple[int, int], p: float, dtype: torch.dtype, device: torch.device, as_bits: bool
) -> Tensor:
    """The very mask that dropout would draw for such an input, unless it is drawn in tiles."""
    tokens, width = shape
    if as_bits:
        tile = recomputation.TILE_TOKENS
        if is_dynamo_compiling() or tokens <= tile:
            return low_rank.packed(_mask(shape, p, dtype, device, False))
        counts = [min(tile, tokens - start) for start in range(0, tokens, tile)]
        return torch.cat([_mask((count, width), p, dtype, device, True) for count in counts])
    if p == 0 or tokens == 0:
        return torch.ones(shape, dtype=torch.bool, device=device)
    return torch.native_dropout(torch.empty(shape, dtype=dtype, device=device), p, True)[1]


def _reduced_input(rows: Tensor, joined: list[_Factors]) -> Tensor:
    if not any([factors.masks for factors in joined]):
        return F.linear(rows, torch.cat([factors.reducers[0] for factors in joined]))
    parts = [low_rank.reduce(None, rows, factors.reducers, factors.masks) for factors in joined]
    return low_rank.side_by_side(parts)


def _bias(own: Tensors, adapters: list[Adapter], dtype: torch.dtype) -> Tensors:
    """The sum of the base layer's bias and the adapters', if there is any."""
    terms = [bias * adapter.scaling for adapter in adapters for bias in adapter.bias]
    if not terms:
        return own
    total = terms[0]
    for term in (*terms[1:], *own):
        total = total + term
    return (as_dtype(total, dtype),)
