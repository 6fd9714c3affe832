"""Which method of a module holds its MLP. In transformers that is not always `forward`."""

import inspect
from typing import Any

from torch import nn

from ..._host.modules import instance_method

GATE = "_apply_gate"  # The experts call this method between their two matrix products.

# BERT and its descendants split their MLP over two children, and join those in this method.
FEED_FORWARD = "feed_forward_chunk"


def method_to_fuse(module: nn.Module) -> str:
    if hasattr(type(module), GATE) and getattr(module, "has_gate", True):
        return GATE
    is_split = hasattr(type(module), FEED_FORWARD) and _mentions(type(module).forward, FEED_FORWARD)
    return FEED_FORWARD if is_split else "forward"


def implementation_of(module: nn.Module) -> str:
    return getattr(getattr(module, "config", None), "_experts_implementation", None) or "eager"


def calls_its_gate(experts: nn.Module) -> bool:
    """Whether their forward can reach GATE. Most eager ones, and Liger's, have the gate inline."""
    own, forward = instance_method(experts, "forward"), type(experts).forward
    if own is not None and not _may_pass_calls_on(own):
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
