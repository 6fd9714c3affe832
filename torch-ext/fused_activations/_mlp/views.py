"""Where a kernel finds gate and up, which may be separate tensors or the halves of a packed one."""

from .._core import geometry
from .._core.geometry import View
from .._core.spec import Spec
from .._core.tensors import Tensors
from .settings import MLP


def operand_views(spec: Spec, index: int, tensors: Tensors, dim: int) -> list[View]:
    """The tensor at `index`, or its halves along `dim` if the spec is packed."""
    if not spec.layout:
        return [View(index)]
    x = tensors[index]
    return geometry.halves(spec._replace(dim=dim), index, x.shape, x.stride())[1]


def projection_views(mlp: MLP, tensors: Tensors) -> tuple[list[View], tuple[int, ...]]:
    """The views of x, each weight and each bias; and for each weight, its bias's index or 0."""
    spec = mlp.activation.spec
    views = [view for i in range(1, len(tensors)) for view in operand_views(spec, i, tensors, 0)]
    separate = mlp._replace(biased=mlp.biased * 2) if spec.layout else mlp
    return [View(0), *views], separate.bias_indices()
