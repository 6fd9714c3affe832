"""Asks torch which tensors share memory, and keeps a weight's memory for backward."""

from collections.abc import Iterable, Sequence

from torch import Tensor, is_grad_enabled


def is_view_of(x: Tensor, base: Tensor) -> bool:
    """It also works on meta tensors and under torch.func, where addresses say nothing."""
    return x is base or x._base is (base if base._base is None else base._base)


def version_of(x: Tensor) -> int:
    """The number of writes in place to x and to its views."""
    return x._version


def with_own_storage(tensors: Sequence[Tensor], indices: Iterable[int]) -> list[Tensor]:
    """What to save of those parameters for backward: an alias, like the view that `F.linear` saves.

    It keeps today's memory if `.data` is replaced, as `vector_to_parameters` does. ZeRO-3 replaces
    that to free the memory, and gathers the same values again before backward.
    """
    aliases = []
    for i in indices:
        x = tensors[i]
        if x.is_leaf and not hasattr(x, "ds_id"):
            x = x[...] if is_grad_enabled() else x.detach()
        aliases.append(x)
    return aliases
