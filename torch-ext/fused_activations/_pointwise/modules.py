"""`Activation`."""

from torch import Tensor, nn

from .._core.gating import named_spec
from .functional import activate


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
        return activate(x, self.name)

    def extra_repr(self) -> str:
        return repr(self.name)
