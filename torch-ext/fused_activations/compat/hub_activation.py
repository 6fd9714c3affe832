"""The functions and layers of the Hub's kernels-community/activation.

Each function fills `out`, which has the result's shape, dtype and device, and returns it. If x
needs a gradient, backward saves x.

Example:
    >>> out = torch.empty(1)
    >>> fa.compat.hub_activation.silu_and_mul(out, torch.tensor([1.0, 2.0]))
    tensor([1.4621])
"""

from .. import layers as layers
from .._pointwise import filling as _filling
from .._pointwise.filling import *  # noqa: F403

__all__ = [*_filling.__all__, "layers"]
