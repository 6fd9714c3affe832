"""Runs an MLP or a layer of experts under autograd, as one node.

Such an operation has a first half, which ends in its projections, a second half, which gives its
output, and a backward. A subclass of `Passes` has those three. This file has all that surrounds
them: autocast, what is saved, checkpointing, keep="input" and second derivatives.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any, Callable, NamedTuple, Optional

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import Function

from .._core.geometry import Dims
from .._core.portable import portable
from .._core.tensors import Run, Tensors, as_dtype, as_rows, autocast_dtype, without_autocast
from .._host.aliases import with_own_storage
from .._host.autograd import direct_apply
from .._host.checkpointing import saved_tensor_hooks
from .._host.saved_tensors import take_over
from .._pointwise.autograd import Gradients, no_gradients, spread
from .._pointwise.forms import Flags
from .._quantized import fp8_cache
from .._runtime.backends import Backend
from .._runtime.binding import Binder
from .._runtime.modes import EAGER, describe
from .._runtime.operation import OPERATIONS, Operation, Plan, Settings, launch_in_graph
from .._runtime.step import Steps
from .linear import Backward, is_transposed
from .settings import Keep

# With keep="input", each tile reads and writes the weights' float32 gradients once. So shorter
# tiles cost speed.
TILE_TOKENS = 4096

Half = tuple[Optional[Tensor], Tensors, Tensors]


class Passes:
    """The forward and backward of an operation, for one state of its tensors (see binding.py).

    Attributes:
        with_tokens: The indices of the tensors that have a row for each token.
        saved: The indices of the tensors that backward reads.
        dtypes: For each tensor that must be converted first, its new dtype.
        flattened: How many of the first tensors must be made matrices.
        results: How many results there are. The first is the output.
        takes_x: False if the call is given the projections.
        has_second_half: False if the first half gives the output.
        is_opaque: Whether a compiled graph without gradients gets one call, and not the steps.
    """

    with_tokens: list[int]
    saved: list[int]
    dtypes: dict[int, torch.dtype]
    flattened, results, takes_x, has_second_half, is_opaque = 0, 1, True, True, False

    def __init__(self, plan: Plan[Any], tensors: Tensors, is_bound: bool) -> None:
        self.plan, self.steps = plan, Steps(plan, is_bound)
        self.needs = tuple([x.requires_grad and is_grad_enabled() for x in tensors])
        self.records = any(self.needs)
        self.is_tiled = plan.settings.keep is Keep.INPUT
        self.saves_fp8 = plan.settings.keep is Keep.FP8
        self.describe(tensors)
        self.transposed = [is_transposed(x) for x in tensors]
        self.copies_x = self.takes_x and not tensors[0].is_contiguous()
        saved = range(len(tensors)) if self.is_tiled else self.saved
        self.saved_with_tokens = [i for i in saved if i in self.with_tokens]
        self.saved_parameters = [i for i in saved if i not in self.with_tokens]
        self.backward_steps = Binder(_backward_steps, is_backward=True)

    # What a subclass supplies.

    def describe(self, tensors: Tensors) -> None:
        """Set the attributes above. They must hold for any number of tokens."""
        raise NotImplementedError

    def first_half(self, steps: Steps, tensors: Tensors, keeps: bool) -> Half:
        """Any `hidden`, the projections, and the small tensors that the other passes need.

        Unless it `keeps` them for backward, it need not give projections that it has used up.
        """
        raise NotImplementedError

    def second_half(self, steps: Steps, tensors: Tensors, half: Half) -> Tensors:
        """The results."""
        raise NotImplementedError

    def unpack(self, tile: Tensors) -> Tensors:
        """With keep="input", expand what the call holds in a smaller form."""
        return tile

    def output_layout(self, tensors: Tensors) -> tuple[Dims, torch.dtype]:
        raise NotImplementedError

    def backward(
        self,
        backward: Backward,
        grads: Gradients,
        projections: Tensors,
        small: Tensors,
        overwrites: bool,
    ) -> None:
        """Fill in `backward.grads`, from those of the results and of any exposed projections.

        With `overwrites`, it may write over the projections. While autograd is on, all that it does
        must be differentiable.
        """
        raise NotImplementedError

    # What they share.

    def run(self, tensors: Tensors) -> Tensors:
        """The results, which are differentiable."""
        if self.dtypes or self.copies_x:
            # As with `F.linear`, what we save is autocast's copy, or a dense copy of a strided x.
            operands = [tensors[0].contiguous() if self.copies_x else tensors[0], *tensors[1:]]
            for i, dtype in self.dtypes.items():
                operands[i] = operands[i].to(dtype)
            tensors = tuple(operands)
        if not self.records:
            is_simple = not (self.is_tiled or self.plan.in_graph)
            results = self.steps[self._both_halves,](tensors) if is_simple else self.infer(tensors)
            return _shaped(results, tensors[0].shape) if self.flattened else results
        if not (saved_tensor_hooks() and self.has_second_half):
            return _apply(*tensors, self, None)[: self.results]
        # A checkpoint stops recomputing once the last tensor is saved, and a Function saves only
        # after its forward. So the second half gets a node of its own, which is then skipped.
        pending: list[Callable[[], Tensor]] = []
        placeholder, *others = _apply(*tensors, self, pending)[: self.results]
        return stand_in_for(placeholder, pending.pop()), *others

    def _matrices(self, tensors: Tensors) -> Tensors:
        return (*map(as_rows, tensors[: self.flattened]), *tensors[self.flattened :])

    def _both_halves(self, steps: Steps, tensors: Tensors) -> Tensors:
        tensors = self._matrices(tensors)
        return self.second_half(steps, tensors, self.first_half(steps, tensors, False))

    def forward(self, steps: Steps, defers: bool, tensors: Tensors) -> tuple[Any, ...]:
        """The results unless it `defers` them, the first half, and what to save but the parameters.

        That is the wide tensors, and then all the others.
        """
        matrices = self._matrices(tensors)
        _, projections, small = half = self.first_half(steps, matrices, True)
        wide = projections if self.takes_x else tensors[: len(projections)]
        wide = tuple(fp8_cache.compress(steps, projections)) if self.saves_fp8 else wide
        results = () if defers else self.second_half(steps, matrices, half)
        return results, half, wide, (*[tensors[i] for i in self.saved_with_tokens], *small)

    def finish(self, steps: Steps, arguments: tuple[Tensors, Half]) -> Tensors:
        """The results that `forward` has deferred."""
        return self.second_half(steps, self._matrices(arguments[0]), arguments[1])

    def differentiate(
        self, steps: Steps, overwrites: bool, arguments: tuple[Any, ...]
    ) -> Gradients:
        """From the results' gradients, and the wide and other saved tensors, to the call's."""
        grads, wide, others = arguments
        if self.flattened:
            grads = tuple([grad if grad is None else as_rows(grad) for grad in grads])
            wide = wide if self.saves_fp8 else tuple(map(as_rows, wide))
        tensors: list[Any] = [None] * len(self.needs)
        for i, x in zip(self.saved_parameters + self.saved_with_tokens, others):
            tensors[i] = as_rows(x) if i < self.flattened else x
        if self.is_tiled:
            return _recompute(self, steps, tuple(tensors), grads[0])
        small = others[len(self.saved_parameters) + len(self.saved_with_tokens) :]
        projections = fp8_cache.restore(steps, wide) if self.saves_fp8 and wide else tuple(wide)
        backward = Backward(steps, tensors, self.needs, self.transposed, [None] * len(tensors), {})
        self.backward(backward, grads, projections, small, overwrites)
        return tuple(backward.grads)

    def infer(self, tensors: Tensors) -> Tensors:
        """The results with keep="input" or in a compiled graph, with nothing kept for backward."""
        tensors = self._matrices(tensors)
        if self.plan.in_graph and (self.is_tiled or self.is_opaque):
            return launch_in_graph(self.plan, tensors)  # The compiler would unroll a loop of tiles.
        if not self.is_tiled or tensors[0].shape[:-1].numel() <= TILE_TOKENS:
            return self._both_halves(self.steps, self.unpack(tensors))
        out = tensors[0].new_empty(self.output_layout(tensors)[0])
        for rows, tile in self._tiles(tensors):
            (as_rows(out)[rows],) = self._both_halves(self.steps, tile)
        return (out,)

    def backward_in_tiles(self, steps: Steps, tensors: Tensors, grad: Tensor) -> Gradients:
        """For keep="input". A parameter's gradient is added up in float32, and rounded once."""

        def recompute(tile: Tensors, grad: Tensor, totals: dict[int, Tensor]) -> list[Any]:
            backward = Backward(
                steps, list(tile), self.needs, self.transposed, [None] * len(tile), totals
            )
            projections, small = self.first_half(steps, tile, True)[1:]
            self.backward(backward, (grad,), projections, small, not steps.shows_gemms)
            return backward.grads

        if len(grad) <= TILE_TOKENS:
            return tuple(recompute(self.unpack(tensors), grad, {}))
        wide = torch.promote_types(grad.dtype, torch.float32)
        totals = {
            i: x.new_empty(x.shape) if i in self.with_tokens else torch.zeros_like(x, dtype=wide)
            for i, x in enumerate(tensors)
            if self.needs[i]
        }
        for rows, tile in self._tiles(tensors):
            parts = recompute(tile, grad[rows], totals)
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
            yield rows, self.unpack(tuple(tile))


