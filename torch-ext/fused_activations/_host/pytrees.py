"""Lets torch's own code find the tensors in an object of ours."""

from typing import Any, Callable

from torch import Tensor

from .private import find

_register = find("torch.utils._pytree:register_pytree_node")


def declare_container(
    cls: type, flatten: Callable[[Any], tuple[list[Tensor], Any]], unflatten: Callable[..., Any]
) -> None:
    if _register is not None:
        _register(cls, flatten, unflatten)


def is_ddp_output(x: object) -> bool:
    """Whether x is the copy by which DistributedDataParallel learns that backward has begun."""
    return isinstance(x, Tensor) and type(x.grad_fn).__name__ == "_DDPSinkBackward"
