"""The three matrix products of a linear layer whose input goes through a dropout mask.

With x and the mask [tokens, width], a factor [rank, width] and a narrow tensor [tokens, rank]:

    REDUCE     (x, mask, factor)         gives (x · mask) @ factor.T
    CORRELATE  (x, mask, narrow)         gives (x · mask).T @ narrow
    EXPAND     (narrow, factor, mask)    gives (narrow @ factor) · mask, plus any fourth tensor

The last two are the gradients of the first. No masked copy of x is saved, and the Triton kernels do
not even make one.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .._core.geometry import Layout, row_major
from .._core.tensors import Run, Tensors
from .._host import devices
from .._host.autograd import direct_apply
from .._pointwise.autograd import Gradients, no_gradients
from .._runtime.operation import Plan
from .._runtime.step import Step

_PROGRAMS = 512  # A sum is split into parts until there are about this many, which fill a GPU.


class MaskedProduct(Step[None]):
    def on_triton(self, settings: None, tensors: Tensors) -> Run:
        dtype = tensors[0].dtype
        alike = all([x.dtype in (dtype, torch.bool) and x.numel() for x in tensors])
        is_served = alike and dtype.itemsize == 2 and devices.dot_accepts(dtype)
        return self.kernel(tensors) if is_served else self.on_torch(settings, tensors)

    def kernel(self, tensors: Tensors) -> Run:
        raise NotImplementedError


def _launch_sum(tensors: Tensors, rank: int, over_tokens: bool) -> Run:
    """The parts are added in a fixed order, so that the result is deterministic."""
    from .._kernels.masked import multiply_masked
    from .._runtime.launch import Launch

    (tokens, width), dtype = tensors[0].shape, tensors[0].dtype
    length, depth = (width, tokens) if over_tokens else (tokens, width)
    ranks, (rows, block) = 16 if rank <= 16 else 64, (128, 64) if over_tokens else (64, 128)
    tiles = math.ceil(length / rows) * math.ceil(rank / ranks)
    parts = max(1, min(_PROGRAMS // tiles, depth // (4 * block)))
    run = Launch(
        multiply_masked, tiles * parts, [tokens, over_tokens, width, rank, ranks, rows, block],
        tensors, [row_major((parts, length, rank), torch.float32)], num_warps=4, num_stages=3,
    ).run  # fmt: skip
    return lambda tensors: (run(tensors)[0].sum(0).to(dtype),)


class Reduce(MaskedProduct):
    def expression(self, settings: None, tensors: Tensors) -> Tensors:
        x, mask, factor = tensors
        return ((x * mask).mm(factor.t()),)

    def layouts(self, settings: None, tensors: Tensors) -> list[Layout]:
        return [row_major((tensors[0].shape[0], tensors[2].shape[0]), tensors[0].dtype)]

    def kernel(self, tensors: Tensors) -> Run:
        return _launch_sum(tensors, len(tensors[2]), False)

    def record(self, plan: Plan[None], tensors: Tensors) -> Tensors:
        return (_apply_reduction(*tensors, plan),)


class Correlate(MaskedProduct):
    def expression(self, settings: None, tensors: Tensors) -> Tensors:
        x, mask, narrow = tensors
        return ((x * mask).t().mm(narrow),)

    def layouts(self, settings: None, tensors: Tensors) -> list[Layout]:
        return [row_major((tensors[0].shape[1], tensors[2].shape[1]), tensors[0].dtype)]

    def kernel(self, tensors: Tensors) -> Run:
        return _launch_sum(tensors, tensors[2].shape[1], True)


class Expand(MaskedProduct):
    def expression(self, settings: None, tensors: Tensors) -> Tensors:
        narrow, factor, mask, *others = tensors
        product = narrow.mm(factor) * mask
        return (others[0] + product if others else product,)

    def layouts(self, settings: None, tensors: Tensors) -> list[Layout]:
        return [row_major(tuple(tensors[2].shape), tensors[0].dtype)]

    def kernel(self, tensors: Tensors) -> Run:
        from .._kernels.masked import expand_masked

        (tokens, rank), width, rows, columns = tensors[0].shape, tensors[1].shape[1], 32, 256
        programs = math.ceil(tokens / rows) * math.ceil(width / columns)
        arguments = [tokens, width, rank, rows, columns]
        return self.launch(expand_masked, programs, arguments, None, tensors, num_warps=8)


REDUCE, CORRELATE, EXPAND = Reduce("reduce"), Correlate("correlate"), Expand("expand")


class RecordedReduction(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Tensor, factor: Tensor, plan: Plan[None]) -> Tensor:
        ctx.plan = plan
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x if factor.requires_grad else None, mask, factor)
        return plan.run((x, mask, factor))[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Gradients:
        if grad is None:
            return no_gradients(ctx)
        (x, mask, factor), needed = ctx.saved_tensors, ctx.needs_input_grad
        grad = grad.contiguous()  # Otherwise each step would make its own copy.
        x_grad = EXPAND.step(ctx.plan, grad, factor, mask)[0] if needed[0] else None
        factor_grad = CORRELATE.step(ctx.plan, x, mask, grad)[0].t() if needed[2] else None
        return x_grad, None, factor_grad, None


_apply_reduction = direct_apply(RecordedReduction)
