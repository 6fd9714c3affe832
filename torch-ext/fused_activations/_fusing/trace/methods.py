"""Which method of a module holds its MLP. In transformers that is not always `forward`."""

import inspect
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from ..._host.modules import children, instance_method, parameters

GATE = "_apply_gate"  # The experts call this method between their two matrix products.

# BERT and its descendants split their MLP over two children, and join those in this method.
FEED_FORWARD = "feed_forward_chunk"


def method_to_fuse(module: nn.Module) -> str:
    if hasattr(type(module), GATE) and getattr(module, "has_gate", True):
        return GATE
    is_split = hasattr(type(module), FEED_FORWARD) and _mentions(type(module).forward, FEED_FORWARD)
    return FEED_FORWARD if is_split else "forward"


def is_experts(module: nn.Module) -> bool:
    """Whether it looks like one of transformers' layers of experts. A trial has the last word."""
    if hasattr(type(module), GATE):
        return True
    names = "gate_up_proj", "down_proj"
    has_stacks = [name in parameters(module) or is_parametrized(module, name) for name in names]
    if "act_fn" not in children(module) or not all(has_stacks):
        return False
    return len(inspect.signature(type(module).forward).parameters) == 2


def activation_of(experts: nn.Module) -> Any:
    """The method that turns their up projection into the down projection's input."""
    if not hasattr(type(experts), GATE):
        return gate
    return getattr(type(experts), GATE) if getattr(experts, "has_gate", True) else activation


# These two stand for code that is inline in the experts' forward, which the trial confirms.


def activation(self: Any, projection: Tensor) -> Tensor:
    return self.act_fn(projection)


def gate(self: Any, projection: Tensor) -> Tensor:
    gate, up = projection.chunk(2, dim=-1)
    return self.act_fn(gate) * up


def implementation_of(module: nn.Module) -> str:
    return getattr(getattr(module, "config", None), "_experts_implementation", None) or "eager"


def calls_its_gate(experts: nn.Module) -> bool:
    """Whether their forward can reach GATE. Most eager ones, and Liger's, have the gate inline."""
    own, forward = instance_method(experts, "forward"), type(experts).forward
    if method_to_fuse(experts) != GATE or (own is not None and not _may_pass_calls_on(own)):
        return False
    is_dispatched = implementation_of(experts) != "eager" and _may_pass_calls_on(forward)
    return is_dispatched or _mentions(forward, GATE)


def _may_pass_calls_on(function: Any) -> bool:
    """A wrapper holds what it calls in its closure, or else it names a forward or the gate."""
    code = getattr(getattr(function, "func", function), "__code__", None)
    if code is None or code.co_freevars:
        return True
    return any(name == GATE or "forward" in name for name in code.co_names)


def _mentions(function: Any, name: str) -> bool:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code is not None and name in code.co_names
