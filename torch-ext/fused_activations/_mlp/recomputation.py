"""keep="input", for MLPs and experts alike: backward recomputes, a tile of tokens at a time.

The settings of such an operation have a `keep`, and `token_indices` to say which tensors are cut.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import Function

from .._core.geometry import Dims
from .._core.portable import portable
from .._core.tensors import Run, Tensors, as_dtype, as_rows, without_autocast
from .._host.autograd import direct_apply
from .._pointwise.autograd import Gradients, no_gradients, spread
from .._pointwise.forms import Flags
from .._runtime.modes import EAGER
from .._runtime.operation import Operation, Plan
from .deferral import apply_deferring
from .settings import Keep

# Each tile reads and writes the weights' float32 gradients once, so shorter ones cost speed.
TILE_TOKENS = 4096


def tiles(settings: Any, tensors: Tensors) -> Iterator[tuple[slice, Tensors]]:
    """Each tile's rows, and the call's tensors for it."""
    whole = {i: as_rows(tensors[i]) for i in settings.token_indices(len(tensors))}
    for start in range(0, len(whole[0]), TILE_TOKENS):
        rows = slice(start, start + TILE_TOKENS)
        yield rows, tuple([whole[i][rows] if i in whole else x for i, x in enumerate(tensors)])


@portable
class TiledSettings(NamedTuple):
    forward: Any  # The settings of the operation that is differentiated.
    needed: Flags  # Which of its tensors need a gradient.


class TiledBackward(Operation[TiledSettings]):
    """From a call's tensors and its output's gradient to the needed gradients, without a graph."""

    def add_tile(
        self, plan: Plan[TiledSettings], tensors: Tensors, grad: Tensor, grads: dict[int, Tensor]
    ) -> None:
        """Add to the parameters' `grads`, and fill the others. Each has its tensor's index."""
        raise NotImplementedError

    def prepare(self, plan: Plan[TiledSettings], tensors: Tensors) -> Run:
        return super().prepare(plan, tensors) if plan.in_graph else partial(self._run, plan)

    def for_compiler(self, settings: TiledSettings) -> None:
        """The compiler would unroll the loop, for one length of input only."""

    def empty_results(self, settings: TiledSettings, tensors: Tensors) -> list[Tensor]:
        cut = settings.forward.token_indices(len(tensors) - 1)
        wanted = [(i, x) for i, x in enumerate(tensors[:-1]) if settings.needed[i]]
        return [x.new_empty(x.shape) if i in cut else torch.empty_like(x) for i, x in wanted]

    def _run(self, plan: Plan[TiledSettings], given: Tensors) -> Tensors:
        tensors, grad, (settings, needed) = given[:-1], as_rows(given[-1]), plan.settings
        # A parameter's gradient is added up in float32 and rounded once, as within one product.
        several, cut = len(grad) > TILE_TOKENS, settings.token_indices(len(tensors))
        wide = torch.promote_types(grad.dtype, torch.float32) if several else grad.dtype
        grads = {
            i: x.new_empty(x.shape) if i in cut else torch.zeros_like(x, dtype=wide)
            for i, x in enumerate(tensors)
            if needed[i]
        }
        with without_autocast(grad.device):  # The projections must come out as in forward.
            for rows, tile in tiles(settings, tensors):
                targets = {i: as_rows(x)[rows] if i in cut else x for i, x in grads.items()}
                self.add_tile(plan, tile, grad[rows].contiguous(), targets)
        return tuple([as_dtype(grads.pop(i), tensors[i].dtype) for i in list(grads)])


def record(plan: Plan[Any], tensors: Tensors, backward: TiledBackward, shape: Dims) -> Tensor:
    """Run the plan under autograd. Its one result has that shape."""

    def compute() -> Tensor:
        return plan.run(tensors)[0].detach()  # It may be a view, like the result of F.linear.

    arguments = (*tensors, plan, backward)
    return apply_deferring(_apply_save_input, arguments, compute, lambda: shape, tensors[0])


class SaveInput(Function):
    """Saves only the tensors of the call. Its last argument computes its result."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        ctx.plan, ctx.tiled, compute = args[-3:]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*args[:-3])
        return compute()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Gradients:
        if grad is None:
            return no_gradients(ctx)
        plan, tensors, needed = ctx.plan, ctx.saved_tensors, ctx.needs_input_grad
        if not is_grad_enabled():
            operands = (*tensors, grad)
            tiled = ctx.tiled.derive(plan, operands, TiledSettings, needed[:-3])
            if tiled.mode is EAGER:
                return spread(tiled.run(operands), needed)

        def forward(views: Tensors) -> Tensors:
            return plan.operation.derive(plan, views, _keeping_projections).call(views)

        return differentiate_afresh(forward, tensors, needed, grad)


_apply_save_input = direct_apply(SaveInput)


def _keeping_projections(settings: Any) -> Any:
    return settings._replace(keep=Keep.PROJECTIONS)


def differentiate_afresh(
    forward: Callable[[Tensors], Tensors], tensors: Tensors, needed: Flags, grad: Tensor
) -> Gradients:
    """For a backward whose gradients must be differentiable, or batched."""
    with torch.enable_grad():
        views = tuple([x.view_as(x) for x in tensors])  # They tell a tensor's uses apart.
        (out,) = forward(views)
    sources = [x for x, flag in zip(views, needed) if flag]
    return spread(torch.autograd.grad(out, sources, grad, create_graph=is_grad_enabled()), needed)
