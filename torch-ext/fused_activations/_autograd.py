"""The differentiation rules, shared by every activation, order and backend.

Each Function here takes tensors and then their plan, and keeps only those tensors. Its derivative
is another plan, so the same rules serve at every depth.
"""

from __future__ import annotations

from typing import Any, Callable

from torch import Tensor, is_grad_enabled
from torch._C._functorch import unwrap_if_dead
from torch.autograd import Function

from . import _batching, _forms, _fp8_cache
from ._backends import Backend, Gradients, Inputs
from ._compiling import in_graph
from ._forms import Flags, Form
from ._plans import Plan, plan_for
from ._signature import signature
from ._spec import Spec
from ._transforms import fast_apply


def evaluate(spec: Spec, names: tuple[str, ...], inputs: Inputs, keep: str = "inputs") -> Tensor:
    """Compute `spec`, paying for autograd only if it is needed.

    For backward it keeps the "inputs", copies of them in "fp8", or relu's "output".
    """
    plan = plan_for(spec, names, inputs)
    if not plan.opaque:
        return call(plan, inputs, keep)[0]
    if is_grad_enabled() and (inputs[0].requires_grad or inputs[-1].requires_grad):
        return _APPLY["inputs" if plan.sharded else keep](*inputs, plan)
    return plan.run(inputs)[0]


def call(plan: Plan, tensors: Inputs, keep: str = "inputs") -> tuple[Any, ...]:
    """The plan's results, differentiable in every mode that is on."""
    if plan.transformed:
        return _apply_transformed(*tensors, plan)
    if plan.opaque and is_grad_enabled():
        return _apply_derivative(*tensors, plan)
    if plan.compiling:
        return plan.form.with_gaps(_activation(plan.backend, tensors, plan.spec, plan.form, keep))
    return plan.run(tensors)


@in_graph
def _activation(backend: Backend, tensors: Inputs, spec: Spec, form: Form, keep: str) -> Gradients:
    plan = Plan(spec, form, backend, tensors, signature(tensors))
    if keep != "inputs" and not plan.sharded and is_grad_enabled():
        return (_APPLY[keep](*tensors, plan),)
    return call(plan, tensors)


def gradients(plan: Plan, inputs: Inputs, given: Flags, grads: Inputs, wanted: Flags) -> Gradients:
    """One for each argument of a Function, whose arguments start with `inputs`."""
    tensors = inputs + grads
    derived = plan.derive(tensors, _forms.reverse, given, wanted[: len(inputs)])
    return call(derived, tensors) + (None,) * (len(wanted) - len(inputs))


def _present(tensors: Gradients) -> tuple[Flags, Inputs]:
    return tuple([x is not None for x in tensors]), tuple([x for x in tensors if x is not None])


class FusedActivation(Function):
    """A plan of one result. The public Functions share its backward."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        inputs = args[:-1]
        ctx.plan = plan = args[-1]
        ctx.save_for_backward(*inputs)
        return plan.run(inputs)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        return gradients(ctx.plan, ctx.saved_tensors, (True,), (grad,), ctx.needs_input_grad)


class QuantizedCache(Function):
    """`FusedActivation` that keeps its inputs as scaled FP8."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        inputs, ctx.plan = args[:-1], args[-1]
        ctx.save_for_backward(*_fp8_cache.keep(ctx.plan.backend, inputs))
        return ctx.plan.run(inputs)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        inputs = _fp8_cache.restore(ctx.plan.backend, ctx.saved_tensors)
        return gradients(ctx.plan, inputs, (True,), (grad,), ctx.needs_input_grad)


class FusedReLU(FusedActivation):
    """Keeps its output, at which relu has the same derivatives as at its input."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        x, ctx.plan = args
        (out,) = ctx.plan.run((x,))
        ctx.save_for_backward(out)
        return out


class FusedDerivative(Function):
    """A plan of several results, not all of which need be used."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Gradients:
        _keep(ctx, args)
        return args[-1].run(args[:-1])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Gradients:
        return gradients(ctx.plan, ctx.saved_tensors, *_present(grads), ctx.needs_input_grad)


def _keep(ctx: Any, args: tuple[Any, ...]) -> None:
    ctx.plan = args[-1]
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*args[:-1])


# Function.apply's Python part only serves torch.func, which never reaches these.
_APPLY: dict[str, Callable[..., Tensor]] = {
    "inputs": super(Function, FusedActivation).apply,
    "fp8": super(Function, QuantizedCache).apply,
    "output": super(Function, FusedReLU).apply,
}
_apply_derivative: Callable[..., Gradients] = super(Function, FusedDerivative).apply


class Transformed(Function):
    """Any plan under torch.func or forward mode. `setup_context` would slow the others down."""

    @staticmethod
    def forward(*args: Any) -> Gradients:
        return args[-1].run(args[:-1])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Gradients) -> None:
        _keep(ctx, inputs)
        ctx.save_for_forward(*inputs[:-1])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Gradients:
        # torch.func.vjp's function runs after its transform has ended.
        inputs = tuple(map(unwrap_if_dead, ctx.saved_tensors))
        return gradients(ctx.plan, inputs, *_present(grads), ctx.needs_input_grad)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Gradients:
        """Forward mode is off in here, and only a Function's `apply` turns it on again.

        So any other operation on these tensors would silently lose an outer transform's tangents.
        """
        given, present = _present(tangents[:-1])
        tensors = (*ctx.saved_tensors, *present)
        return call(ctx.plan.derive(tensors, _forms.forward, given), tensors)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], *args: Any) -> tuple[Gradients, int]:
        plan, tensors = args[-1], _batching.batch_first(args[:-1], in_dims, info.batch_size)
        results = _apply_transformed(*_batching.aligned(tensors), plan)
        return _batching.restored(plan.form, tensors, results), 0


_apply_transformed = fast_apply(Transformed)
