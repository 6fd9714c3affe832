"""Chooses a route once for each state of a call, and recognises that state with one quick test.

A state is all that a route may depend on: the request, autocast, whether autograd is on, and each
tensor's dtype, device, layout and `requires_grad`. It leaves out the number of tokens, which
changes with every batch. A route that is *bound* to a state therefore serves any number of them.
"""

from __future__ import annotations

from types import BuiltinFunctionType
from typing import Any, Callable, Generic, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, get_autocast_dtype, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function

from .._core.tensors import Tensors, autocast_dtype, is_lazy
from .._host.distributed import is_zero_3s_linear
from .._host.dynamo import tensor_test
from .._host.torch_state import (
    dispatch_mode_count,
    forward_mode_level,
    function_mode_intercepts,
    may_be_watched,
)
from .backends import forced
from .cache import Cache
from .modes import EAGER, describe

Route = TypeVar("Route")


class _Binding(NamedTuple):
    route: Any
    context: object  # The part of the state that is not in the tensors.
    device_type: str
    matches: Callable[..., bool] | None  # Tests the tensors, and torch's modes, in one call into C.


_UNBOUND = _Binding(None, None, "cpu", None)
BINDINGS: Cache[_Binding] = Cache(4096)  # The layers of a model share theirs. None holds a tensor.


class Binder(Generic[Route]):
    """Finds the route for the calls from one place in the code.

    Args:
        choose: Takes the request, the tensors, and whether the route will be bound. One that is not
            bound serves a single call, whose tensors may be strided, traced or invalid.
        is_backward: Whether autograd vouches for the sizes of the tensors that have tokens.
    """

    def __init__(
        self, choose: Callable[[Any, Tensors, bool], Route], is_backward: bool = False
    ) -> None:
        self.choose, self._is_backward, self._last = choose, is_backward, _UNBOUND

    def route(self, request: object, tensors: Tensors, count: int) -> Route:
        """The first `count` tensors have tokens along all their dimensions but the last."""
        if is_dynamo_compiling():
            return self.choose(request, tensors, False)
        route, known, device_type, matches = self._last
        context = (
            request,
            forced(),
            is_grad_enabled(),
            get_autocast_dtype(device_type),
            forward_mode_level(),
            dispatch_mode_count(),
            has_torch_function(tensors),
            F.linear,
        )
        if context != known or matches is None:
            return self._look_up(context, tensors, count)
        # These loops check what `matches` leaves out. They are written out because calls are slow.
        for x in () if self._is_backward else tensors:
            if getattr(x, "is_nested", True):  # `matches` would abort the process over one.
                return self._look_up(context, tensors, count)
        is_known: Any = matches(*tensors)
        for x in tensors:
            is_known = is_known and (address := x.data_ptr()) and not address & 15
        for x in tensors[:count]:
            is_known = is_known and x.is_contiguous() and x.numel()
        for x in () if self._is_backward else tensors[1:count]:
            is_known = is_known and x.shape[:-1] == tensors[0].shape[:-1]
        return route if is_known else self._look_up(context, tensors, count)

    def _look_up(self, context: tuple[Any, ...], tensors: Tensors, count: int) -> Route:
        request = context[0]
        if not self._can_bind(tensors, count):
            return self.choose(request, tensors, False)
        device = tensors[0].device
        trailing = 0 if self._is_backward else 1  # The sizes after the tokens' that must match.
        context = (*context[:3], get_autocast_dtype(device.type), *context[4:])
        key = (
            self.choose,
            context,
            autocast_dtype(device),
            torch.is_inference_mode_enabled(),
            describe(tensors[count:])[1],
            *[(x.dim(), x.shape[x.dim() - trailing :], x.dtype, x.device) for x in tensors[:count]],
            *[(type(x), x.requires_grad, x.is_inference()) for x in tensors],
        )
        binding = BINDINGS.get(key)
        if binding is None:
            # With a default device set, the test could not tell that mode from any other.
            is_testable = not has_torch_function(tensors) and not any(map(_is_misaligned, tensors))
            matches = tensor_test(tensors, count, trailing) if is_testable else None
            route = self.choose(request, tensors, True)
            binding = BINDINGS.put(key, _Binding(route, context, device.type, matches))
        self._last = binding
        return binding.route

    def _can_bind(self, tensors: Tensors, count: int) -> bool:
        if may_be_watched() or describe(tensors)[0] is not EAGER:
            return False
        if is_grad_enabled() if self._is_backward else is_linear_intercepted():
            return False
        with_tokens = tensors[:count]
        return (
            all([x.data_ptr() and x.numel() and not is_lazy(x) for x in tensors])
            and all([x.dim() and x.is_contiguous() and not _is_misaligned(x) for x in with_tokens])
            and (self._is_backward or len({x.shape[:-1] for x in with_tokens}) < 2)
        )


def is_linear_intercepted() -> bool:
    """Whether a function mode or a patch expects to see each call of `F.linear`."""
    is_patched = type(F.linear) is not BuiltinFunctionType and not is_zero_3s_linear(F.linear)
    return is_patched or function_mode_intercepts()


def _is_misaligned(x: Tensor) -> bool:
    return x.data_ptr() % 16 != 0
