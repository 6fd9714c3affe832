"""Which method of a module holds its MLP. In transformers that is not always `forward`."""

import inspect

from torch import nn

GATE = "_apply_gate"  # The experts call this method between their two matrix products.

# BERT and its descendants split their MLP over two children, and join those in this method.
FEED_FORWARD = "feed_forward_chunk"

EAGER = (
    "its eager implementation does not call the gate that we fuse. "
    'Load the model with experts_implementation="grouped_mm" or "batched_mm"'
)


def method_to_fuse(module: nn.Module) -> str:
    if hasattr(type(module), GATE) and getattr(module, "has_gate", True):
        return GATE
    is_split = hasattr(type(module), FEED_FORWARD) and _forward_mentions(module, FEED_FORWARD)
    return FEED_FORWARD if is_split else "forward"


def calls_its_gate(module: nn.Module, method: str) -> bool:
    """Whether a call of the module reaches `method`. Most eager experts have the gate inline."""
    if method != GATE:
        return True
    implementation = getattr(getattr(module, "config", None), "_experts_implementation", None)
    return implementation not in (None, "eager") or _forward_mentions(module, GATE)


def _forward_mentions(module: nn.Module, name: str) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and name in code.co_names
