"""keep="input", for MLPs and experts alike: backward recomputes, a tile of tokens at a time."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.geometry import Dims
from .._core.portable import portable
from .._core.tensors import Run, Tensors, as_dtype, as_rows
from .._pointwise.autograd import Gradients, spread
from .._pointwise.forms import Flags
from .._runtime.modes import EAGER
from .._runtime.operation import OPERATIONS, Operation, Plan, launch_in_graph
from .._runtime.step import Steps
from .function import Half, Passes
from .linear import Backward

# Each tile reads and writes the weights' float32 gradients once, so shorter ones cost speed.
TILE_TOKENS = 4096


class Tiled(Passes):
    """It saves only the tensors of the call, and runs the `inner` passes on each tile."""

    is_opaque = True  # The compiler would unroll the loop, for one length of input only.

    def __init__(self, inner: Passes, tensors: Tensors) -> None:
        self.inner = inner
        super().__init__(inner.plan, tensors, inner.steps.is_bound, inner.copies)

    def describe(self, tensors: Tensors) -> None:
        self.with_tokens, self.dtypes = self.inner.with_tokens, self.inner.dtypes
        self.held, self.flattened = self.inner.held, self.inner.flattened
        self.saved = [i for i in range(len(tensors)) if i not in self.held]

    def output_layout(self, tensors: Tensors) -> tuple[Dims, torch.dtype]:
        return self.inner.output_layout(tensors)

    def first_half(self, steps: Steps, tensors: Tensors, keeps: bool) -> Half:
        return None, (), ()

    def second_half(self, steps: Steps, tensors: Tensors, half: Half) -> Tensors:
        if self.plan.in_graph:
            return launch_in_graph(self.plan, tensors)
        return steps.unrecorded(self._forward, tensors)

    def _forward(self, tensors: Tensors) -> Tensors:
        if tensors[0].shape[:-1].numel() <= TILE_TOKENS:
            return self.inner.both_halves(self.inner.steps, self.inner.unpack(tensors))
        out = tensors[0].new_empty(self.output_layout(tensors)[0])
        for rows, tile in self._tiles(tensors):
            (as_rows(out)[rows],) = self.inner.both_halves(self.inner.steps, tile)
        return (out,)

    def backward(self, state: Backward, grads: Any, half: Half, overwrites: bool) -> None:
        plan, steps, tensors = self.plan, state.steps, (*state.tensors, grads[0])
        if plan.in_graph:
            tiled = TILED_BACKWARD.derive(
                plan, tensors, TiledSettings, plan.operation.name, self.needs
            )
            state.grads[:] = spread(tiled.run(tensors), self.needs)
        elif steps.run_untraced(tensors):
            own = Steps(plan, True) if steps.is_bound else steps
            state.grads[:] = steps.unrecorded(partial(self.backward_in_tiles, own), tensors)
        else:  # Gradients that must be differentiable, or batched, give up the tiling.
            own = Steps(plan, False)
            own.shows_gemms = True  # Only the vendor's GEMMs are differentiable.
            state.grads[:] = self._recompute(own, self.inner.unpack(tensors[:-1]), grads[0], {})

    def _recompute(
        self, steps: Steps, tile: Tensors, grad: Tensor, totals: dict[int, Tensor]
    ) -> list[Any]:
        state = Backward(steps, [*tile], self.needs, self.transposed, [None] * len(tile), totals)
        half = (None, *self.inner.first_half(steps, tile, True)[1:])
        self.inner.backward(state, (grad,), half, not steps.shows_gemms)
        return state.grads

    def backward_in_tiles(self, steps: Steps, given: Tensors) -> Gradients:
        """The gradient comes last. A parameter's is added up in float32, and rounded once."""
        tensors, grad = given[:-1], given[-1]
        if len(grad) <= TILE_TOKENS:
            return tuple(self._recompute(steps, self.inner.unpack(tensors), grad, {}))
        wide = torch.promote_types(grad.dtype, torch.float32)
        totals = {
            i: x.new_empty(x.shape) if i in self.with_tokens else torch.zeros_like(x, dtype=wide)
            for i, x in enumerate(tensors)
            if self.needs[i]
        }
        for rows, tile in self._tiles(tensors):
            parts = self._recompute(steps, tile, grad[rows], totals)
            for i, total in totals.items():
                if i in self.with_tokens:
                    total[rows] = parts[i]
                elif parts[i] is not None:
                    total += parts[i]
            del parts
        return spread([as_dtype(totals.pop(i), tensors[i].dtype) for i in list(totals)], self.needs)

    def _tiles(self, tensors: Tensors) -> Iterator[tuple[slice, Tensors]]:
        """Each tile's rows, and the call's tensors for it."""
        whole = {i: as_rows(tensors[i]) for i in self.with_tokens}
        for start in range(0, len(whole[0]), TILE_TOKENS):
            rows = slice(start, start + TILE_TOKENS)
            tile = [whole[i][rows] if i in whole else x for i, x in enumerate(tensors)]
            yield rows, self.inner.unpack(tuple(tile))


@portable
class TiledSettings(NamedTuple):
    forward: Any  # The settings of the operation that is differentiated.
    operation: str
    needs: Flags


class TiledBackward(Operation[TiledSettings]):
    """`backward_in_tiles` as one call in a compiled graph."""

    def prepare(self, plan: Plan[TiledSettings], tensors: Tensors) -> Run:
        if plan.in_graph:
            return partial(launch_in_graph, plan)
        settings, name, needs = plan.settings
        operation: Any = OPERATIONS[name]
        with torch.enable_grad():
            examples = tuple([x.detach().requires_grad_(flag) for x, flag in zip(tensors, needs)])
            forward = Plan(operation, settings, plan.backend, EAGER)
            passes = operation.passes_for(forward, examples, False)
        run = partial(passes.backward_in_tiles, passes.steps)
        return lambda tensors: tuple([grad for grad in run(tensors) if grad is not None])

    def empty_results(self, settings: TiledSettings, tensors: Tensors) -> list[Tensor]:
        return [torch.empty_like(x) for x, flag in zip(tensors, settings.needs) if flag]


TILED_BACKWARD = TiledBackward("tiled_backward")
