"""Which method of a module holds its MLP. In transformers that is not always `forward`."""

import inspect

from torch import nn

GATE = "_apply_gate"  # The experts call this method between their two matrix products.

# BERT and its descendants split their MLP over two children, and join those in this method.
FEED_FORWARD = "feed_forward_chunk"


def method_to_fuse(module: nn.Module) -> str:
    if hasattr(type(module), GATE) and getattr(module, "has_gate", True):
        return GATE
    is_split = hasattr(type(module), FEED_FORWARD) and _forward_mentions(module, FEED_FORWARD)
    return FEED_FORWARD if is_split else "forward"


def implementation_of(module: nn.Module) -> str:
    return getattr(getattr(module, "config", None), "_experts_implementation", None) or "eager"


def calls_its_gate(experts: nn.Module) -> bool:
    """Whether their own forward calls GATE. Most eager ones have the gate inline."""
    return implementation_of(experts) != "eager" or _forward_mentions(experts, GATE)


def _forward_mentions(module: nn.Module, name: str) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and name in code.co_names
