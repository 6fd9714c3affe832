"""Where a kernel finds gate and up, which may be separate tensors or the halves of a packed one."""

from .._core import geometry
from .._core.geometry import View
from .._core.tensors import Tensors
from .settings import MLP


def projection_views(mlp: MLP, tensors: Tensors) -> tuple[list[View], tuple[int, ...]]:
    """The views of x, each weight and each bias; and for each weight, its bias's index or 0."""
    spec = mlp.activation.spec
    if not spec.layout:
        return [View(i) for i in range(len(tensors))], mlp.bias_indices()
    views = [View(0)]
    for i, packed in enumerate(tensors[1:], 1):
        views += geometry.halves(spec._replace(dim=0), i, packed.shape, packed.stride())[1]
    return views, mlp._replace(biased=mlp.biased * 2).bias_indices()
