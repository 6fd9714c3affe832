"""Tells our own methods from those of the user or of another library."""

from types import FunctionType, MethodType

from .._host.dynamo import constant

_PRIVATE_MODULES = f"{__name__.rpartition('._core.')[0]}."


def is_ours(function: object) -> bool:
    """Whether `function` is a method that this build of the package defines."""
    function = function.__func__ if isinstance(function, MethodType) else function
    return isinstance(function, FunctionType) and _is_defined_here(function)


@constant  # torch 2.11 cannot follow the reading of a bound method's `__module__`.
def _is_defined_here(function: FunctionType) -> bool:
    return (function.__module__ or "").startswith(_PRIVATE_MODULES)
