"""Where a kernel finds gate and up, which may be separate tensors or the halves of a packed one."""

from .._core import geometry
from .._core.geometry import View
from .._core.tensors import Tensors
from .settings import MLP


def projection_views(mlp: MLP, tensors: Tensors) -> tuple[list[View], tuple[int, ...]]:
    """The views that a kernel reads, and for each weight its bias's index among them, or 0.

    They are those of x and each weight, of any reduced input and each expander, and of each bias.
    """
    spec, count, reduced = mlp.activation.spec, len(mlp.biased), mlp.reduced_index()
    views = []
    for i in *range(1 + count), *range(reduced, len(tensors)), *range(1 + count, reduced):
        if spec.layout and i not in (0, reduced):
            views += geometry.halves(
                spec._replace(dim=0), i, tensors[i].shape, tensors[i].stride()
            )[1]
        else:
            views.append(View(i))
    biased = mlp.biased * 2 if spec.layout else mlp.biased
    first = len(views) - sum(biased)
    return views, tuple([first + sum(biased[:i]) if flag else 0 for i, flag in enumerate(biased)])
