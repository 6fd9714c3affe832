"""Serves the `dde.grad` calls of a DeepXDE model from one pass of its network.

The first evaluation of the losses differentiates with autograd, and notes what it is asked for.
Later ones get all of that from `partials`, so backward saves only what that saves.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial, update_wrapper
from inspect import signature
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from .._core.tensors import as_dtype
from .._host.aliases import version_of
from .._jets.derivatives import HIGHEST_ORDER, partials
from .._jets.planes import Index
from .._runtime.backends import use_backend

__all__ = ["accelerate"]

_COMPILED = ("train_step", "outputs_losses_train", "outputs_losses_test")  # `compile` makes these.
_LOSSES = ("losses_train", "losses_test")
_GRADIENTS = {"jacobian": ["ys", "xs", "i", "j"], "hessian": ["ys", "xs", "component", "i", "j"]}


def accelerate(model: Any) -> None:
    """Make a `dde.Model` take the derivatives in its losses from one pass of its network.

    The equation, the boundary conditions and the results stay as they are. A model that `partials`
    cannot serve goes on with DeepXDE's own code, after one warning that says why. Backward saves
    what it does for `partials`.

    Args:
        model: A `dde.Model` on the PyTorch backend. Call this before its `compile`.

    Example:
        >>> fa.compat.deepxde.accelerate(model)  # doctest: +SKIP
        >>> model.compile("adam", lr=1e-3)  # doctest: +SKIP
    """
    dde: Any = sys.modules.get("deepxde")  # Whoever has a model has imported it.
    if dde is None or not isinstance(model, dde.Model):
        raise TypeError(f"model must be a deepxde.Model, got {type(model).__name__}")
    if dde.backend.backend_name != "pytorch":
        raise ValueError(f"DeepXDE's backend must be pytorch, got {dde.backend.backend_name}")
    if problem := _unexpected(dde, model):
        raise RuntimeError(
            f"accelerate does not know DeepXDE {dde.__version__}, and has changed nothing: "
            f"{problem}"
        )
    if not isinstance(getattr(model.compile, "__self__", None), _Accelerator):
        _Accelerator(model)


def _reverse_mode() -> Any:
    return sys.modules.get("deepxde.gradients.gradients_reverse")


def _unexpected(dde: Any, model: Any) -> str | None:
    """What differs from the internals that we rely on."""
    missing = [f"Model.{name}" for name in ("net", "data", *_COMPILED) if not hasattr(model, name)]
    missing = missing or [f"Data.{name}" for name in _LOSSES if not hasattr(model.data, name)]
    if missing:
        return f"it has no {missing[0]}"
    for name, parameters in _GRADIENTS.items():
        function = getattr(_reverse_mode(), name, None)
        if not callable(function) or list(signature(function).parameters) != parameters:
            return f"it has no gradients_reverse.{name}({', '.join(parameters)})"
        if dde.config.autodiff == "reverse":
            with _replaced(_reverse_mode(), **{name: lambda *args, **kwargs: model}):
                x = torch.ones(1, 1, requires_grad=True)
                if getattr(dde.grad, name)(x * x, x) is not model:
                    return f"dde.grad.{name} does not call gradients_reverse.{name}"
    return None


@contextmanager
def _replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    own = vars(owner)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)


class _Accelerator:
    """Steps into one model's evaluations of its losses. Outside those, DeepXDE is left as it is."""

    def __init__(self, model: Any) -> None:
        self.model, self.own_compile = model, model.compile
        self.indices: list[Index] = [()]  # The derivatives that the losses have asked for.
        self.tried: set[tuple[bool, int]] = set()  # Each is (training, the number of indices).
        self.is_off = False
        self.current: _Evaluation | None = None
        model.compile = self.compile
        self._wrap()

    def compile(self, *args: Any, **kwargs: Any) -> Any:
        result = self.own_compile(*args, **kwargs)
        self._wrap()
        return result

    def give_up(self, reason: str) -> None:
        if not self.is_off:
            self.is_off = True
            message = f"fused-activations leaves this model's derivatives to DeepXDE: {reason}"
            warnings.warn(message, stacklevel=2)

    def _wrap(self) -> None:
        for name in _COMPILED:
            if function := getattr(self.model, name):
                setattr(self.model, name, partial(self._step, function))

    def _step(self, function: Callable[..., Any], inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(inputs, "ndim", None) != 2:
            self.give_up("its network's input is not one matrix of points")
        elif sys.modules["deepxde"].config.autodiff != "reverse":
            self.give_up("it uses forward-mode autodiff")
        if self.is_off:
            return function(inputs, *args, **kwargs)
        net, data, self.current = self.model.net, self.model.data, None
        losses = {name: partial(self._losses, getattr(data, name)) for name in _LOSSES}
        with _replaced(net, forward=partial(self._forward, net.forward)), _replaced(data, **losses):
            return function(inputs, *args, **kwargs)

    def _forward(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """DeepXDE's call starts an evaluation. Those that the losses make are left alone."""
        starts = self.current is None and not self.is_off
        if not (starts and self._can_serve(forward, args[0])):
            return forward(*args, **kwargs)
        x = args[0]
        value, *others = partials(forward, x, self.indices) if self.indices[1:] else [forward(x)]
        # Under autocast too, autograd would give the derivatives x's dtype.
        known = [value, *[as_dtype(y, x.dtype) for y in others]]
        self.current = _Evaluation(self, x, dict(zip(self.indices, known)))
        return self.current.result((), None)

    def _can_serve(self, forward: Callable[..., Any], x: Tensor) -> bool:
        """Tries `partials` if the mode or indices are new. Buffers and RNG state are restored."""
        task = self.model.net.training, len(self.indices)
        if task not in self.tried:
            self.tried.add(task)
            buffers = [(buffer, buffer.clone()) for buffer in self.model.net.buffers()]
            devices, kind = [] if x.is_cpu else [x.device], x.device.type
            try:  # The torch backend has nothing to compile.
                with torch.random.fork_rng(devices, device_type=kind), use_backend("torch"):
                    partials(forward, x, self.indices)
            except Exception as error:  # The network is the user's code, and may raise anything.
                self.give_up(str(error))
            for buffer, before in buffers:
                buffer.data.copy_(before)
        return not self.is_off

    def _losses(self, losses: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        evaluation, reverse = self.current, _reverse_mode()
        if evaluation is None or evaluation.is_open:
            return losses(*args, **kwargs)
        # DeepXDE keeps its caches in attributes of the two functions, which these then have too.
        jacobian = update_wrapper(partial(evaluation.jacobian, reverse.jacobian), reverse.jacobian)
        hessian = update_wrapper(partial(evaluation.hessian, reverse.hessian), reverse.hessian)
        evaluation.is_open = True
        try:
            with _replaced(reverse, jacobian=jacobian, hessian=hessian):
                return losses(*args, **kwargs)
        finally:
            evaluation.close()
            self.current = None


class _Handed(NamedTuple):
    """A tensor that the equation has been given. With a `component`, it is one column."""

    tensor: Tensor
    version: int
    derivative: Index
    component: int | None


class _Evaluation:
    """The network's derivatives at x, for one evaluation of the losses."""

    def __init__(self, owner: _Accelerator, x: Tensor, known: dict[Index, Tensor]) -> None:
        self.owner, self.x, self.known, self.is_open = owner, x, known, False
        self.marked = dict(zip(known, _Mark.apply(self, tuple(known), *known.values())))
        self.handed: dict[int, _Handed] = {}
        # While an expression is differentiated: the gradients that have reached our derivatives.
        self.reached: list[tuple[Index, Tensor]] | None = None

    def close(self) -> None:
        """The graph refers to this evaluation, which must not keep the graph alive in turn."""
        self.is_open, self.known, self.marked, self.handed = False, {}, {}, {}

    def result(self, index: Index, component: int | None) -> Tensor:
        """It is a copy, since the equation may change it in place."""
        whole = self._derivative(index)
        is_whole = component is None or whole.shape[1] == 1
        tensor = (whole if is_whole else whole.narrow(1, component or 0, 1)).clone()
        self.handed[id(tensor)] = _Handed(tensor, version_of(tensor), index, component)
        return tensor

    def jacobian(self, own: Any, ys: Any, xs: Any, i: Any = None, j: Any = None) -> Tensor:
        """`own` is DeepXDE's function, which also raises its errors."""
        if self._applies(ys, xs):
            width, count = ys.shape[1], xs.shape[1]
            row = 0 if i is None and width == 1 and (j is not None or count == 1) else i
            columns = range(count) if j is None else [j]
            if row in range(width) and j in (None, *range(count)):
                slopes = self._slopes(ys, row, columns)
                if slopes:
                    return slopes[0] if len(slopes) == 1 else torch.cat(slopes, 1)
        return own(ys, xs, i=i, j=j)

    def hessian(
        self, own: Any, ys: Any, xs: Any, component: Any = 0, i: Any = 0, j: Any = 0
    ) -> Tensor:
        is_valid = self._applies(ys, xs) and component in range(ys.shape[1])
        if is_valid and i in range(xs.shape[1]) and j in range(xs.shape[1]):
            first = self._slopes(ys, component, [j])
            if second := first and first[0].requires_grad and self._slopes(first[0], 0, [i]):
                return second[0]
        return own(ys, xs, component=component, i=i, j=j)

    def _applies(self, ys: Any, xs: Any) -> bool:
        is_matrix = isinstance(ys, Tensor) and ys.dim() == 2
        return xs is self.x and is_matrix and ys.requires_grad and torch.is_grad_enabled()

    def _slopes(self, ys: Tensor, column: int, coordinates: Any) -> list[Tensor]:
        """A column's derivative by each coordinate, or none if it does not depend on x.

        For an expression, autograd goes back as far as our derivatives, and the chain rule goes on.
        """
        handed = self.handed.get(id(ys))
        if handed and handed.version == version_of(ys):
            component = int(column) if handed.component is None else handed.component
            return [self.result(_with(handed.derivative, c), component) for c in coordinates]
        y, reached = ys[:, column], []  # type: Tensor, list[tuple[Index, Tensor]]
        self.reached = reached
        try:
            (direct,) = torch.autograd.grad(y.sum(), self.x, create_graph=True, allow_unused=True)
        finally:
            self.reached = None
        slopes = []
        for c in coordinates:
            terms = [] if direct is None else [direct[:, c : c + 1]]
            for index, grad in reached:
                terms.append((grad * self._derivative(_with(index, c))).sum(1, keepdim=True))
            slopes += [sum(terms[1:], terms[0])] if terms else []
        return slopes

    def _derivative(self, index: Index) -> Tensor:
        if index not in self.marked:
            if len(index) > HIGHEST_ORDER:
                self.owner.give_up(f"its losses take a derivative of order {len(index)}")
            self.owner.indices.append(index)
            (self.marked[index],) = _Mark.apply(self, (index,), self._by_autograd(index))
        return self.marked[index]

    def _by_autograd(self, index: Index) -> Tensor:
        """One that the pass has not carried, because nothing had asked for it before."""
        if index not in self.known:
            # With x in it, even a derivative that is constant can be differentiated.
            lower = self._by_autograd(index[:-1]) + 0 * self.x[:, :1]
            sums = lower.sum(0).unbind()
            grads = [torch.autograd.grad(y, self.x, create_graph=True)[0] for y in sums]
            self.known[index] = torch.stack([grad[:, index[-1]] for grad in grads], 1)
        return self.known[index]


def _with(index: Index, coordinate: int) -> Index:
    return tuple(sorted((*index, int(coordinate))))


class _Mark(Function):
    """The identity on derivatives. While `reached` is a list, gradients stop there instead."""

    @staticmethod
    def forward(ctx: Any, evaluation: _Evaluation, indices: Any, *derivatives: Tensor) -> Any:
        ctx.evaluation, ctx.indices = evaluation, indices
        ctx.set_materialize_grads(False)
        return tuple(x.detach() for x in derivatives)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        evaluation = ctx.evaluation
        if evaluation.reached is not None:
            evaluation.reached += [pair for pair in zip(ctx.indices, grads) if pair[1] is not None]
            return (None,) * (2 + len(grads))
        if evaluation.is_open:  # That is right, but slower through `partials` than without it.
            evaluation.owner.give_up("its losses call autograd themselves, in place of dde.grad")
        return (None, None, *grads)
