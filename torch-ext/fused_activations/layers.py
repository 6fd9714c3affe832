"""Stateless layers for `kernels.kernelize`, which lends a layer's `forward` to another module.

They can also be used as modules of their own. Each one's docstring says what
it saves for backward.

Example:
    >>> fa.layers.SiluAndMul()(torch.ones(3, 8)).shape
    torch.Size([3, 4])
"""

from ._fusing.layers import *  # noqa: F403
from ._fusing.layers import __all__ as __all__
