"""What `fuse` knows about transformers' mixture-of-experts modules."""

import inspect

from torch import nn

_GATE = "_apply_gate"  # The experts call this method between their two matrix products.

EAGER = (
    "its eager implementation does not call the gate that we fuse. "
    'Load the model with experts_implementation="grouped_mm" or "batched_mm"'
)


def method_to_fuse(module: nn.Module) -> str:
    gated = hasattr(type(module), _GATE) and getattr(module, "has_gate", True)
    return _GATE if gated else "forward"


def calls_its_gate(module: nn.Module, method: str) -> bool:
    """Whether a call of the module reaches `method`. Most eager experts have the gate inline."""
    if method == "forward":
        return True
    implementation = getattr(getattr(module, "config", None), "_experts_implementation", None)
    own_code = inspect.unwrap(type(module).forward).__code__
    return implementation not in (None, "eager") or _GATE in own_code.co_names
