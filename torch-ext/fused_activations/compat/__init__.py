"""Other libraries' functions under their own names, so that a program changes only its import.

Each module's docstring says what its functions save for backward.

Example:
    >>> fa.compat.liger.liger_swiglu(torch.ones(1), torch.tensor([2.0]))
    tensor([1.4621])
"""

import importlib as _importlib
import typing as _typing

from . import hub_activation, liger

__all__ = ["hub_activation", "liger"]


def __getattr__(name: str) -> _typing.Any:
    """A framework's module loads only when it is asked for."""
    if name not in ("axolotl", "deepxde"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _importlib.import_module(f".{name}", __name__)
