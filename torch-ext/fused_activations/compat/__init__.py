"""Other libraries' functions under their own names, so that a program changes only its import.

Each module's docstring says what its functions save for backward.

Example:
    >>> fa.compat.liger.liger_swiglu(torch.ones(1), torch.tensor([2.0]))
    tensor([1.4621])
"""

from . import hub_activation, liger

__all__ = ["hub_activation", "liger"]
