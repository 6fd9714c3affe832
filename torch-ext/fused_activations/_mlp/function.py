"""Runs an MLP or a layer of experts under autograd, as one node.

Such an operation has a first half, which ends in its projections, a second half, which gives its
output, and a backward. A subclass of `Passes` has those three. This file has all that surrounds
them: autocast, copies, what is saved, checkpointing and second derivatives.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, Callable, Optional

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import Function

from .._core.geometry import Dims
from .._core.tensors import Tensors, as_rows, autocast_dtype, without_autocast
from .._host.aliases import with_own_storage
from .._host.autograd import direct_apply
from .._host.checkpointing import apply_saving_outputs, current_region, saved_tensor_hooks
from .._host.saved_tensors import take_over
from .._pointwise.autograd import Gradients, no_gradients
from .._quantized import fp8_cache
from .._runtime.binding import Binder
from .._runtime.operation import Plan, launch_in_graph
from .._runtime.step import Steps
from .adapters import Copies
from .linear import Backward, is_transposed
from .settings import Keep

# Any `hidden`, the projections, and the small tensors that the other passes need.
Half = tuple[Optional[Tensor], Tensors, Tensors]


class Passes:
    """The forward and backward of an operation, for one state of its tensors (see binding.py).

    Attributes:
        with_tokens: The indices of the tensors that have a row for each token.
        saved: The indices of the tensors that backward reads.
        held: Those of the 4-bit weights' tensors that it reads. As in bitsandbytes, these are not
            saved through autograd, whose hooks would offload them or take the host's time.
        dtypes: For each tensor that must be converted first, its new dtype.
        flattened: How many of the first tensors must be made matrices.
        results: How many results there are. The first is the output.
        takes_x: False if the call is given the projections.
        has_second_half: False if the first half gives the output.
        is_opaque: Whether a compiled graph without gradients gets one call, and not the steps.
        hands_over: Whether its saved parameters may bypass a checkpoint's hooks.
    """

    with_tokens: list[int]
    saved: list[int]
    held: Sequence[int] = ()
    dtypes: dict[int, torch.dtype]
    flattened, results, takes_x, has_second_half = 0, 1, True, True
    is_opaque = hands_over = False

    def __init__(self, plan: Plan[Any], tensors: Tensors, is_bound: bool, copies: Copies) -> None:
        """`tensors` are examples of what the halves get: see `Copies.examples`."""
        self.plan, self.steps, self.copies = plan, Steps(plan, is_bound), copies
        self.needs = tuple([x.requires_grad and is_grad_enabled() for x in tensors])
        self.records = any(self.needs)
        self.saves_fp8 = plan.settings.keep is Keep.FP8
        self.describe(tensors)
        self.transposed = [is_transposed(x) for x in tensors]
        self.x_is_strided = self.takes_x and not tensors[0].is_contiguous()

        # Bound passes copy or convert x themselves, which saves the host a node of autograd's.
        copies_x = is_bound and self.takes_x and (0 in self.dtypes or copies.x)
        self.x_dtype = self.dtypes.get(0, tensors[0].dtype) if copies_x else None
        self.converted = {i: dtype for i, dtype in self.dtypes.items() if i or not copies_x}
        self.joined = [*range(len(tensors) - len(copies.joined), len(tensors))]
        self.saved_copies = [0] * (copies_x and 0 in self.saved) + self.joined

        # Parameters are saved as aliases (see `with_own_storage`), and the rest as they are. The
        # order must not depend on `is_bound`, which may differ in a checkpoint's recomputation.
        self.saved_unaliased = self.joined + [i for i in self.saved if i in self.with_tokens]
        self.saved_parameters = sorted({*self.saved} - {*self.saved_unaliased})
        self.backward_steps = Binder(_backward_steps, is_backward=True)

    # What a subclass supplies.

    def describe(self, tensors: Tensors) -> None:
        """Set the attributes above. They must hold for any number of tokens."""
        raise NotImplementedError

    def first_half(self, steps: Steps, tensors: Tensors, keeps: bool) -> Half:
        """Unless it `keeps` the projections for backward, it need not give those it has used up."""
        raise NotImplementedError

    def second_half(self, steps: Steps, tensors: Tensors, half: Half) -> Tensors:
        """The results."""
        raise NotImplementedError

    def unpack(self, tile: Tensors) -> Tensors:
        """With keep="input", expand what the call holds in a smaller form."""
        return tile

    def output_layout(self, tensors: Tensors) -> tuple[Dims, torch.dtype]:
        raise NotImplementedError

    def backward(self, state: Backward, grads: Gradients, half: Half, overwrites: bool) -> None:
        """Fill in `state.grads`, from those of the results and of any returned projections.

        With `overwrites`, it may write over the projections. While autograd is on, all that it does
        must be differentiable.
        """
        raise NotImplementedError

    # What they share.

    def run(self, tensors: Tensors) -> Tensors:
        """The results, which are differentiable."""
        if self.converted or self.x_is_strided:
            # As with `F.linear`, what we save is autocast's copy, or a dense copy of a strided x.
            operands = [tensors[0].contiguous() if self.x_is_strided else tensors[0], *tensors[1:]]
            for i, dtype in self.converted.items():
                operands[i] = operands[i].to(dtype)
            tensors = tuple(operands)
        if not self.records:
            if self.plan.in_graph and self.is_opaque:
                results = launch_in_graph(self.plan, self._matrices(tensors))
            else:
                results = self.steps[self._without_gradients,](tensors)
            return _shaped(results, tensors[0].shape) if self.flattened else results
        if not saved_tensor_hooks():
            return _apply(*tensors, self, None)[: self.results]
        # A checkpoint stops recomputing once the last tensor is saved, and a Function saves only
        # after its forward. So the second half gets a node of its own, which is then skipped.
        pending: list[Any] = []
        out, *others = apply_saving_outputs(_apply, *tensors, self, pending)[: self.results]
        return stand_in_for(out, pending.pop()) if self.has_second_half else out, *others

    def _matrices(self, tensors: Tensors) -> Tensors:
        return (*map(as_rows, tensors[: self.flattened]), *tensors[self.flattened :])

    def _with_copies(self, steps: Steps, tensors: Tensors, is_kept: bool) -> Tensors:
        if self.x_dtype is not None and (is_kept or self.x_dtype is not tensors[0].dtype):
            tensors = (tensors[0].to(self.x_dtype, copy=True), *tensors[1:])
        return self.copies.join(steps, tensors)

    def _without_gradients(self, steps: Steps, tensors: Tensors) -> Tensors:
        return self.both_halves(steps, self._with_copies(steps, tensors, False))

    def both_halves(self, steps: Steps, tensors: Tensors) -> Tensors:
        tensors = self._matrices(tensors)
        return self.second_half(steps, tensors, self.first_half(steps, tensors, False))

    def forward(self, steps: Steps, defers: bool, is_kept: bool, given: Tensors) -> tuple[Any, ...]:
        """The forward of a call that needs gradients.

        Unless what it saves `is_kept`, x needs no copy. A checkpoint's forward keeps nothing.

        Returns:
            results: Empty if it `defers` the second half.
            operands: The tensors for a deferred second half, or else empty.
            half: What the first half gave.
            wide: The projections to save, or their FP8 copies.
            others: The `saved_unaliased` tensors, and then the first half's small ones.
            copies: Those of the `others` that `_with_copies` has made. An uncopied x gives None.
            held: The `held` tensors.
        """
        tensors = self._with_copies(steps, given, is_kept)
        matrices = self._matrices(tensors)
        _, projections, small = half = self.first_half(steps, matrices, True)
        wide = projections if self.takes_x else tensors[: len(projections)]
        wide = tuple(fp8_cache.compress(steps, projections)) if self.saves_fp8 else wide
        results = () if defers else self.second_half(steps, matrices, half)
        if self.saves_fp8 and not defers:  # A replay then frees the projections sooner.
            half = half[0], (), small
        others = (*[tensors[i] for i in self.saved_unaliased], *small)
        copies = tuple([None if tensors[i] is given[0] else tensors[i] for i in self.saved_copies])
        held = tuple([tensors[i] for i in self.held])
        return results, tensors if defers else (), half, wide, others, copies, held

    def _finish(self, steps: Steps, arguments: tuple[Tensors, Half]) -> Tensors:
        return self.second_half(steps, self._matrices(arguments[0]), arguments[1])[:1]

    def deferred_output(self, tensors: Tensors, half: Half) -> Tensor:
        results = self.steps[self._finish,]((tensors, half))
        return (_shaped(results, tensors[0].shape) if self.flattened else results)[0]

    def differentiate(self, steps: Steps, overwrites: bool, arguments: Any) -> Gradients:
        """From the results' gradients, and the wide, held and other tensors, to the call's."""
        grads, wide, others = arguments
        indices = [*self.held, *self.saved_parameters, *self.saved_unaliased]
        if self.flattened:
            grads = tuple([grad if grad is None else as_rows(grad) for grad in grads])
            wide = tuple(map(as_rows, wide))
        tensors: list[Any] = [None] * len(self.needs)
        for i, x in zip(indices, others):
            tensors[i] = as_rows(x) if i < self.flattened else x
        state = Backward(steps, tensors, self.needs, self.transposed, [None] * len(tensors), {})
        count = len(grads) - len(self.saved_copies)
        if any([grad is not None for grad in grads[:count]]):
            self.backward(state, grads[:count], (None, wide, others[len(indices) :]), overwrites)
        for i, grad in zip(self.saved_copies, grads[count:]):
            if grad is not None:
                state.grads[i] = grad if state.grads[i] is None else state.grads[i] + grad
        return self.copies.split(steps, state.grads)


def _backward_steps(request: tuple[Any, ...], tensors: Tensors, is_bound: bool) -> Steps:
    """Steps are bound only for an ordinary first derivative, in the dtypes of the forward."""
    passes, flags, _ = request
    is_ordinary = flags[0] and not any(flags[passes.results :]) and not passes.plan.in_graph
    keeps_dtypes = autocast_dtype(tensors[0].device) in (None, tensors[0].dtype)
    return Steps(passes.plan, is_bound and is_ordinary and keeps_dtypes)


class Fused(Function):
    """Takes a call's tensors, its `Passes`, and under saved-tensor hooks a list, or else None.

    In that list it leaves its ctx and any second half, and then gives a placeholder for the output.
    After the results it returns the projections and the copies that it has made and saved. Only a
    second derivative sends them a gradient.
    """

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensors:
        tensors, passes, pending = args[:-2], args[-2], args[-1]
        steps, shape = passes.steps, tensors[0].shape
        defers = pending is not None and passes.has_second_half
        region = None if pending is None or passes.plan.in_graph else current_region()
        is_kept = region is None or region.is_recomputation
        forward = steps[passes.forward, defers, is_kept]
        results, operands, half, wide, others, copies, held = forward(tensors)
        parameters = with_own_storage(tensors, passes.saved_parameters)
        handed: Callable[[], Tensors] = tuple
        if region is not None:
            is_allowed = passes.hands_over and not any([x.requires_grad for x in parameters])
            handed = region.hand_over(parameters, is_allowed)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*wide, *parameters, *others)
        # A hook may give a saved tensor back in another layout.
        ctx.call = passes, shape, held, handed, len(wide), steps.is_bound and pending is None

        if pending is not None:
            pending.append(ctx)
        if defers:
            pending.append(partial(passes.deferred_output, operands, half))
            sizes, dtype = passes.output_layout(operands)
            placeholder = tensors[0].new_empty_strided(sizes, (0,) * len(sizes), dtype=dtype)
            results = (placeholder, half[0])[: passes.results]
        if passes.flattened:
            results = _shaped(results, shape)
        if passes.results == 2 and not wide:
            ctx.mark_non_differentiable(results[1])
        return results + (half[1] if passes.takes_x and not passes.saves_fp8 else ()) + copies

    @staticmethod
    def backward(ctx: Any, *given: Any) -> Gradients:
        grads, checked, flags = (), (), ()  # type: Any, Tensors, tuple[bool, ...]
        for grad in given:
            if grad is not None:
                checked += (grad := grad.contiguous(),)
            grads, flags = (*grads, grad), (*flags, grad is not None)
        if not checked:
            return no_gradients(ctx)
        (passes, shape, held, handed, count, is_unchanged), saved = ctx.call, ctx.saved_tensors
        wide: Any
        wide, others = list(saved[:count]), handed() + saved[count:]
        end = len(passes.saved_parameters)
        # The steps depend on how the gradients lie in memory, and on all that may have changed.
        with_tokens = checked if is_unchanged else (*checked, *wide, *others[end:])
        checked = with_tokens if is_unchanged else with_tokens + others[:end]
        request = passes, flags, is_unchanged
        steps = passes.backward_steps.route(request, checked, len(with_tokens))
        del saved, checked, with_tokens

        overwrites = steps.is_bound and (take_over(ctx, wide) or passes.saves_fp8)
        wide = fp8_cache.restore(steps, wide) if passes.saves_fp8 and wide else tuple(wide)
        if steps.is_bound:
            results = steps[passes.differentiate, overwrites]((grads, wide, held + others))
        else:
            others = _reconnected(ctx, passes, others) if is_grad_enabled() else others
            with without_autocast(grads[flags.index(True)].device):
                results = passes.differentiate(steps, False, (grads, wide, held + others))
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
