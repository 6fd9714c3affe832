"""Liger-Kernel's SwiGLU, GeGLU and squared ReLU, with its arguments and results.

Unlike Liger's, nothing here writes over its inputs. The Functions save their inputs for backward.

Example:
    >>> a, b, c = fa.compat.liger.swiglu_forward(torch.ones(1, 1, 1), torch.ones(1, 1, 1))
    >>> fa.compat.liger.swiglu_backward(a, b, torch.ones_like(c))
    (tensor([[[0.9277]]]), tensor([[[0.7311]]]))
"""

from .._pointwise.liger import *  # noqa: F403
from .._pointwise.liger import __all__ as __all__
