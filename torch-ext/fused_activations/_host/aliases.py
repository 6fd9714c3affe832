"""Asks torch which tensors share memory, and keeps a weight's memory for backward."""

from torch import Tensor


def is_view_of(x: Tensor, base: Tensor) -> bool:
    """It also works on meta tensors and under torch.func, where addresses say nothing."""
    return x is base or x._base is (base if base._base is None else base._base)


def version_of(x: Tensor) -> int:
    """The number of writes in place to x and to its views."""
    return x._version


def with_own_storage(x: Tensor) -> Tensor:
    """What to save of x for backward: a view, as `F.linear` saves of its weight.

    The view keeps today's memory if `x.data` is replaced, as `vector_to_parameters` does. ZeRO-3
    replaces it to free that memory, and gathers the same values again before backward.
    """
    return x[...] if x.is_leaf and not hasattr(x, "ds_id") else x