def _backward_steps(request: tuple[Any, ...], tensors: Tensors, is_bound: bool) -> Steps:
    """Steps are bound only for an ordinary first derivative, in the dtypes of the forward."""
    plan, _, flags, _, results = request
    is_ordinary = flags[0] and not any(flags[results:]) and not plan.in_graph
    keeps_dtypes = autocast_dtype(tensors[0].device) in (None, tensors[0].dtype)
    return Steps(plan, is_bound and is_ordinary and keeps_dtypes)


class Fused(Function):
    """Takes a call's tensors, its `Passes`, and None or a list in which to leave the second half.

    After the results it returns the projections that it has computed and saved. Only a second
    derivative sends them a gradient.
    """

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensors:
        tensors, passes, pending = args[:-2], args[-2], args[-1]
        steps, shape = passes.steps, tensors[0].shape
        results: Any
        if passes.is_tiled:
            results = passes.infer(tensors) if pending is None else ()
            half, wide, others = (None, (), ()), (), [tensors[i] for i in passes.saved_with_tokens]
        else:
            results, half, wide, others = steps[passes.forward, pending is not None](tensors)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*wide, *with_own_storage(tensors, passes.saved_parameters), *others)
        # A hook may give a saved tensor back in another layout.
        ctx.call = passes, shape, len(wide), steps.is_bound and not saved_tensor_hooks()

        if pending is not None:
            pending.append(partial(_deferred_output, passes, tensors, half))
            out_shape, dtype = passes.output_layout(tensors)
            placeholder = tensors[0].new_empty_strided(
                out_shape, (0,) * len(out_shape), dtype=dtype
            )
            results = (placeholder, half[0])[: passes.results]
        if passes.flattened:
            results = _shaped(results, shape)
        if passes.results == 2 and not wide:
            ctx.mark_non_differentiable(results[1])
        return results + half[1] if passes.takes_x and not passes.saves_fp8 else results

    @staticmethod
    def backward(ctx: Any, *given: Any) -> Gradients:
        grads, checked, flags = (), (), ()  # type: Any, Tensors, Flags
        for grad in given:
            if grad is not None:
                checked += (grad := grad.contiguous(),)
            grads, flags = (*grads, grad), (*flags, grad is not None)
        if not checked:
            return no_gradients(ctx)
        (passes, shape, count, is_unchanged), saved = ctx.call, ctx.saved_tensors
        wide, others, end = list(saved[:count]), saved[count:], len(passes.saved_parameters)
        with_tokens = checked if is_unchanged else (*checked, *wide, *others[end:])
        checked = with_tokens if is_unchanged else with_tokens + others[:end]
        request = passes.plan, passes.needs, flags, is_unchanged, passes.results
        steps = passes.backward_steps.route(request, checked, len(with_tokens))
        del saved, checked, with_tokens

        if steps.is_bound and not passes.is_tiled:
            overwrites = passes.saves_fp8 or take_over(ctx, wide)
            results = steps[passes.differentiate, overwrites]((grads, wide, others))
        else:
            others = _reconnected(ctx, passes, others) if is_grad_enabled() else others
            with without_autocast(grads[flags.index(True)].device):
                results = passes.differentiate(steps, False, (grads, wide, others))
        for i in range(passes.flattened):
            if results[i] is not None:
                results = (*results[:i], results[i].view(shape), *results[i + 1 :])
        return *results, None, None


