"""`Activation`."""

from typing import Optional

import torch
from torch import Tensor, nn

from .._core.activations import ACTIVATIONS, DEFAULT, parameter_value
from .._core.gating import named_spec
from .functional import activate
from .scriptable import is_for_torch, plain_activation

_KEYWORDS = {name: row.parameter.keyword for name, row in ACTIVATIONS.items() if row.parameter}


class Activation(nn.Module):
    """`activate` as a module without weights. Backward saves what `activate` does: the input.

    Args:
        name: The activation's name, as for `activate`.
        parameter: The activation's own, as for `activate`.

    Example:
        >>> fa.Activation("leaky_relu", negative_slope=0.5)(torch.tensor([-1.0, 2.0]))
        tensor([-0.5000,  2.0000])
    """

    __constants__ = ["_parameter_for_script"]
    __jit_unused_properties__ = ["_parameter_for_script"]
    parameter: Optional[float] = None  # A pickle in format 1 has none of its own.

    def __init__(self, name: str, **parameter: float) -> None:
        super().__init__()
        spec = named_spec("name", name, parameter)
        self.name = spec.activation
        if spec.options.parameter != DEFAULT:
            self.parameter = spec.options.parameter

    @property
    def _parameter_for_script(self) -> float:
        return parameter_value(self.name, DEFAULT if self.parameter is None else self.parameter)

    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102  (TorchScript skips only a bare test.)
            if not (is_for_torch(x) or (isinstance(x, Tensor) and x.is_nested)):
                return activate_as(self, x)
        return plain_activation(x, self.name, self._parameter_for_script)

    def extra_repr(self) -> str:
        given = "" if self.parameter is None else f", {_KEYWORDS[self.name]}={self.parameter}"
        return repr(self.name) + given


def activate_as(module: Activation, x: Tensor) -> Tensor:
    """`fuse` traces this in place of the module's forward."""
    if module.parameter is None:
        return activate(x, module.name)
    return activate(x, module.name, **{_KEYWORDS[module.name]: module.parameter})
