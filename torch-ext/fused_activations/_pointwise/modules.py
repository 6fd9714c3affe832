"""`Activation`."""

import torch
from torch import Tensor, nn

from .._core.gating import named_spec
from .functional import activate
from .scriptable import is_for_torch, plain_activation


class Activation(nn.Module):
    """`activate` as a module without parameters. Backward saves what `activate` does: the input.

    Args:
        name: The activation's name, as for `activate`.

    Example:
        >>> fa.Activation("relu")(torch.tensor([-1.0, 2.0]))
        tensor([0., 2.])
    """

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = named_spec("name", name).activation

    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102  (TorchScript skips only a bare test.)
            if not (is_for_torch(x) or (isinstance(x, Tensor) and x.is_nested)):
                return activate(x, self.name)
        return plain_activation(x, self.name)

    def extra_repr(self) -> str:
        return repr(self.name)
