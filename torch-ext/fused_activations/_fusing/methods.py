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
    return FEED_FORWARD if hasattr(type(module), FEED_FORWARD) else "forward"


def calls_its_gate(module: nn.Module, method: str) -> bool:
    """Whether a call of the module reaches `method`. Most eager experts have the gate inline."""
    if method != GATE:
        return True
    implementation = getattr(getattr(module, "config", None), "_experts_implementation", None)
    own_code = inspect.unwrap(type(module).forward).__code__
    return implementation not in (None, "eager") or GATE in own_code.co_names