_apply = direct_apply(Fused)


def _shaped(results: Tensors, like: torch.Size) -> Tensors:
    """With the input's leading dimensions. A view could not be written to after a Function."""
    shaped: Tensors = ()
    for y in results:
        shaped += (y.view(*like[:-1], y.shape[-1]).detach(),)
    return shaped


def _deferred_output(passes: Passes, tensors: Tensors, half: Half) -> Tensor:
    results = (
        passes.infer(tensors) if passes.is_tiled else passes.steps[passes.finish,]((tensors, half))
    )
    return (_shaped(results[:1], tensors[0].shape) if passes.flattened else results)[0]


class StandIn(Function):
    """Gives what its second argument computes, and passes that result's gradient to its first."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, compute: Callable[[], Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        return compute()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Gradients:
        return grad, None


stand_in_for = direct_apply(StandIn)


def _reconnected(ctx: Any, passes: Passes, saved: Tensors) -> Tensors:
    """For a second derivative, make the saved alias of each trained leaf lead to that leaf."""
    parameters = [
        stand_in_for(ctx.next_functions[i][0].variable, x.detach)
        if passes.needs[i] and not x.requires_grad
        else x
        for i, x in zip(passes.saved_parameters, saved)
    ]
    return (*parameters, *saved[len(parameters) :])


def _recompute(passes: Passes, steps: Steps, tensors: Tensors, grad: Tensor) -> Gradients:
    """The backward for keep="input"."""
    plan, needs = passes.plan, passes.needs
    if plan.in_graph:
        tiled = TILED_BACKWARD.derive(plan, tensors, _tiled_settings, plan.operation.name, needs)
        return spread(tiled.run((*tensors, grad)), needs)
    if steps.is_bound or (not is_grad_enabled() and describe((*tensors, grad))[0] is EAGER):
        return passes.backward_in_tiles(steps, tensors, grad)
    # The gradients must be differentiable, or batched. That gives up the tiling.
    with torch.enable_grad():
        # The views tell a tensor's uses apart. Without `create_graph`, an alias leads to no leaf.
        views = tuple([x.view_as(x).requires_grad_(flag) for x, flag in zip(tensors, needs)])
        views = passes.unpack(views)
        (out,) = plan.operation.derive(plan, views, _keeping_projections).call(views)
    sources = [x for x, flag in zip(views, needs) if flag]
    return spread(torch.autograd.grad(out, sources, grad, create_graph=is_grad_enabled()), needs)


def _keeping_projections(settings: Any) -> Any:
    return settings._replace(keep=Keep.PROJECTIONS)


class Composite(Operation[Settings]):
    """An operation that runs as `Passes`, on plain tensors and in compiled graphs."""

    is_composite = True
    passes: type[Passes]

    def bind(self, settings: Settings, tensors: Tensors, is_bound: bool) -> Run:
        """The differentiable function that serves tensors in this state, which must be valid."""
        # Autocast is part of the request because the dtypes of the steps depend on it.
        request = settings, autocast_dtype(tensors[0].device)
        if is_bound and (plan := self.plan(request, tensors)).needs_custom_autograd:
            return self.passes(plan, tensors, True).run
        return partial(self.call, request)

    def check(self, request: tuple[Settings, object], tensors: Tensors) -> Settings:
        return request[0]

    def prepare(self, plan: Plan[Settings], tensors: Tensors) -> Run:
        """This serves strided tensors and compiled graphs, so the passes are bound to one size."""
        if plan.in_graph:
            return lambda tensors: self.passes(plan, tensors, False).run(tensors)
        binder = Binder(lambda _, tensors, is_bound: self.passes(plan, tensors, is_bound))
        return lambda tensors: binder.route(None, tensors, 0).run(tensors)

    def record(self, plan: Plan[Settings], tensors: Tensors) -> Tensors:
        return plan.run(tensors)

    def empty_results(self, settings: Settings, tensors: Tensors) -> list[Tensor]:
        plan = Plan(self, settings, Backend.TORCH, EAGER, in_graph=True)
        shape, dtype = self.passes(plan, tensors, False).output_layout(tensors)
        return [tensors[0].new_empty(shape, dtype=dtype)]


@portable
class TiledSettings(NamedTuple):
    operation: str
    forward: Any  # That operation's settings.
    needs: Flags


def _tiled_settings(forward: Any, operation: str, needs: Flags) -> TiledSettings:
    return TiledSettings(operation, forward, needs)


class TiledBackward(Operation[TiledSettings]):
    """`backward_in_tiles` as one call in a compiled graph. The gradient is its last tensor."""

    def prepare(self, plan: Plan[TiledSettings], tensors: Tensors) -> Run:
        if plan.in_graph:
            return partial(launch_in_graph, plan)
        name, settings, needs = plan.settings
        operation: Any = OPERATIONS[name]
        with torch.enable_grad():
            examples = tuple([x.detach().requires_grad_(flag) for x, flag in zip(tensors, needs)])
            passes = operation.passes(
                Plan(operation, settings, plan.backend, EAGER), examples, False
            )

        def run(tensors: Tensors) -> Tensors:
            grads = passes.backward_in_tiles(passes.steps, tensors[:-1], tensors[-1])
            return tuple([y for y in grads if y is not None])

        return run

    def empty_results(self, settings: TiledSettings, tensors: Tensors) -> list[Tensor]:
        return [torch.empty_like(x) for x, flag in zip(tensors, settings.needs) if flag]


TILED_BACKWARD = TiledBackward("tiled_backward")
