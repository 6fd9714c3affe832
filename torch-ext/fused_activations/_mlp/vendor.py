"""An MLP's projections by the vendor's matrix products. They are differentiable."""

import torch.nn.functional as F

from .._core.tensors import Tensors
from . import low_rank
from .linear import add_product
from .settings import MLP


def project(mlp: MLP, tensors: Tensors) -> Tensors:
    if mlp.adapted:
        return _project_adapted(mlp, tensors)
    projections: Tensors = ()  # Decoding runs this, and a loop is quicker than `mlp.linears`.
    for i, bias in enumerate(mlp.bias_indices(), 1):
        projections += (F.linear(tensors[0], tensors[i], tensors[bias] if bias else None),)
    return projections


def _project_adapted(mlp: MLP, tensors: Tensors) -> Tensors:
    """Each main product is added to the low-rank one, so the sum is rounded only once more."""
    reduced, *expanders = tensors[mlp.reduced_index() : mlp.down_index()]
    terms = zip(
        mlp.linears(tensors), low_rank.shares(reduced, expanders, 1), expanders, mlp.scalings
    )
    return tuple(
        [
            add_product(low_rank.expand(share, expander, scaling, *bias), tensors[0], weight.t())
            for (weight, *bias), share, expander, scaling in terms
        ]
    )
